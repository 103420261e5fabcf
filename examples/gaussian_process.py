"""A Gaussian process on the diabetes data of Efron, Hastie, Johnstone and Tibshirani (2004), from scikit-learn.

The marginal likelihood chooses a length scale for each feature. A short one marks a feature that matters.
"""

import numpy as np
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes

import minigrad as mg
from minigrad.scipy import linalg, stats

data = load_diabetes()
x, y = ((values - values.mean(0)) / values.std(0) for values in (data.data, data.target))
x_train, y_train, x_test, y_test = x[:300], y[:300], x[300:], y[300:]


def kernel(logs, a, b):
    a, b = a / np.exp(logs[2:]), b / np.exp(logs[2:])
    squared_distances = np.sum(a * a, 1)[:, None] + np.sum(b * b, 1)[None, :] - 2 * a @ b.T
    return np.exp(logs[0] - squared_distances / 2)


def covariance(logs):
    return kernel(logs, x_train, x_train) + np.exp(logs[1]) * np.eye(len(x_train))


def cost(logs):
    return -stats.multivariate_normal.logpdf(y_train, cov=covariance(logs))


logs = minimize(mg.value_and_grad(cost), np.zeros(12), jac=True, bounds=[(-5, 5)] * 12).x

factor, between = np.linalg.cholesky(covariance(logs)), kernel(logs, x_train, x_test)
mean = between.T @ linalg.cho_solve((factor, True), y_train)
variance = np.exp(logs[:2]).sum() - np.sum(linalg.solve_triangular(factor, between, lower=True) ** 2, 0)

for scale, name in sorted(zip(np.exp(logs[2:]), data.feature_names)):
    print(f"{name:4} length scale {scale:6.1f}")
print(f"Held-out R²: {1 - np.mean((y_test - mean) ** 2) / y_test.var():.3f}")
print(f"Within the 95% interval: {np.mean(abs(y_test - mean) < 1.96 * np.sqrt(variance)):.0%}")
