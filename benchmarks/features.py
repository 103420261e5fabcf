"""The rest of what users call, small and large: transforms, helpers, checkpoints, the checker and the plots."""

import itertools
import os
import tempfile
from functools import partial

import autograd
import autograd.numpy as anp
import jax
import numpy as np
import torch
from matplotlib.figure import Figure
from timing import print_table, timed_pairs

import minigrad as mg
from minigrad import nn, plot
from minigrad.testing import check_gradients, check_module

jax.config.update("jax_enable_x64", True)
torch.set_num_threads(1)


def transforms(dtype, large):
    t, x = (
        np.linspace(0, 5, 20_000 if large else 40, dtype=dtype),
        np.linspace(0.5, 1, 120 if large else 6, dtype=dtype),
    )
    curve = lambda np: lambda p: p[0] * np.exp(-p[1] * t) * np.cos(p[2] * t)
    misfit = lambda np: lambda p: np.sum((curve(np)(p) - t) ** 2)
    valley = lambda np: lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    by_columns = lambda f: lambda p: np.stack([autograd.make_jvp(f)(p)(unit)[1] for unit in np.eye(3, dtype=dtype)], 1)
    for name, f, start, in_hips, in_jax in [
        ("grad", valley, x, autograd.grad, jax.grad),
        ("value_and_grad", misfit, x[:3], autograd.value_and_grad, jax.value_and_grad),
        ("jacobian", curve, x[:3], by_columns, jax.jacfwd),
        ("hessian", valley, x, autograd.hessian, jax.hessian),
    ]:
        ours, jitted = getattr(mg, name)(f(np)), jax.jit(in_jax(f(jax.numpy)))
        yield (name, "HIPS autograd"), (partial(ours, start), partial(in_hips(f(anp)), start))
        as_arrays = partial(lambda jitted, start: jax.device_get(jitted(start)), jitted, start)
        yield (f"{name}, compiled", "jax.jit"), (partial(mg.compile(ours), start), as_arrays)


def helpers(dtype, large, folder):
    width, rows = (500, 20_000) if large else (7, 90)
    ours = nn.Sequential(*[nn.Linear(width, width) for _ in range(10)]).astype(dtype)
    theirs = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(10)]).to(getattr(torch, dtype))
    x = np.random.default_rng(0).standard_normal((rows, 20), dtype)
    ours(np.ones(width, dtype)).sum().backward()
    theirs(torch.tensor(np.ones(width, dtype))).sum().backward()
    state, tensors = ours.state_dict(), {key: value.clone() for key, value in theirs.state_dict().items()}
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x)), batch_size=32, shuffle=True)

    def saved_by_torch():
        with open(f"{folder}/b", "wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    clip, clip_in_torch = nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_norm_
    return {
        ("save", "torch.save and fsync"): (partial(mg.save, state, f"{folder}/a"), saved_by_torch),
        ("load", "torch.load"): (partial(mg.load, f"{folder}/a"), partial(torch.load, f"{folder}/b")),
        ("load_state_dict", "PyTorch"): (
            partial(ours.load_state_dict, state),
            partial(theirs.load_state_dict, tensors),
        ),
        ("clip_grad_norm_", "PyTorch"): (
            lambda: clip(ours.parameters(), 1),
            lambda: clip_in_torch(theirs.parameters(), 1),
        ),
        ("batches", "DataLoader"): (partial(list, mg.batches(x, batch_size=32)), partial(list, loader)),
    }


def checks(large):
    """On six fixed inputs, since the peer generates none. Checks always run in float64."""
    x = np.random.default_rng(0).standard_normal((30, 20) if large else (2, 3))
    ours, theirs = (m.Sequential(m.Linear(x.shape[1], len(x)), m.Tanh()) for m in (nn, torch.nn))
    leaf, parameters = torch.tensor(x, requires_grad=True), dict(theirs.double().named_parameters())
    f = lambda np: lambda x: np.tanh(x) * np.exp(x).sum()
    layer = lambda x, *values: torch.func.functional_call(theirs, dict(zip(parameters, values)), x)
    six_times = lambda f, *inputs: lambda: [torch.autograd.gradcheck(f, inputs) for _ in range(6)]
    return {
        ("check_gradients", "gradcheck"): (partial(check_gradients, f(np), x), six_times(f(torch), leaf)),
        ("check_module", "gradcheck"): (partial(check_module, ours, x), six_times(layer, leaf, *parameters.values())),
    }


def drawn(draw, *args, **options):
    ax = Figure().subplots()
    draw(*args, **options, ax=ax)
    ax.figure.draw_without_rendering()


def plots(dtype, large):
    """The peer is the same picture in bare Matplotlib, with the line's formula written out in NumPy."""
    x, y = np.random.default_rng(0).standard_normal((2, 20_000 if large else 50), dtype)
    line, history = nn.Linear(1, 1, dtype=dtype), mg.History(loss=np.exp(x).tolist())
    grid = np.linspace(-1, 1, 40).tolist()

    def curve(ax):
        ax.semilogy(history.loss, label="training")
        ax.legend()

    def fitted(ax):
        ax.scatter(x, y, label="data")
        ax.plot(grid, grid, label="model")
        ax.legend(loc="lower left")

    def surface(ax):
        heights = [[np.mean((b + w * x - y) ** 2) for b in grid] for w in grid]
        ax.figure.colorbar(ax.contourf(grid, grid, heights))
        ax.contour(grid, grid, heights)

    return {
        ("plot.loss_curve", "by hand"): (partial(drawn, plot.loss_curve, history), partial(drawn, curve)),
        ("plot.fitted_curve", "by hand"): (partial(drawn, plot.fitted_curve, line, x, y), partial(drawn, fitted)),
        ("plot.loss_surface", "by hand"): (
            partial(drawn, plot.loss_surface, line, x, y, loss=nn.MSELoss()),
            partial(drawn, surface),
        ),
    }


if __name__ == "__main__":
    columns, rows = list(itertools.product(("small", "large"), ("float32", "float64"))), {}
    with tempfile.TemporaryDirectory() as folder:
        for size, dtype in columns:
            large = size == "large"
            pairs = dict(transforms(dtype, large)) | helpers(dtype, large, folder) | checks(large) | plots(dtype, large)
            for what, peer, ours, theirs in timed_pairs(pairs):
                rows.setdefault((what, peer), []).append(theirs / ours)
    header = ["", "Peer", *map(" ".join, columns)]
    print_table("Everything else: the peer's time over ours", header, [[*key, *row] for key, row in rows.items()])
