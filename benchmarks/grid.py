"""Timing a table of cases in every mode, dtype and size, and ranking the gaps."""

import argparse
import itertools
import statistics
from functools import partial

import numpy as np
import torch
from timing import print_table, seconds_per_call, side_by_side

import minigrad as mg

torch.set_num_threads(1)
rng = np.random.default_rng(0)

PEERS = {"eager": ("PyTorch", "HIPS"), "compiled": ("PyTorch", "HIPS", "jax.jit")}
COLUMNS = list(itertools.product(PEERS, ("small", "large"), ("float32", "float64")))


def forward_and_backward(forward, leaves, tensor):
    out = forward()
    g = tensor(rng.random(tuple(out.shape)).astype(str(out.dtype).removeprefix("torch.")))

    def run():
        for leaf in leaves:
            leaf.grad = None
        out = forward()
        out.backward(g)
        return out

    return run


def timed(runs):
    """Seconds for each run, and for ours compiled."""
    runs["compiled"] = compiled = mg.compile(runs["eager"], backend="llvm")
    for run in [*runs.values()] * 2:
        run()
    times = side_by_side({name: partial(seconds_per_call, run, 0.005) for name, run in runs.items()}, rounds=5)
    if compiled.eager_calls:
        raise SystemExit("A compiled case ran eagerly.")
    return times


def main(description, title, cases):
    """`cases[name](name, dtype, side)` gives a function to time for "eager" and for each peer."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="names to time; by default all")
    parser.add_argument("--sides", type=int, nargs=2, default=[3, 1000], help="of a small and of a large square input")
    options = parser.parse_args()
    sides = dict(zip(("small", "large"), options.sides))
    names = options.only or list(cases)
    times = {
        (name, size, dtype): timed(cases[name](name, dtype, sides[size]))
        for name, size, dtype in itertools.product(names, sides, ("float32", "float64"))
    }

    def ratio(name, mode, size, dtype):
        found = times[name, size, dtype]
        peers = [found[peer] for peer in PEERS[mode] if peer in found]
        return min(peers) / found[mode] if peers else None

    rows = [[name, *(ratio(name, *column) for column in COLUMNS)] for name in names]
    columns = [[each for each in column if each] or [np.nan] for column in list(zip(*rows))[1:]]
    rows.sort(key=lambda row: min(filter(None, row[1:]), default=np.inf))
    rows += [[f"**{f.__name__}**", *map(f, columns)] for f in (min, statistics.median, max)]
    print_table(f"{title}: the best peer's time over ours, worst gap first", ["", *map(" ".join, COLUMNS)], rows)
    return times
