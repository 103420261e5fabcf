"""A whole `mg.fit`, beside JAX with each shuffled epoch inside one `lax.scan`. Each run is a new process."""

import argparse
import compileall
import dataclasses
import math
import time
from pathlib import Path

STARTED = time.perf_counter()  # A cold run pays for every import, NumPy's too.

import numpy as np  # noqa: E402
import steps  # noqa: E402
from timing import answer, ask, print_table, start_process  # noqa: E402
from workloads import OTHER_SIZES, WORKLOADS  # noqa: E402

# The workload, the batch size, the batches in an epoch, and the epochs. The second of each kind was not tuned to.
RUNS = {
    "line, 1 point a step": (WORKLOADS["line"], 1, 10_000, 40),
    "line-2, 1 point a step": (OTHER_SIZES["line-2"], 1, 7_000, 60),
    "neuron, batches of 20": (WORKLOADS["neuron"], 20, 200, 300),
    "neuron-2, batches of 17": (OTHER_SIZES["neuron-2"], 17, 130, 450),
    "mlp-s, batches of 40": (WORKLOADS["mlp-s"], 40, 45, 1000),
    "mlp-s-2, batches of 25": (OTHER_SIZES["mlp-s-2"], 25, 90, 500),
    "neuron, full batch of 400": (WORKLOADS["neuron"], None, 1, 20_000),
    "mlp-m, batches of 64": (WORKLOADS["mlp-m"], 64, 100, 30),
}


def minigrad_run(w, x, y, size, epochs, dtype):
    import minigrad as mg

    model, loss, optimizer = steps.minigrad_parts(w, dtype)
    options = {"loss": loss, "optimizer": optimizer, "batch_size": size, "progress": False}
    mg.manual_seed(1)
    return lambda scale=1: mg.fit(model, x, y, epochs=epochs * scale, **options).loss[0]


def jax_run(w, x, y, size, epochs, dtype):
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    advance, rng, data = steps.jax_advance(w), np.random.default_rng(1), jax.device_put((x, y))
    weights = [jax.numpy.asarray(p, dtype) for p in w.start()[0]]
    moments = lambda: [jax.numpy.asarray(np.zeros(p.shape, dtype)) for p in weights if w.optimizer == "adam"]
    state = (weights, moments(), moments(), np.zeros((), dtype))

    def whole_epoch(state, x, y, order):
        if order is None:
            return advance(state, x, y)
        state, losses = jax.lax.scan(lambda state, rows: advance(state, x[rows], y[rows]), state, order)
        return state, losses.mean()

    epoch = jax.jit(whole_epoch, donate_argnums=0)

    def run(scale=1):
        nonlocal state
        losses = []
        for _ in range(epochs * scale):
            state, loss = epoch(state, *data, size and rng.permutation(len(x)).reshape(-1, size))
            losses.append(float(loss))
        return losses[0]

    return run


def serve(library, name, dtype):
    """The cold run, and then a step's time from the difference between two runs, which leaves out the set-up."""
    w, size, batches, epochs = RUNS[name]
    _, x, y = dataclasses.replace(w, batch=size * batches if size else w.batch).start()
    x, y = x.astype(dtype), y.astype(dtype) if y.dtype.kind == "f" else y
    run = {"minigrad": minigrad_run, "jax": jax_run}[library](w, x, y, size, epochs, dtype)
    loss = run()
    cold = time.perf_counter() - STARTED

    def seconds(scale):
        start = time.perf_counter()
        run(scale)
        return time.perf_counter() - start

    short = seconds(1)
    scale = 1 + math.ceil(0.3 / short)
    input()
    answer({"cold": cold, "loss": loss, "step": (seconds(scale) - short) / ((scale - 1) * epochs * batches)})


def row(name, dtype, cores):
    def once(library):
        process = start_process(__file__, "--serve", library, name, dtype, cores=cores)
        result = ask(process)
        process.communicate()
        return result

    ours, theirs = zip(*[(once("minigrad"), once("jax")) for _ in range(3)])
    # The shuffles are the same, so the first epoch's loss is too.
    np.testing.assert_allclose(ours[0]["loss"], theirs[0]["loss"], rtol=1e-3)
    step, cold = ([np.median([each[what] for each in runs]) for runs in (ours, theirs)] for what in ("step", "cold"))
    return [name, step[0] * 1e6, step[1] * 1e6, step[1] / step[0], *cold, cold[1] / cold[0]]


def main(dtype="float32", cores=1, matching=""):
    compileall.compile_dir(Path(__file__).parents[1] / "minigrad", quiet=1)  # As installing it does.
    header = ["", "Ours, µs a step", "JAX, µs a step", "JAX / ours", "Ours cold, s", "JAX cold, s", "JAX / ours"]
    rows = [row(name, dtype, cores) for name in RUNS if matching in name]
    print_table(f"A whole fit, {dtype}, on {cores} core(s)", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--matching", default="", help="only the runs with this in their names")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
    else:
        main(options.dtype, options.cores, options.matching)
