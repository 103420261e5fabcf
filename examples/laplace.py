"""A Laplace approximation: the curvature of the log posterior at its peak gives each coefficient's standard error.

The model is a probit regression on scikit-learn's Wisconsin breast cancer data (Wolberg, Street and Mangasarian).
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr
from sklearn.datasets import load_breast_cancer

import minigrad as mg
from minigrad.scipy import stats

data, columns = load_breast_cancer(), [0, 1, 4, 8]
features = data.data[:, columns]
x = np.column_stack([np.ones(len(features)), (features - features.mean(0)) / features.std(0)])
signs = np.where(data.target == 0, 1, -1)  # 1 for malignant.


def cost(weights):
    return -log_ndtr(signs * (x @ weights)).sum() - stats.norm.logpdf(weights, scale=5).sum()


peak = minimize(mg.value_and_grad(cost), np.zeros(5), jac=True, hess=mg.hessian(cost), method="trust-exact").x
errors = np.sqrt(np.diag(np.linalg.inv(mg.hessian(cost)(peak))))

for name, weight, error in zip(["intercept", *data.feature_names[columns]], peak, errors):
    print(f"{name:16} {weight:7.4f} ± {error:.4f}")
