"""Each op, layer, loss and optimizer, forward and backward, small and large, beside the peers."""

import argparse
import warnings
from functools import partial

import autograd
import autograd.numpy as anp
import numpy as np
import torch
from timing import print_table, seconds_per_call, side_by_side

import minigrad as mg

torch.set_num_threads(1)
rng = np.random.default_rng(0)

# name: (expression, PyTorch's if it differs, the gradients written by hand). x and y are square matrices, `v`
# is a vector, `o` is the result and `g` its gradient.
UNARY = {
    "negative": "-g", "abs": "g * np.sign(x)", "square": "2 * g * x", "sqrt": "g / (2 * o)", "reciprocal": "-g * o * o",
    "exp": "g * o", "expm1": "g * np.exp(x)", "log": "g / x", "log1p": "g / (1 + x)", "log2": "g / (x * 0.693)",
    "log10": "g / (x * 2.303)", "sin": "g * np.cos(x)", "cos": "-g * np.sin(x)", "tan": "g * (1 + o * o)",
    "arcsin": "g / np.sqrt((1 - x) * (1 + x))", "arccos": "-g / np.sqrt((1 - x) * (1 + x))",
    "arctan": "g / (1 + x * x)",
    "sinh": "g * np.cosh(x)", "cosh": "g * np.sinh(x)", "tanh": "g * (1 - o * o)", "arcsinh": "g / np.sqrt(1 + x * x)",
    "arctanh": "g / ((1 - x) * (1 + x))", "sign": "np.zeros(x.shape)", "floor": "np.zeros(x.shape)",
    "round": "np.zeros(x.shape)", "sum": "np.full(x.shape, g)", "mean": "np.full(x.shape, g / x.size)",
    "max": "(m := x == o) * (g / np.count_nonzero(m))", "min": "(m := x == o) * (g / np.count_nonzero(m))",
    "prod": "g * np.cumprod(x) * np.cumprod(x.ravel()[::-1])[::-1]", "var": "(x - x.mean()) * (2 * g / x.size)",
    "std": "(x - x.mean()) * (g / o / x.size)", "trace": "np.diag(np.full(len(x), g))",
    "ravel": "g.reshape(x.shape).copy()",
    "squeeze": "g.copy()", "tril": "np.tril(g)", "diag": "np.diag(g)", "linalg.norm": "x * (g / o)",
    "diff": "-np.diff(g, prepend=0, append=0)",
}  # fmt: skip
OPS = {name: (f"np.{name}(x)", None, rule) for name, rule in UNARY.items()} | {
    "add": ("x + y", None, "g, g.copy()"),
    "multiply": ("x * y", None, "g * y, g * x"),
    "divide": ("x / y", None, "g / y, -g * o / y"),
    "power": ("x**y", None, "g * y * x ** (y - 1), g * o * np.log(x)"),
    "maximum": ("np.maximum(x, y)", None, "(w := g * ((x > y) + 0.5 * (x == y))), g - w"),
    "arctan2": ("np.arctan2(x, y)", None, "(w := g / (x * x + y * y)) * y, -w * x"),
    "hypot": ("np.hypot(x, y)", None, "g * x / o, g * y / o"),
    "logaddexp": ("np.logaddexp(x, y)", None, "g * np.exp(x - o), g * np.exp(y - o)"),
    "clip": ("np.clip(x, 0.3, 0.6)", None, "g * (o == x)"),
    "where": ("np.where(x > 0.5, x, y)", None, "g * (m := x > 0.5), g * ~m"),
    "sum over an axis": ("np.sum(x, axis=0)", None, "np.broadcast_to(g, x.shape).copy()"),
    "logsumexp": ("logsumexp(x, 1)", "np.logsumexp(x, 1)", "g[:, None] * np.exp(x - o[:, None])"),
    "cumsum": ("np.cumsum(x, 1)", None, "np.cumsum(g[:, ::-1], 1)[:, ::-1].copy()"),
    "sort": ("np.sort(v)", "np.sort(v)[0]", "np.put(np.empty_like(v), np.argsort(v), g)"),
    "concatenate": ("np.concatenate([x, y])", None, "g[: len(x)].copy(), g[len(x) :].copy()"),
    "stack": ("np.stack([x, y])", None, "g[0].copy(), g[1].copy()"),
    "hstack": ("np.hstack([x, y])", None, "g[:, : len(x)].copy(), g[:, len(x) :].copy()"),
    "split": ("np.split(v, [2])[1]", "np.tensor_split(v, [2])[1]", "np.concatenate([np.zeros(2), g])"),
    "swapaxes": ("np.swapaxes(x, 0, 1)", None, "g.T.copy()"),
    "moveaxis": ("np.moveaxis(x, 0, 1)", None, "g.T.copy()"),
    "broadcast_to": ("np.broadcast_to(x, (2, *x.shape))", None, "g.sum(0)"),
    "flip": ("np.flip(x, (0,))", None, "g[::-1].copy()"),
    "roll": ("np.roll(x, 1, 0)", None, "np.roll(g, -1, 0)"),
    "tile": ("np.tile(x, (2, 1))", None, "g.reshape(2, *x.shape).sum(0)"),
    "repeat": ("np.repeat(x, 2, 0)", "np.repeat_interleave(x, 2, 0)", "g.reshape(len(x), 2, -1).sum(1)"),
    "pad": ("np.pad(x, 1, 'constant')", "np.nn.functional.pad(x, (1, 1, 1, 1))", "g[1:-1, 1:-1].copy()"),
    "slice": ("x[1:]", None, "np.concatenate([np.zeros_like(x[:1]), g])"),
    "index array": ("v[i]", None, "np.add.at(np.zeros(v.shape), i.copy(), g)"),
    "take_along_axis": (
        "np.take_along_axis(v, i, 0)",
        "np.gather(v, 0, i)",
        "np.add.at(np.zeros(v.shape), i.copy(), g)",
    ),
    "matmul": ("x @ y", None, "g @ y.T, x.T @ g"),
    "outer": ("np.outer(x[0], y[0])", None, "np.zeros((2, *x.shape)), g @ y[0], x[0] @ g"),
    "tensordot": ("np.tensordot(x, y, 1)", None, "g @ y.T, x.T @ g"),
    "einsum": ("np.einsum('ij,kj->ik', x, y)", None, "g @ y, g.T @ x"),
    "solve": ("np.linalg.solve(a, y)", None, "-np.linalg.solve(a.T, g) @ o.T"),
    "inv": ("np.linalg.inv(a)", None, "-o.T @ g @ o.T"),
    "slogdet": ("np.linalg.slogdet(a)[1]", None, "g * np.linalg.inv(a).T"),
    "cholesky": ("np.linalg.cholesky(a)", None, "np.tril((w := np.linalg.inv(o)).T @ np.tril(o.T @ g) @ w)"),
    "interp": ("np.interp(v, [0, 0.5, 1], [0, 1, 0])", None, "g * np.array([2.0, -2])[np.searchsorted([0.5], v)]"),
    "polyval": ("np.polyval([1.0, 2, 3], v)", None, "g * np.polyval([2.0, 2], v)"),
}

# name: (arguments, the shape of one example). A small batch is 4, and a large one has about a million numbers.
LAYERS = dict.fromkeys(
    ("Sigmoid", "Tanh", "ReLU", "LeakyReLU", "ELU", "SiLU", "GELU", "Softplus", "Dropout"), ((), (16,))
)
LAYERS |= dict.fromkeys(
    ("MSELoss", "L1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss", "NLLLoss", "CrossEntropyLoss"), ((), (16,))
)
LAYERS |= {
    "Softmax": ((-1,), (50,)),
    "LogSoftmax": ((-1,), (50,)),
    "Linear": ((50, 30), (50,)),
    "Embedding": ((100, 20), (1,)),
    "Conv1d": ((4, 6, 3), (4, 20)),
    "Conv2d": ((3, 6, 3), (3, 10, 10)),
    "MaxPool2d": ((2,), (3, 10, 10)),
    "AvgPool2d": ((2,), (3, 10, 10)),
    "LayerNorm": ((50,), (50,)),
    "BatchNorm1d": ((50,), (50,)),
    "BatchNorm2d": ((3,), (3, 10, 10)),
    "GRUCell": ((20, 20), (20,)),
    "LSTMCell": ((20, 20), (20,)),
    "attention": ((), (2, 10, 8)),
}


def logsumexp_by_hand(x, axis):
    top = x.max(axis)
    return top + np.log(np.exp(x - top[:, None]).sum(axis))


def forward_and_backward(forward, leaves, convert):
    out = forward()
    g = convert(rng.random(tuple(out.shape)).astype(str(out.dtype).removeprefix("torch.")))

    def run():
        for leaf in leaves:
            leaf.grad = None
        forward().backward(g)

    return run


def op_runs(name, side):
    expression, for_torch, by_hand = OPS[name]
    x, y = rng.uniform(0.1, 0.9, (2, side, side))
    data = {"x": x, "y": y, "v": x.ravel().copy(), "a": x + x.T + 2 * side * np.eye(side)}
    data = {key: value for key, value in data.items() if key in compile(expression, "", "eval").co_names}
    index = rng.integers(x.size, size=x.size)

    def bound(source, scope, names=tuple(data)):
        return eval(f"lambda {', '.join(names)}: ({source})", scope)

    def ours():
        leaves = [mg.Tensor(value, requires_grad=True) for value in data.values()]
        f = bound(expression, {"np": np, "i": index, "logsumexp": mg.logsumexp})
        return forward_and_backward(partial(f, *leaves), leaves, mg.Tensor)

    def pytorch():
        leaves = [torch.tensor(value, requires_grad=True) for value in data.values()]
        f = bound(for_torch or expression, {"np": torch, "i": torch.tensor(index)})
        return forward_and_backward(partial(f, *leaves), leaves, torch.tensor)

    numpy_scope = {"np": np, "i": index, "logsumexp": logsumexp_by_hand}
    f, rule = (
        bound("x @ y.T" if name == "einsum" else expression, numpy_scope),
        bound(by_hand, numpy_scope, ("g", "o", *data)),
    )
    g = rng.random(np.shape(f(*data.values())))[()]

    def hips():
        f = bound(expression, {"np": anp, "i": index})
        vjp = autograd.make_vjp(f, tuple(range(len(data))))
        return lambda: vjp(*data.values())[0](g)

    def written_by_hand():
        out = f(*data.values())
        return np.isfinite(out).all(), rule(g, out, *data.values())  # backward() makes this check too.

    runs = {"minigrad": ours(), "by hand": written_by_hand}
    for peer, make in {"PyTorch": pytorch, "HIPS": hips}.items():
        try:
            (run := make())()
            runs[peer] = run
        except Exception:  # The peer lacks this function, or its gradient.
            continue
    return runs


def layer_runs(name, large):
    arguments, example = LAYERS[name]
    shape = (1_000_000 // max(np.prod(example), 20) if large else 4, *example)
    arrays = [rng.standard_normal(shape, np.float32)]
    if name in ("Embedding", "NLLLoss", "CrossEntropyLoss"):
        arrays = [*arrays[: name != "Embedding"], rng.integers(16, size=shape[0])]
    elif name.endswith("Loss"):
        arrays = list(rng.uniform(0.1, 0.9, (2, *shape)).astype(np.float32))
    runs = {}
    for library, nn, tensor in (("minigrad", mg.nn, mg.Tensor), ("PyTorch", torch.nn, torch.tensor)):
        inputs = [tensor(x, requires_grad=i == 0 and x.dtype.kind == "f") for i, x in enumerate(arrays)]
        if name == "attention":
            forward, leaves = partial(nn.functional.scaled_dot_product_attention, *inputs * 3, is_causal=True), inputs
        else:
            layer = getattr(nn, name)(*arguments)
            forward, leaves = partial(layer, *inputs), [*inputs, *layer.parameters()]
        runs[library] = forward_and_backward(
            (lambda f=forward: f()[0]) if name == "LSTMCell" else forward, leaves, tensor
        )
    return runs


def optimizer_runs(name, large):
    runs, values = {}, rng.standard_normal(1_000_000 if large else 10, np.float32)
    for library, optim, tensor in (("minigrad", mg.optim, mg.Tensor), ("PyTorch", torch.optim, torch.tensor)):
        param = tensor(values, requires_grad=True)
        param.grad = tensor(values)
        fused = {"fused": True} if library == "PyTorch" and name != "RMSprop" else {}
        runs[library] = getattr(optim, name)([param], **fused).step
    return runs


def timed(runs):
    return side_by_side({name: partial(seconds_per_call, run, 0.008) for name, run in runs.items()}, rounds=5)


def ratio(times, top, bottom):
    return times[top] / times[bottom] if top in times else None


def main(only):
    rows = []
    for name in (name for name in OPS if not only or name in only):
        small = timed(op_runs(name, 3))
        large = timed({key: run for key, run in op_runs(name, 1000).items() if key != "HIPS"})
        ratios = [ratio(small, "HIPS", "minigrad"), ratio(small, "PyTorch", "minigrad")]
        rows.append(
            [
                name,
                small["minigrad"] * 1e6,
                *ratios,
                ratio(large, "minigrad", "by hand"),
                ratio(large, "PyTorch", "minigrad"),
            ]
        )
    header = ["Op", "Small, µs", "HIPS / ours", "PyTorch / ours", "Large: ours / by hand", "PyTorch / ours"]
    print_table("Ops, on 9 and 1,000,000 float64 elements", header, rows)

    cases = dict.fromkeys(LAYERS, layer_runs) | dict.fromkeys(["SGD", "Adam", "AdamW", "RMSprop"], optimizer_runs)
    rows = [
        [name, *(ratio(timed(runs(name, large)), "PyTorch", "minigrad") for large in (False, True))]
        for name, runs in cases.items()
        if not only or name in only
    ]
    print_table("Layers, losses and optimizers in float32: PyTorch's time over ours", ["", "Small", "Large"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Output seems independent")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names to time; by default all")
    main(parser.parse_args().only)
