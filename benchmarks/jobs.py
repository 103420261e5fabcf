"""Scientists' jobs, spelt as one would first write them. `lib` has either library's functions, and `xp` its NumPy."""

from functools import partial

import numpy as np


def ode(lib, rng, steps):
    """The gradient of a fit to a predator-prey model, through Runge-Kutta steps."""
    xp, h = lib.xp, 10 / steps

    def loss(rates, observed):
        def slope(u):
            return xp.stack([rates[0] * u[0] - rates[1] * u[0] * u[1], rates[2] * u[0] * u[1] - rates[3] * u[1]])

        def step(u, _):
            k1 = slope(u)
            k2 = slope(u + h / 2 * k1)
            k3 = slope(u + h / 2 * k2)
            k4 = slope(u + h * k3)
            u = u + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return u, u

        return xp.mean((lib.scan(step, observed[0], None, length=steps)[1] - observed) ** 2)

    return lib.grad(loss), (rng.uniform(0.5, 1.5, 4), rng.uniform(0.5, 2, (steps, 2)))


def recurrent(lib, rng, steps, batch, width):
    xp = lib.xp

    def loss(weights, xs, targets):
        def step(state, x):
            state = xp.tanh(x @ weights["input"] + state @ weights["state"] + weights["bias"])
            return state, state @ weights["output"]

        return xp.mean((lib.scan(step, xp.zeros((batch, width), xs.dtype), xs)[1] - targets) ** 2)

    shapes = {"input": (3, width), "state": (width, width), "bias": (width,), "output": (width, 1)}
    weights = {name: rng.normal(size=shape) / width**0.5 for name, shape in shapes.items()}
    return lib.grad(loss), (weights, rng.normal(size=(steps, batch, 3)), rng.normal(size=(steps, batch, 1)))


def _network_loss(xp, weights, x, y):
    return xp.mean((xp.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3] - y) ** 2)


def _network(rng, width, *copies):
    return [rng.normal(size=(*copies, *shape)) / 3 for shape in [(8, width), (width,), (width, 1), (1,)]]


def per_example(lib, rng, examples, width):
    gradients = lib.vmap(lib.grad(partial(_network_loss, lib.xp)), (None, 0, 0))
    return gradients, (_network(rng, width), rng.normal(size=(examples, 8)), rng.normal(size=(examples, 1)))


def ensemble(lib, rng, members, examples, width):
    gradients = lib.vmap(lib.grad(partial(_network_loss, lib.xp)), (0, None, None))
    return gradients, (_network(rng, width, members), rng.normal(size=(examples, 8)), rng.normal(size=(examples, 1)))


def _hierarchical(lib, rng, groups, count):
    """Measurements with Student's t noise around the effect of their group, where the effects share a normal prior."""
    xp, stats = lib.xp, lib.stats

    def log_density(theta, group, x, y):
        mean, log_scale, log_freedom, slope, effects = theta[0], theta[1], theta[2], theta[3], theta[4:]
        noise = stats.t.logpdf(y, 2 + xp.exp(log_freedom), effects[group] + slope * x)
        prior = stats.norm.logpdf(effects, mean, xp.exp(log_scale)).sum() + stats.norm.logpdf(theta[:4], 0, 2).sum()
        return noise.sum() + prior

    data = rng.integers(groups, size=count), rng.normal(size=count), rng.standard_t(4, count)
    return log_density, (rng.normal(size=groups + 4) / 4, *data)


def hessian(lib, rng, groups, count):
    log_density, arguments = _hierarchical(lib, rng, groups, count)
    return lib.hessian(log_density), arguments


def leapfrog(lib, rng, steps, groups, count):
    log_density, arguments = _hierarchical(lib, rng, groups, count)
    force = lib.grad(log_density)

    def trajectory(momentum, theta, *data):
        def step(carry, _):
            theta, momentum = carry
            theta = theta + 0.01 * momentum
            return (theta, momentum + 0.01 * force(theta, *data)), None

        return lib.scan(step, (theta, momentum + 0.005 * force(theta, *data)), None, length=steps)[0]

    return trajectory, (rng.normal(size=groups + 4), *arguments)


def pair_forces(lib, rng, particles):
    def energy(positions, first, second):
        inverse = 1 / lib.xp.sum((positions[first] - positions[second]) ** 2, axis=1)
        return 4 * lib.xp.sum(inverse**6 - inverse**3)

    grid = np.stack(np.unravel_index(np.arange(particles), (7, 7, 7)), axis=1)
    return lib.grad(energy), (1.2 * grid + rng.uniform(0, 0.1, grid.shape), *np.triu_indices(particles, 1))


def gaussian_process(lib, rng, points):
    xp = lib.xp

    def cost(logs, x, y):
        kernel = xp.exp(logs[0] - (x[:, None] - x[None, :]) ** 2 * xp.exp(logs[1]))
        factor = xp.linalg.cholesky(kernel + xp.exp(logs[2]) * xp.eye(points, dtype=x.dtype))
        z = lib.linalg.solve_triangular(factor, y, lower=True)
        return z @ z / 2 + xp.sum(xp.log(xp.diagonal(factor)))

    return lib.grad(cost), (np.array([0.1, -0.3, -1.0]), rng.uniform(0, 10, points), rng.normal(size=points))


def kalman(lib, rng, steps, states):
    xp, seen = lib.xp, max(1, states // 2)

    def log_likelihood(transition, sensor, observations):
        noise, error = (0.1 * xp.eye(n, dtype=sensor.dtype) for n in (states, seen))

        def step(belief, y):
            mean, cov = transition @ belief[0], transition @ belief[1] @ transition.T + noise
            surprise, spread = y - sensor @ mean, sensor @ cov @ sensor.T + error
            gain = xp.linalg.solve(spread, sensor @ cov).T
            cost = surprise @ xp.linalg.solve(spread, surprise) + xp.linalg.slogdet(spread)[1]
            return (mean + gain @ surprise, cov - gain @ sensor @ cov), -cost / 2

        return xp.sum(lib.scan(step, (xp.zeros(states, sensor.dtype), noise), observations)[1])

    transition = 0.9 * np.linalg.qr(rng.normal(size=(states, states))).Q
    return lib.grad(log_likelihood), (transition, rng.normal(size=(seen, states)), rng.normal(size=(steps, seen)))


def _markov_model(rng, steps, states):
    return np.log(rng.dirichlet(np.ones(states), states)), rng.normal(size=states), rng.normal(size=steps)


def hidden_markov(lib, rng, steps, states):
    def log_likelihood(log_transition, means, observations):
        def step(log_alpha, y):
            reached = lib.special.logsumexp(log_alpha[:, None] + log_transition, axis=0)
            return reached + lib.stats.norm.logpdf(y, means, 1), None

        return lib.special.logsumexp(lib.scan(step, lib.xp.zeros_like(means), observations)[0])

    return lib.grad(log_likelihood), _markov_model(rng, steps, states)


def viterbi(lib, rng, steps, states):
    xp = lib.xp

    def path(log_transition, means, observations):
        def forward(best, y):
            scores = best[:, None] + log_transition
            return xp.max(scores, axis=0) - (y - means) ** 2 / 2, xp.argmax(scores, axis=0)

        best, parents = lib.scan(forward, xp.zeros_like(means), observations)
        return lib.scan(lambda state, row: (row[state], state), xp.argmax(best), parents[::-1])[1][::-1]

    return path, _markov_model(rng, steps, states)


def stiff_ode(lib, rng, steps):
    """Robertson's reactions by implicit Euler, with two Newton steps each."""
    xp = lib.xp

    def loss(logs, start):
        k = xp.exp(logs)

        def slope(u):
            first, second, third = k[0] * u[0], k[1] * u[1] ** 2, k[2] * u[1] * u[2]
            return xp.stack([third - first, first - second - third, second])

        def step(u, _):
            v = u
            for _ in range(2):
                matrix = xp.eye(3, dtype=u.dtype) - 0.01 * lib.jacobian(slope)(v)
                v = v - xp.linalg.solve(matrix, v - u - 0.01 * slope(v))
            return v, v[2]

        return xp.sum(lib.scan(step, start, None, length=steps)[1] ** 2)

    return lib.grad(loss), (np.log([0.04, 3e4, 1e2]), np.array([1.0, 1e-4, 0]))


def periodic_pde(lib, rng, steps, cells):
    """Burgers' equation."""
    xp = lib.xp

    def loss(u, viscosity):
        def step(u, _):
            left, right = xp.roll(u, 1), xp.roll(u, -1)
            return u + 0.1 * (viscosity * (left - 2 * u + right) - u * (right - left) / 2), None

        return xp.sum(lib.scan(step, u, None, length=steps)[0] ** 2)

    return lib.grad(loss), (np.sin(np.linspace(0, 6.28, cells)), np.array(0.5))


def sinkhorn(lib, rng, steps, points):
    xp, logsumexp = lib.xp, lib.special.logsumexp

    def potential(x, y):
        kernel = -xp.sum((x[:, None] - y[None]) ** 2, axis=-1) / 0.5

        def step(g, _):
            f = -logsumexp(kernel + g, axis=1)
            return -logsumexp(kernel + f[:, None], axis=0), None

        return lib.scan(step, xp.zeros(points, x.dtype), None, length=steps)[0]

    return potential, (rng.normal(size=(points, 2)), rng.normal(size=(points, 2)))


def mixture(lib, rng, points, parts, size):
    def log_likelihood(means, covs, x):
        each = lib.vmap(lambda mean, cov: lib.stats.multivariate_normal.logpdf(x, mean, cov))(means, covs)
        return lib.xp.sum(lib.special.logsumexp(each, axis=0))

    roots = rng.normal(size=(parts, size, size))
    covs = roots @ roots.mT + np.eye(size)
    return lib.grad(log_likelihood), (rng.normal(size=(parts, size)), covs, rng.normal(size=(points, size)))


def sampler(lib, rng, draws, size):
    """Hamiltonian Monte Carlo, with steps so long that some trajectories overflow."""
    xp = lib.xp
    energy = lambda q: xp.sum(q**4 / 4 + q**2 / 2)

    def chain(q, momenta, uniforms):
        def leap(state, _):
            p = state[1] - 0.25 * lib.grad(energy)(state[0])
            q = state[0] + 0.5 * p
            return (q, p - 0.25 * lib.grad(energy)(q)), None

        def draw(q, noise):
            (end, p), _ = lib.scan(leap, (q, noise[0]), None, length=10)
            gain = energy(q) + noise[0] @ noise[0] / 2 - energy(end) - p @ p / 2
            q = xp.where(xp.log(noise[1]) < gain, end, q)
            return q, q

        return lib.scan(draw, q, (momenta, uniforms))[1]

    momenta = rng.normal(size=(draws, size)) * np.where(np.arange(draws) % 50 == 7, 20, 1)[:, None]
    return chain, (np.zeros(size), momenta, rng.uniform(size=draws))


def physics_informed(lib, rng, points, width):
    xp = lib.xp

    def loss(weights, times):
        u = lambda t: xp.tanh(xp.tanh(t * weights[0] + weights[1]) @ weights[2]) @ weights[3]
        return xp.mean((lib.vmap(lib.grad(lib.grad(u)))(times) + lib.vmap(u)(times)) ** 2)

    weights = [rng.normal(size=shape) / 3 for shape in [(width,), (width,), (width, width), (width,)]]
    return lib.grad(loss), (weights, rng.uniform(0, 3, points))


def wave(lib, rng, steps, side):
    xp = lib.xp

    def loss(speeds, u):
        def step(state, _):
            old, u = state
            curve = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            return (u, 2 * u - old + speeds * xp.pad(curve, 1)), None

        return xp.sum(lib.scan(step, (u, u), None, length=steps)[0][1] ** 2)

    return lib.grad(loss), (rng.uniform(0.1, 0.2, (side, side)), rng.normal(size=(side, side)))


def spectral_pde(lib, rng, steps, cells):
    xp = lib.xp

    def loss(u, waves):
        def step(u, _):
            change = xp.fft.rfft(u) * xp.exp(-0.001 * waves**2) - 0.005j * waves * xp.fft.rfft(u * u)
            return xp.fft.irfft(change, cells), None

        return xp.sum(lib.scan(step, u, None, length=steps)[0] ** 2)

    return lib.grad(loss), (np.sin(np.linspace(0, 6.28, cells)), np.arange(cells // 2 + 1.0))


# From other fields.


def _fitted(lib, step, start, xs=None, length=None):
    return lib.xp.sum(lib.scan(step, start, xs, length=length)[1])


def garch(lib, rng, days):
    def log_likelihood(theta, returns):
        def step(variance, r):
            value = lib.stats.t.logpdf(r, theta[3], 0, lib.xp.sqrt(variance))
            return theta[0] + theta[1] * r**2 + theta[2] * variance, value

        return _fitted(lib, step, lib.xp.var(returns), returns)

    return lib.grad(log_likelihood), (np.array([0.1, 0.1, 0.8, 5]), rng.standard_t(5, days))


def epidemic(lib, rng, days):
    """Cases by the renewal equation, with Poisson counts."""
    xp = lib.xp

    def log_likelihood(logs, intervals, cases):
        def step(recent, day):
            new = xp.exp(day[0]) * xp.dot(recent, intervals)
            return xp.concatenate([new[None], recent[:-1]]), lib.stats.poisson.logpmf(day[1], new)

        return _fitted(lib, step, xp.full_like(intervals, 20), (xp.cumsum(logs), cases))

    cases = rng.poisson(20, days).astype(float)
    return lib.grad(log_likelihood), (rng.normal(size=days) / 500, rng.dirichlet(np.ones(14)), cases)


def regulator(lib, rng, steps, states):
    """Riccati's recursion."""
    xp = lib.xp

    def cost(a, b):
        def step(p, _):
            gain = xp.linalg.inv(xp.eye(2, dtype=a.dtype) + b.T @ p @ b) @ b.T @ p @ a
            p = xp.eye(states, dtype=a.dtype) + a.T @ p @ (a - b @ gain)
            return p, xp.trace(p)

        return _fitted(lib, step, xp.eye(states, dtype=a.dtype), length=steps)

    return lib.grad(cost), (rng.normal(size=(states, states)) / 3, rng.normal(size=(states, 2)))


def orbits(lib, rng, steps, bodies):
    xp = lib.xp

    def loss(x, v):
        def step(state, _):
            gaps = state[0][None] - state[0][:, None]
            distances = xp.linalg.norm(gaps + xp.eye(bodies, dtype=x.dtype)[..., None], axis=-1, keepdims=True)
            v = state[1] + 0.001 * xp.sum(gaps / distances**3, axis=1)
            return (state[0] + 0.001 * v, v), xp.sum(xp.cross(state[0], v) ** 2)

        return _fitted(lib, step, (x, v), length=steps)

    return lib.grad(loss), (rng.normal(size=(bodies, 3)) * 2, rng.normal(size=(bodies, 3)))


def savings(lib, rng, steps, points):
    """An economist's value iteration."""
    xp = lib.xp

    def values(wealth, shares):
        def step(value, _):
            spent = wealth[:, None] * shares
            later = xp.interp((wealth[:, None] - spent) * 1.03 + 0.5, wealth, value).astype(wealth.dtype)
            return xp.max(xp.log(spent) + 0.95 * later, axis=1), None

        return lib.scan(step, xp.zeros_like(wealth), None, length=steps)[0]

    return values, (np.linspace(0.5, 10, points), np.linspace(0.1, 1, 10))


def particle_filter(lib, rng, steps, particles):
    xp = lib.xp

    def log_likelihood(observations, noises, offsets):
        def step(x, given):
            x = 0.9 * x + given[1]
            weights = xp.exp(-((given[0] - x) ** 2) / 2)
            chosen = xp.searchsorted(
                xp.cumsum(weights) / xp.sum(weights), (xp.arange(particles) + given[2]) / particles
            )
            return x[xp.minimum(chosen, particles - 1)], xp.log(xp.mean(weights))

        return _fitted(lib, step, noises[0], (observations, noises, offsets))

    return log_likelihood, (rng.normal(size=steps), rng.normal(size=(steps, particles)), rng.uniform(size=steps))


def neuron(lib, rng, steps):
    """Morris and Lecar's model."""
    xp, expit = lib.xp, lib.special.expit

    def loss(g, currents):
        def step(state, current):
            v, w = state
            dv = current - g[0] * expit((v + 1.2) / 9) * (v - 120) - g[1] * w * (v + 84) - g[2] * (v + 60)
            dw = 0.04 * (expit((v - 2) / 15) - w) * xp.cosh((v - 2) / 60)
            return (v + 0.005 * dv, xp.clip(w + 0.1 * dw, 0, 1)), v**2

        return _fitted(lib, step, (currents[0] - 150, 0 * currents[0]), currents)

    return lib.grad(loss), (np.array([4.4, 8, 2]), rng.uniform(80, 100, steps))


def robot_arm(lib, rng, steps, joints):
    """Damped steps toward a target."""
    xp = lib.xp

    def distance(lengths, target):
        def hand(angles):
            return xp.stack([lengths @ xp.cos(xp.cumsum(angles)), lengths @ xp.sin(xp.cumsum(angles))])

        def step(angles, _):
            slopes, miss = lib.jacobian(hand)(angles), target - hand(angles)
            turn = slopes.T @ xp.linalg.solve(slopes @ slopes.T + xp.eye(2, dtype=lengths.dtype), miss)
            return (angles + 0.05 * turn) % (2 * np.pi), miss @ miss

        return _fitted(lib, step, xp.full_like(lengths, 0.3), length=steps)

    return lib.grad(distance), (rng.uniform(0.5, 1, joints), np.array([1.0, 2]))


def runoff(lib, rng, days):
    """A hydrologist's bucket, routed through a unit hydrograph."""
    xp = lib.xp

    def loss(theta, rain):
        def step(state, wet):
            store = state[0] + wet - theta[0] * xp.tanh(state[0])
            spill = xp.maximum(store - theta[1], 0)
            waiting = xp.convolve(xp.append(state[1][1:], spill), theta[2:], mode="same")
            return (store - spill, waiting), waiting[0] ** 2

        return _fitted(lib, step, (rain[0], xp.zeros(8, rain.dtype)), rain)

    return lib.grad(loss), (np.array([0.5, 3, 0.2, 0.5, 0.3]), rng.exponential(1, days))


def portfolio(lib, rng, months, assets):
    """Rebalancing against the worst few returns, which takes a sort."""
    xp = lib.xp

    def wealth(rate, returns):
        def step(logits, month):
            weights = xp.exp(logits - lib.special.logsumexp(logits))
            return logits + rate * (month - xp.mean(xp.sort(month * weights)[:3])), xp.log1p(weights @ month)

        return _fitted(lib, step, xp.zeros(assets, returns.dtype), returns)

    return lib.grad(wealth), (np.array(0.5), rng.normal(size=(months, assets)) / 20)


def _positive_definite(xp, x):
    return x[:4].reshape(2, 2) @ x[:4].reshape(2, 2).T + xp.eye(2, dtype=x.dtype)


# Each takes six numbers.
EVERYDAY_CALLS = {
    "roll": lambda lib, x: lib.xp.roll(x, 1),
    "pad": lambda lib, x: lib.xp.pad(x, 1),
    "tile": lambda lib, x: lib.xp.tile(x, 2),
    "repeat": lambda lib, x: lib.xp.repeat(x, 2),
    "diag": lambda lib, x: lib.xp.diag(x),
    "trace": lambda lib, x: lib.xp.trace(_positive_definite(lib.xp, x)),
    "argmax": lambda lib, x: x[lib.xp.argmax(x)],
    "cumsum": lambda lib, x: lib.xp.cumsum(x),
    "prod": lambda lib, x: lib.xp.prod(x),
    "convolve": lambda lib, x: lib.xp.convolve(x, x[:3], "same"),
    "interp": lambda lib, x: lib.xp.interp(x, lib.xp.arange(6.0), x).astype(x.dtype),
    "remainder": lambda lib, x: x % 0.7,
    "erf": lambda lib, x: lib.special.erf(x),
    "gammaln": lambda lib, x: lib.special.gammaln(x),
    "logsumexp": lambda lib, x: lib.special.logsumexp(x),
    "gamma.logpdf": lambda lib, x: lib.stats.gamma.logpdf(x, x[0]),
    "solve": lambda lib, x: lib.xp.linalg.solve(_positive_definite(lib.xp, x), x[4:]),
    "inv": lambda lib, x: lib.xp.linalg.inv(_positive_definite(lib.xp, x)),
    "det": lambda lib, x: lib.xp.linalg.det(_positive_definite(lib.xp, x)),
    "cholesky": lambda lib, x: lib.xp.linalg.cholesky(_positive_definite(lib.xp, x)),
    "solve_triangular": lambda lib, x: lib.linalg.solve_triangular(_positive_definite(lib.xp, x), x[4:]),
    "sort": lambda lib, x: lib.xp.sort(x),
}


def everyday(lib, rng, call):
    def loss(x):
        def step(x, _):
            y = lib.xp.sum(call(lib, x) ** 2)
            return 0.99 * x + 0.01 * (1 + x / (1 + y)), y

        return _fitted(lib, step, x, length=500)

    return lib.grad(loss), (rng.uniform(1, 2, 6),)


# Where a job has two sizes, only the first was used for tuning.
JOBS = {
    "ODE, 1,000 steps": partial(ode, steps=1000),
    "ODE, 1,700 steps": partial(ode, steps=1700),
    "Recurrent network, 100 steps, 8 × 16": partial(recurrent, steps=100, batch=8, width=16),
    "Recurrent network, 120 steps, 5 × 27": partial(recurrent, steps=120, batch=5, width=27),
    "Per-example gradients, 200 × 16": partial(per_example, examples=200, width=16),
    "Per-example gradients, 170 × 29": partial(per_example, examples=170, width=29),
    "Ensemble, 50 × 32 × 16": partial(ensemble, members=50, examples=32, width=16),
    "Ensemble, 43 × 55 × 21": partial(ensemble, members=43, examples=55, width=21),
    "Hessian, 20 parameters": partial(hessian, groups=16, count=200),
    "Hessian, 26 parameters": partial(hessian, groups=22, count=350),
    "Leapfrog, 20 steps": partial(leapfrog, steps=20, groups=16, count=200),
    "Leapfrog, 29 steps": partial(leapfrog, steps=29, groups=22, count=350),
    "Pair forces, 200 particles": partial(pair_forces, particles=200),
    "Pair forces, 163 particles": partial(pair_forces, particles=163),
    "Gaussian process, 50 points": partial(gaussian_process, points=50),
    "Gaussian process, 173 points": partial(gaussian_process, points=173),
    "Gaussian process, 600 points": partial(gaussian_process, points=600),
    "Kalman filter, 2 states": partial(kalman, steps=500, states=2),
    "Kalman filter, 5 states": partial(kalman, steps=370, states=5),
    "Kalman filter, 8 states": partial(kalman, steps=500, states=8),
    "Hidden Markov model, 4 states": partial(hidden_markov, steps=1000, states=4),
    "Hidden Markov model, 7 states": partial(hidden_markov, steps=730, states=7),
    "Viterbi, 4 states": partial(viterbi, steps=1000, states=4),
    "Viterbi, 11 states": partial(viterbi, steps=730, states=11),
    "Stiff ODE, 300 steps": partial(stiff_ode, steps=300),
    "Periodic PDE, 200 cells": partial(periodic_pde, steps=300, cells=200),
    "Periodic PDE, 173 cells": partial(periodic_pde, steps=410, cells=173),
    "Sinkhorn, 100 points": partial(sinkhorn, steps=50, points=100),
    "Sinkhorn, 87 points": partial(sinkhorn, steps=70, points=87),
    "Gaussian mixture, 5 × 3": partial(mixture, points=500, parts=5, size=3),
    "Gaussian mixture, 3 × 6": partial(mixture, points=830, parts=3, size=6),
    "Sampler that overflows": partial(sampler, draws=500, size=5),
    "Physics-informed loss, 128 × 32": partial(physics_informed, points=128, width=32),
    "Wave equation, 64 × 64": partial(wave, steps=50, side=64),
    "Spectral PDE, 128 cells": partial(spectral_pde, steps=100, cells=128),
    "Other fields: GARCH": partial(garch, days=1000),
    "Other fields: epidemic": partial(epidemic, days=300),
    "Other fields: regulator": partial(regulator, steps=200, states=4),
    "Other fields: orbits": partial(orbits, steps=500, bodies=5),
    "Other fields: savings": partial(savings, steps=100, points=50),
    "Other fields: particle filter": partial(particle_filter, steps=200, particles=100),
    "Other fields: neuron": partial(neuron, steps=2000),
    "Other fields: robot arm": partial(robot_arm, steps=100, joints=5),
    "Other fields: runoff": partial(runoff, days=1000),
    "Other fields: portfolio": partial(portfolio, months=240, assets=12),
}
JOBS |= {f"One call: {name}": partial(everyday, call=call) for name, call in EVERYDAY_CALLS.items()}
