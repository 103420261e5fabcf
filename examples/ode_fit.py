"""Fit the four rates of a predator-prey model to noisy counts, by differentiating through an ODE solver."""

import numpy as np
import scipy.optimize

import minigrad as mg

STEPS, DT = 200, 0.05
START = np.array([2.0, 1.0])
TRUE_RATES = {"birth": 1.1, "predation": 0.6, "growth": 0.4, "death": 0.9}


def solve(rates):
    """Prey and predators after each step of the classical Runge-Kutta method."""
    natural = np.stack([rates["birth"], -rates["death"]])
    encounters = np.stack([-rates["predation"], rates["growth"]])

    def slope(counts):
        return counts * (natural + encounters * counts[::-1])

    def step(counts, _):
        k1 = slope(counts)
        k2 = slope(counts + DT / 2 * k1)
        k3 = slope(counts + DT / 2 * k2)
        k4 = slope(counts + DT * k3)
        counts = counts + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return counts, counts

    return mg.scan(step, START, length=STEPS)[1]


def main():
    mg.manual_seed(0)
    observed = solve(TRUE_RATES) * np.exp(mg.generator().normal(0, 0.05, (STEPS, 2)))
    guess, unflatten = mg.flatten({"birth": 1.0, "predation": 0.5, "growth": 0.5, "death": 1.0})

    def residuals(vector):
        return np.log(solve(unflatten(vector)) / observed).ravel()

    # Compiling traces `step` once, however many steps there are.
    fit = scipy.optimize.least_squares(mg.compile(residuals), guess, mg.compile(mg.jacobian(residuals)), (0, 5))
    rates = unflatten(fit.x)
    for name, rate in rates.items():
        print(f"{name:9} fitted {rate:.3f}, true {TRUE_RATES[name]:.3f}")
    return rates


if __name__ == "__main__":
    main()
