"""How time and memory grow: at ten times the size, and over a long run."""

import gc
import os
import tempfile
import time
from functools import partial

import numpy as np
import pandas as pd
import steps
from features import drawn
from layers import CASES as LAYERS
from operations import CASES as OPS
from timing import print_table, seconds_and_megabytes
from workloads import WORKLOADS

import minigrad as mg
from minigrad import nn, optim, plot
from minigrad.testing import check_gradients, check_module


def jobs(scale, folder):
    """Each grows in proportion to `scale`."""
    x = np.random.default_rng(0).standard_normal((2000 * scale, 20))
    line, state = nn.Linear(1, 1), {"w": np.ones(1_000_000 * scale, np.float32)}
    long = mg.Tensor(np.ones((500 * scale, 100)), requires_grad=True)

    def fit(x, dtype):
        model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 1)).astype(dtype)
        options = {"epochs": 5, "batch_size": 32, "progress": False}
        mg.fit(model, x, np.ones(len(x)), loss=nn.MSELoss(), optimizer=optim.Adam(model.parameters()), **options)

    def chain(y):
        for _ in range(5 * scale):
            y = y / (1 + y.sum(0))
        return y

    def first_call():
        mg.compile(chain)(np.ones((time.time_ns() % 997 + 2, 3)))  # A new shape misses the cache of kernels.

    return {
        "fit, float32 from an ndarray": partial(fit, x, np.float32),
        "fit, float64 from a DataFrame": partial(fit, pd.DataFrame(x), np.float64),
        "backward over many slices": lambda: sum(row.sum() for row in long).backward(),
        "jacobian": partial(mg.jacobian(lambda p: np.tanh(x @ p)), np.ones(20)),
        "compile, first call": first_call,
        "save and load": lambda: (mg.save(state, f"{folder}/a"), mg.load(f"{folder}/a")),
        "check_gradients": partial(check_gradients, lambda a, b: np.logaddexp(a, b), examples=150 * scale),
        "check_module": partial(check_module, nn.Sequential(nn.Linear(3, 5 * scale), nn.ReLU()), (3,)),
        "plot.loss_surface": partial(drawn, plot.loss_surface, line, x[:, 0], x[:, 1], loss=nn.MSELoss()),
        "plot.fitted_curve": partial(drawn, plot.fitted_curve, line, x[:, 0], x[:, 1]),
    }


def growth_of_each(title, cases):
    """From 100,000 float32 numbers to 1,000,000. The work of a factorisation or a matrix product grows 32 times."""
    rows = []
    for mode, prepare in (("eager", lambda run: run), ("compiled", mg.compile)):
        growth = {}
        for name, runs in cases.items():
            usual, tenfold = (seconds_and_megabytes(prepare(runs(name, "float32", n)["eager"])) for n in (316, 1000))
            # Below a few kB, memory is Python's own objects.
            growth[name] = tenfold[0] / usual[0], max(tenfold[1], 0.05) / max(usual[1], 0.05)
        for what, ratios in zip(("time", "memory"), zip(*growth.values())):
            most = sorted(zip(ratios, growth), reverse=True)[:8]
            rows.append(
                [f"{title}, {mode}", what, float(np.median(ratios)), ", ".join(f"{n} {r:.0f}" for r, n in most)]
            )
    return rows


def growth_over_a_long_run():
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    step, sizes = steps.minigrad(WORKLOADS["neuron"]), []
    gc.disable()
    for count in (1000, 100_000):
        for _ in range(count):
            step()
        sizes.append(resident())
    gc.enable()
    return sizes[1] - sizes[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        usual, tenfold = ({name: seconds_and_megabytes(job) for name, job in jobs(n, folder).items()} for n in (1, 10))
    rows = [[name, usual[name][0] * 1e3, *np.divide(tenfold[name], usual[name]).tolist()] for name in usual]
    print_table("At ten times the size", ["", "Usual size, ms", "Time grows by", "Memory grows by"], rows)
    rows = growth_of_each("Ops", OPS) + growth_of_each("Layers", LAYERS)
    print_table("Each op and layer at ten times the size", ["", "", "Median growth", "Most"], rows)
    print(f"\nResident memory grew by {growth_over_a_long_run():.2f} MB over 100,000 steps with the collector off.")
