"""Sample the posterior of a rate of events by Hamiltonian Monte Carlo, and compare with the exact answer."""

import numpy as np

import minigrad as mg

COUNTS = np.array([3.0, 7, 4, 6, 2, 5])  # They are Poisson, and the prior on their rate is Gamma(2, 1).
DRAWS, LEAPS = 5000, 8


def energy(log_rate):
    """Minus the log density of the rate's logarithm, up to a constant."""
    rate = np.exp(log_rate)
    return -np.sum(COUNTS * log_rate - rate) - (2 * log_rate - rate)


slope = mg.grad(energy)


def draw(position, noise):
    momentum, stride, chance = noise

    def leap(state, _):
        halfway = state[1] - stride / 2 * slope(state[0])
        position = state[0] + stride * halfway
        return (position, halfway - stride / 2 * slope(position)), None

    (end, end_momentum), _ = mg.scan(leap, (position, momentum), length=LEAPS)
    gain = energy(position) + momentum**2 / 2 - energy(end) - end_momentum**2 / 2
    # Too long a stride can overflow. The gain is then NaN or -inf, and the chain stays where it is.
    position = np.where(np.log(chance) < gain, end, position)
    return position, np.exp(position)


@mg.compile
def chain(start, momenta, strides, chances):
    return mg.scan(draw, start, (momenta, strides, chances))[1]


def main():
    mg.manual_seed(0)
    rng = mg.generator()
    with np.errstate(over="ignore", invalid="ignore"):
        rates = chain(np.array(1.0), rng.normal(size=DRAWS), rng.uniform(0.02, 0.5, DRAWS), rng.random(DRAWS))

    shape, exposure = 2 + COUNTS.sum(), 1 + len(COUNTS)  # The posterior is a gamma distribution too.
    print(f"mean   sampled {rates.mean():.3f}, exact {shape / exposure:.3f}")
    print(f"spread sampled {rates.std():.3f}, exact {shape**0.5 / exposure:.3f}")
    print(f"eager calls: {chain.eager_calls}")


if __name__ == "__main__":
    main()
