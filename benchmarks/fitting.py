"""Starting up and training: importing, `fit`, and a hand-written loop, from ndarrays and from DataFrames."""

import compileall
import itertools
import os
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import steps
import torch
from sklearn.neural_network import MLPRegressor
from timing import print_table, side_by_side, timed_pairs

import minigrad as mg
from minigrad import nn, optim

torch.set_num_threads(1)

DIGITS = "from sklearn.datasets import load_digits; import time\n"
DIGITS += "x, y = load_digits(return_X_y=True); x = (x / 16).astype('f')\n"
COLD_STARTS = {
    "minigrad": "import minigrad as mg; from minigrad import nn, optim\n"
    "m = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))\n"
    "mg.fit(m, x, y, loss=nn.CrossEntropyLoss(), optimizer=optim.Adam(m.parameters()), epochs={0}, batch_size=32)",
    "peer": "from sklearn.neural_network import MLPClassifier\n"
    "MLPClassifier((32,), batch_size=32, max_iter={0}, n_iter_no_change={0}, alpha=0).fit(x, y)",
}


def in_a_new_process(setup, code):
    script = f"{setup}start = time.perf_counter()\n{code}\nprint(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout)


def cold_starts():
    compileall.compile_dir(os.path.dirname(mg.__file__), quiet=1)  # As installing it does.
    for epochs in (20, 200):
        timers = {name: partial(in_a_new_process, DIGITS, code.format(epochs)) for name, code in COLD_STARTS.items()}
        yield f"fit, digits, {epochs} epochs, cold start", "MLPClassifier", *side_by_side(timers, 3).values()
    timers = {name: partial(in_a_new_process, "import time\n", f"import {name}") for name in ("minigrad", "numpy")}
    yield "import", "import numpy", *side_by_side(timers).values()


def on_a_table(dtype, rows, as_frame):
    """Pairs of functions that train an 11 → 24 → 1 network: ours and the peer's."""
    values = np.random.default_rng(0).standard_normal((rows, 12), dtype)
    x, y = (pd.DataFrame(values[:, 1:]), pd.Series(values[:, 0])) if as_frame else (values[:, 1:].copy(), values[:, 0])

    def network(nn):
        return nn.Sequential(nn.Linear(11, 24), nn.ReLU(), nn.Linear(24, 1))

    def fit():
        model = network(nn).astype(dtype)
        options = {"epochs": 5, "batch_size": 50, "progress": False}
        mg.fit(model, x, y, loss=nn.MSELoss(), optimizer=optim.Adam(model.parameters()), **options)

    ours, theirs = network(nn).astype(dtype), network(torch.nn).to(getattr(torch, dtype))
    step = steps.training_step(optim.Adam(ours.parameters()), lambda x, y: nn.functional.mse_loss(ours(x), y))
    tensor = (lambda data: torch.tensor(data.to_numpy())) if as_frame else torch.from_numpy
    peer = steps.training_step(
        torch.optim.Adam(theirs.parameters(), fused=True),
        lambda x, y: torch.nn.functional.mse_loss(theirs(tensor(x))[:, 0], tensor(y)),
    )
    regressor = MLPRegressor(hidden_layer_sizes=(24,), batch_size=50, max_iter=5, alpha=0)
    return {
        ("full-batch step, eager", "PyTorch"): (partial(step, x, y), partial(peer, x, y)),
        ("full-batch step, compiled", "PyTorch"): (partial(mg.compile(step), x, y), partial(peer, x, y)),
        ("fit, 5 epochs", "MLPRegressor"): (fit, partial(regressor.fit, x, y)),
    }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    rows = [[what, ours * 1e3, peer, theirs / ours] for what, peer, ours, theirs in cold_starts()]
    print_table("Starting up", ["", "Ours, ms", "Peer", "Peer / ours"], rows)
    columns = list(itertools.product(("float32", "float64"), (150, 20_000)))
    rows = {}
    for as_frame, (dtype, size) in itertools.product((False, True), columns):
        for what, peer, ours, theirs in timed_pairs(on_a_table(dtype, size, as_frame)):
            rows.setdefault((what, "DataFrame" if as_frame else "ndarray", peer), []).append(theirs / ours)
    header = ["", "From", "Peer", *(f"{dtype}, {size:,} rows" for dtype, size in columns)]
    print_table("On a table: the peer's time over ours", header, [[*key, *row] for key, row in sorted(rows.items())])
