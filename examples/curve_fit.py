"""Fit a damped oscillation with SciPy, from a model in plain NumPy and its exact Jacobian."""

import numpy as np
from scipy.optimize import least_squares

import minigrad as mg


def model(params, t):
    amplitude, decay, frequency, phase = params
    return amplitude * np.exp(-decay * t) * np.cos(frequency * t + phase)


truth, t = [2.0, 0.3, 3.0, 0.5], np.linspace(0, 10, 5000)
measured = model(truth, t) + np.random.default_rng(0).normal(0, 0.1, t.size)


def residuals(params):
    return model(params, t) - measured


fit = least_squares(residuals, [1.0, 0.5, 2.8, 0.0], jac=mg.jacobian(residuals))
errors = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)) * np.var(fit.fun, ddof=4))
for name, value, error, true in zip(["amplitude", "decay", "frequency", "phase"], fit.x, errors, truth):
    print(f"{name:10} {value:.4f} ± {error:.4f}   (true: {true})")
