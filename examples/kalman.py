"""Find how noisy a moving object and its sensor are, by maximising the likelihood that a Kalman filter gives."""

import numpy as np
import scipy.optimize
import scipy.stats

import minigrad as mg

STEPS = 200
MOTION = np.array([[1.0, 1.0], [0.0, 0.9]])  # The state is a position and a velocity.
SENSOR = np.array([[1.0, 0.0]])  # Only the position is seen.
TRUE_SPREADS = np.array([0.3, 1.5])  # Of the kicks to the velocity, and of the sensor's errors.


def covariances(spreads):
    return np.diag(np.array([0, 1]) * spreads[0] ** 2), np.eye(1) * spreads[1] ** 2


def log_likelihood(spreads, readings):
    kicks, errors = covariances(spreads)

    def step(belief, reading):
        mean, cov = MOTION @ belief[0], MOTION @ belief[1] @ MOTION.T + kicks
        surprise, expected = reading - SENSOR @ mean, SENSOR @ cov @ SENSOR.T + errors
        gain = np.linalg.solve(expected, SENSOR @ cov).T
        cost = surprise @ np.linalg.solve(expected, surprise) + np.linalg.slogdet(2 * np.pi * expected).logabsdet
        return (mean + gain @ surprise, cov - gain @ SENSOR @ cov), -cost / 2

    return np.sum(mg.scan(step, (np.zeros(2), np.zeros((2, 2))), readings)[1])


def covariance_of_readings(spreads):
    """With no filter: each reading is a weighted sum of the kicks so far, plus its own error."""
    response = [(SENSOR @ np.linalg.matrix_power(MOTION, age))[0, 1] for age in range(STEPS)]
    weights = np.tril(np.take(response, np.subtract.outer(range(STEPS), range(STEPS))))
    return spreads[0] ** 2 * weights @ weights.T + spreads[1] ** 2 * np.eye(STEPS)


def main():
    mg.manual_seed(0)
    readings = np.linalg.cholesky(covariance_of_readings(TRUE_SPREADS)) @ mg.generator().normal(size=(STEPS, 1))

    cost = mg.compile(mg.value_and_grad(lambda logs: -log_likelihood(np.exp(logs), readings)))
    fit = scipy.optimize.minimize(cost, np.zeros(2), jac=True)
    spreads = np.exp(fit.x)
    for name, spread, true in zip(("kicks", "errors"), spreads, TRUE_SPREADS):
        print(f"{name:6} fitted {spread:.3f}, true {true:.3f}")

    direct = scipy.stats.multivariate_normal.logpdf(readings.ravel(), cov=covariance_of_readings(spreads))
    print(f"log likelihood by the filter: {-fit.fun:.6f}")
    print(f"from one large normal density: {direct:.6f}")


if __name__ == "__main__":
    main()
