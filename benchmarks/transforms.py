"""vmap, Jacobians and scan, each beside the plain loop and beside JAX."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_table, seconds_per_call, side_by_side

import minigrad as mg

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def network(xp, weights, x):
    return xp.sum(xp.tanh(weights["hidden"] @ x) @ weights["out"]) ** 2


def per_example_gradients(examples, width):
    weights = {"hidden": rng.normal(size=(width, 8)), "out": rng.normal(size=width)}
    x, gradient = rng.normal(size=(examples, 8)), mg.grad(partial(network, np))
    peer = jax.vmap(jax.grad(partial(network, jnp)), (None, 0))
    return mg.vmap(gradient, (None, 0)), lambda weights, x: [gradient(weights, row) for row in x], peer, (weights, x)


def by_rows(f):
    def jacobian(x):
        x = mg.Tensor(x, requires_grad=True)
        out = f(x)
        return np.stack([mg.autograd.grad(out, x, unit, True)[0].numpy() for unit in np.eye(len(out))])

    return jacobian


def jacobian(size):
    matrix = rng.normal(size=(size, size))

    def f(xp, x):
        return xp.tanh(matrix @ x) * xp.sin(x)

    return mg.jacobian(partial(f, np)), by_rows(partial(f, np)), jax.jacobian(partial(f, jnp)), (rng.normal(size=size),)


def hessian(size):
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    return mg.hessian(rosenbrock), by_rows(mg.grad(rosenbrock)), jax.hessian(rosenbrock), (rng.normal(size=size),)


def plain_scan(step, carry, xs):
    for x in xs:
        carry, _ = step(carry, x)
    return carry, None


def recurrence(length, width):
    def loss(xp, scan, matrix, xs):
        return scan(lambda h, x: (xp.tanh(matrix @ h + x), None), np.zeros(width), xs)[0].sum()

    ours, loop = (mg.grad(partial(loss, np, scan)) for scan in (mg.scan, plain_scan))
    args = rng.normal(size=(width, width)) / width, rng.normal(size=(length, width))
    return ours, loop, jax.grad(partial(loss, jnp, jax.lax.scan)), args


CASES = {
    "200 per-example gradients, width 16": partial(per_example_gradients, 200, 16),
    "2,000 per-example gradients, width 128": partial(per_example_gradients, 2000, 128),
    "Jacobian, 3 × 3": partial(jacobian, 3),
    "Jacobian, 100 × 100": partial(jacobian, 100),
    "Jacobian, 1,000 × 1,000": partial(jacobian, 1000),
    "Hessian, 24 × 24": partial(hessian, 24),
    "Gradient of a scan, 100 steps": partial(recurrence, 100, 8),
    "Gradient of a scan, 10,000 steps": partial(recurrence, 10_000, 8),
}


def row(name, build):
    ours, loop, peer, args = build()
    compiled, jitted = mg.compile(ours), jax.jit(peer)
    start = time.perf_counter()
    found = compiled(*args)
    first_call = time.perf_counter() - start
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(jitted(*args))):
        np.testing.assert_allclose(a, b, 1e-6, 1e-8)
    calls = {
        "ours": ours,
        "loop": loop,
        "compiled": compiled,
        "jax": lambda *args: jax.block_until_ready(jitted(*args)),
    }
    times = side_by_side({key: partial(seconds_per_call, partial(call, *args)) for key, call in calls.items()}, 5)
    return [name, times["ours"] * 1e3, times["loop"] / times["ours"], times["jax"] / times["compiled"], first_call]


if __name__ == "__main__":
    header = ["", "Eager, ms", "Loop / eager", "jax.jit / compiled", "First compiled call, s"]
    print_table("Transforms, float64", header, [row(*case) for case in CASES.items()])
