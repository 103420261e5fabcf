"""A gradient summed over shards of data that stay on their Dask workers. Only weights and gradients travel."""

import argparse

import numpy as np
from dask.distributed import Client
from scipy.optimize import minimize

import minigrad as mg

TRUTH = np.linspace(-1, 1, 20)


def load_shard(number, rows):
    """Stands for reading a file near the worker. Here it makes up counts whose log rate is x @ TRUTH."""
    rng = np.random.default_rng(number)
    x = rng.normal(0, 0.3, (rows, len(TRUTH)))
    return x, rng.poisson(np.exp(x @ TRUTH)).astype(float)


def cost(weights, x, counts):
    log_rates = x @ weights
    return np.mean(np.exp(log_rates) - counts * log_rates)


def compiled_gradient():
    return mg.compile(mg.value_and_grad(cost))


def on_shard(gradient, weights, shard):
    return gradient(weights, *shard)


def solve(results_at, callback=None):
    """`results_at(weights)` gives each shard's cost and gradient. They are added in order, so timing cannot matter."""

    def total(weights):
        costs, gradients = zip(*results_at(weights))
        return np.mean(costs), np.mean(gradients, axis=0)

    return minimize(total, np.zeros(len(TRUTH)), jac=True, method="L-BFGS-B", tol=1e-12, callback=callback)


def on_cluster(client, shards=4, rows=200_000):
    # Both are results of tasks. They stay on the workers, so each worker compiles once, and Dask can make them again.
    gradient = client.submit(compiled_gradient)
    data = [client.submit(load_shard, number, rows) for number in range(shards)]
    return lambda weights: client.gather(
        [client.submit(on_shard, gradient, weights, each, pure=False) for each in data]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="its address. By default, two workers start on this machine")
    address = parser.parse_args().scheduler
    with Client(address) if address else Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        result = solve(on_cluster(client))
    print(f"After {result.nfev} gradients, the largest error in a weight is {abs(result.x - TRUTH).max():.4f}")
