"""The rest of what users call: importing, fit, the transforms, checkpoints, the checker and the plots."""

import compileall
import gc
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import autograd
import autograd.numpy as anp
import jax
import numpy as np
import pandas as pd
import steps
import torch
from matplotlib.figure import Figure
from timing import print_table, seconds_per_call, side_by_side
from workloads import WORKLOADS

import minigrad as mg
from minigrad import nn, optim, plot
from minigrad.testing import check_gradients, check_module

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


def fit_beside_scan(name, epochs, batches=200):
    """Seconds per step, early and late in a long run. An epoch of each takes turns."""
    w = WORKLOADS[name]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batches * w.batch, w.sizes[0]), np.float32)
    y = rng.integers(w.sizes[-1], size=len(x))
    advance, zeros = steps.jax_advance(w), lambda: [jax.numpy.zeros(p.shape) for p in w.start()[0]]
    scan = jax.jit(
        lambda state, x, y, order: jax.lax.scan(lambda s, i: advance(s, x[i], y[i]), state, order), donate_argnums=0
    )
    state, data = ([*map(jax.numpy.asarray, w.start()[0])], zeros(), zeros(), 0.0), jax.device_put((x, y))
    times, start = [], time.perf_counter()

    def after_epoch(history):
        nonlocal state, start
        middle = time.perf_counter()
        state, losses = scan(state, *data, rng.permutation(len(x)).reshape(batches, -1))
        losses.block_until_ready()
        times.append((middle - start, (start := time.perf_counter()) - middle))

    model, loss, optimizer = steps.minigrad_parts(w)
    mg.fit(
        model,
        x,
        y,
        loss=loss,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=w.batch,
        callback=after_epoch,
        progress=False,
    )
    for when, part in (("early", times[2:22]), ("late", times[-20:])):
        yield f"fit, {name}, per step, {when}", "lax.scan", *(np.min(part, axis=0) / batches)


def beside_peers():
    compileall.compile_dir(os.path.dirname(mg.__file__), quiet=1)  # As installing it does.
    for epochs in (20, 200):
        timers = {name: partial(in_a_new_process, DIGITS, code.format(epochs)) for name, code in COLD_STARTS.items()}
        yield f"fit, digits, {epochs} epochs, cold start", "MLPClassifier", *side_by_side(timers, 3).values()
    timers = {name: partial(in_a_new_process, "import time\n", f"import {name}") for name in ("minigrad", "numpy")}
    yield "import", "import numpy", *side_by_side(timers).values()
    yield from fit_beside_scan("mlp-s", 500)
    yield from fit_beside_scan("mlp-m", 60)

    t, start = np.linspace(0, 5, 5000), np.linspace(0.5, 1, 10)
    curve = lambda np: lambda p: p[0] * np.exp(-p[1] * t) * np.cos(p[2] * t)
    valley = lambda np: lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    columns = lambda p: [autograd.make_jvp(curve(anp))(p)(unit)[1] for unit in np.eye(3)]
    state = {f"{i}.weight": np.ones((500, 500), np.float32) for i in range(10)}
    tensors = {key: torch.tensor(value) for key, value in state.items()}

    def saved_by_torch(path):
        with open(path, "wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    with tempfile.TemporaryDirectory() as folder:
        pairs = {
            ("grad, 10 variables", "HIPS autograd"): (
                partial(mg.grad(valley(np)), start),
                partial(autograd.grad(valley(anp)), start),
            ),
            ("hessian, 10 variables", "HIPS autograd"): (
                partial(mg.hessian(valley(np)), start),
                partial(autograd.hessian(valley(anp)), start),
            ),
            ("jacobian, 5,000 × 3", "HIPS forward mode"): (
                partial(mg.jacobian(curve(np)), start[:3]),
                partial(columns, start[:3]),
            ),
            ("save, 10 MB", "torch.save and fsync"): (
                partial(mg.save, state, f"{folder}/a"),
                partial(saved_by_torch, f"{folder}/b"),
            ),
            ("load, 10 MB", "torch.load"): (partial(mg.load, f"{folder}/a"), partial(torch.load, f"{folder}/b")),
        }
        for names, pair in pairs.items():
            yield *names, *side_by_side({i: partial(seconds_per_call, f) for i, f in enumerate(pair)}, 5).values()


def jobs(scale, folder):
    """Each grows in proportion to `scale`."""
    x = np.random.default_rng(0).standard_normal((2000 * scale, 20))
    line, state = nn.Linear(1, 1), {"w": np.ones(1_000_000 * scale, np.float32)}
    long = mg.Tensor(np.ones((500 * scale, 100)), requires_grad=True)

    def fit(x, dtype):
        model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 1)).astype(dtype)
        mg.fit(
            model,
            x,
            np.ones(len(x)),
            loss=nn.MSELoss(),
            optimizer=optim.Adam(model.parameters()),
            epochs=5,
            batch_size=32,
            progress=False,
        )

    def chain(y):
        for _ in range(5 * scale):
            y = y / (1 + y.sum(0))
        return y

    def drawn(draw, *args, **options):
        draw(*args, **options, ax=Figure().subplots()).figure.draw_without_rendering()

    return {
        "fit, float32 from an ndarray": partial(fit, x, np.float32),
        "fit, float64 from a DataFrame": partial(fit, pd.DataFrame(x), np.float64),
        "backward over many slices": lambda: sum(row.sum() for row in long).backward(),
        "jacobian": partial(mg.jacobian(lambda p: np.tanh(x @ p)), np.ones(20)),
        "compile, first call": lambda: mg.compile(chain)(
            np.ones((time.time_ns() % 997 + 2, 3))
        ),  # A new shape misses the cache.
        "save and load": lambda: (mg.save(state, f"{folder}/a"), mg.load(f"{folder}/a")),
        "check_gradients": partial(check_gradients, lambda a, b: np.logaddexp(a, b), examples=150 * scale),
        "check_module": partial(check_module, nn.Sequential(nn.Linear(3, 5 * scale), nn.ReLU()), (3,)),
        "plot.loss_surface": partial(drawn, plot.loss_surface, line, x[:, 0], x[:, 1], loss=nn.MSELoss()),
        "plot.fitted_curve": partial(drawn, plot.fitted_curve, line, x[:, 0], x[:, 1]),
    }


def seconds_and_megabytes(job):
    seconds = min(seconds_per_call(job, 0) for _ in range(2))
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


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
    rows = [[what, ours * 1e3, peer, theirs / ours] for what, peer, ours, theirs in beside_peers()]
    print_table("Beside the best peer", ["", "Ours, ms", "Peer", "Peer / ours"], rows)
    with tempfile.TemporaryDirectory() as folder:
        usual, tenfold = ({name: seconds_and_megabytes(job) for name, job in jobs(n, folder).items()} for n in (1, 10))
    rows = [[name, usual[name][0] * 1e3, *np.divide(tenfold[name], usual[name]).tolist()] for name in usual]
    print_table("At ten times the size", ["", "Usual size, ms", "Time grows by", "Memory grows by"], rows)
    print(f"\nResident memory grew by {growth_over_a_long_run():.2f} MB over 100,000 steps with the collector off.")
