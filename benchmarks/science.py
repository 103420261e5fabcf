"""Scientists' jobs, compiled, beside `jax.jit` on the same source. Each job is written for a namespace `xp`."""

import argparse
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from timing import answer, ask, print_table, report_ready, seconds_per_call, side_by_side, start_process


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


# Each job at the size that was used for tuning, and at one that was not.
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
}


def library(name):
    """Everything is imported here, so that a first call pays for no import."""
    if name == "minigrad":
        import minigrad as mg
        from minigrad import tree
        from minigrad.scipy import linalg, stats

        mg.compile(abs, backend="llvm")
        shared = {each: getattr(mg, each) for each in ("grad", "vmap", "hessian", "scan", "compile")}
        shared |= {"linalg": linalg, "stats": stats}
        return SimpleNamespace(**shared, xp=np, put=lambda x: x, wait=lambda x: x, map=tree.mapped, leaves=tree.leaves)
    import jax
    from jax.scipy import linalg, stats

    jax.config.update("jax_enable_x64", True)
    shared = {each: getattr(jax, each) for each in ("grad", "vmap", "hessian")} | {"linalg": linalg, "stats": stats}
    shared |= {"scan": jax.lax.scan, "compile": jax.jit, "map": jax.tree.map, "leaves": jax.tree.leaves}
    return SimpleNamespace(**shared, xp=jax.numpy, put=jax.device_put, wait=jax.block_until_ready)


def serve(name, job, dtype):
    lib = library(name)
    function, arguments = JOBS[job](lib, np.random.default_rng(0))
    arguments = lib.put(lib.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, arguments))
    compiled = lib.compile(function)
    report_ready()
    start = time.perf_counter()
    result = lib.wait(compiled(*arguments))
    first = time.perf_counter() - start
    answer({"first": first, "sizes": [float(np.linalg.norm(np.ravel(each))) for each in lib.leaves(result)]})
    for _ in sys.stdin:
        answer(seconds_per_call(lambda: lib.wait(compiled(*arguments))))


def row(job, dtype, cores):
    processes = [start_process(__file__, "--serve", name, job, dtype, cores=cores) for name in ("minigrad", "jax")]
    list(map(ask, processes))  # Once all are ready, no import can overlap a first call.
    ours, theirs = map(ask, processes)
    np.testing.assert_allclose(sorted(ours["sizes"]), sorted(theirs["sizes"]), 1e-3 if dtype == "float32" else 1e-9)
    times = side_by_side({i: partial(ask, process) for i, process in enumerate(processes)}, 7)
    for process in processes:
        process.communicate()
    return [job, times[0] * 1e6, times[1] * 1e6, times[1] / times[0], ours["first"], theirs["first"]]


def main(dtype="float64", cores=1, matching=""):
    header = ["", "Ours, µs", "JAX, µs", "JAX / ours", "Our first call, s", "JAX's first call, s"]
    rows = [row(job, dtype, cores) for job in JOBS if matching in job]
    print_table(f"Scientists' jobs, {dtype}, on {cores} core(s)", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"])
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--matching", default="", help="only the jobs with this in their names")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
    else:
        main(options.dtype, options.cores, options.matching)
