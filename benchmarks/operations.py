"""Each op, forward and backward, beside the peers: eager and compiled, float32 and float64, small and large."""

import contextlib
import warnings
from functools import partial

import autograd
import autograd.numpy as anp
import jax
import numpy as np
import torch
from grid import forward_and_backward, main, rng
from op_cases import OPS
from timing import print_table

import minigrad as mg

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", "Output seems independent")


def logsumexp_by_hand(x, axis):
    top = x.max(axis)
    return top + np.log(np.exp(x - top[:, None]).sum(axis))


def op_runs(name, dtype, side):
    expression, for_torch, by_hand = OPS[name]
    x, y = rng.uniform(0.1, 0.9, (2, side, side)).astype(dtype)
    data = {"x": x, "y": y, "v": x.ravel().copy(), "a": x + x.T + 2 * side * np.eye(side, dtype=dtype)}
    data = {key: value for key, value in data.items() if key in compile(expression, "", "eval").co_names}
    arrays, index = list(data.values()), rng.integers(x.size, size=x.size)

    def bound(source, *first, **scope):
        return eval(f"lambda {', '.join([*first, *data])}: ({source})", scope)

    def on_tensors(tensor, source, **scope):
        leaves = [tensor(array, requires_grad=True) for array in arrays]
        return forward_and_backward(partial(bound(source, i=tensor(index), **scope), *leaves), leaves, tensor)

    forward = bound("x @ y.T" if name == "einsum" else expression, np=np, i=index, logsumexp=logsumexp_by_hand)
    rule, g = bound(by_hand, "g", "o", np=np, i=index), rng.random(np.shape(forward(*arrays)), dtype)[()]

    def written_by_hand():
        out = forward(*arrays)
        return np.isfinite(out).all(), rule(g, out, *arrays)  # backward() makes this check too.

    def hips():
        vjp = autograd.make_vjp(bound(expression, np=anp, i=index), tuple(range(len(arrays))))
        return lambda: vjp(*arrays)[0](g)

    def jitted():
        @jax.jit
        def both(g, i, *arrays):
            out, vjp = jax.vjp(bound(expression, np=jax.numpy, i=i, logsumexp=jax.nn.logsumexp), *arrays)
            return out, vjp(g.astype(out.dtype))

        arguments = jax.device_put((g, index, *arrays))
        return lambda: both(*arguments)[0].block_until_ready()

    runs = {"eager": on_tensors(mg.Tensor, expression, np=np, logsumexp=mg.logsumexp), "by hand": written_by_hand}
    peers = {"PyTorch": partial(on_tensors, torch.tensor, for_torch or expression, np=torch), "HIPS": hips}
    for peer, make in (peers | {"jax.jit": jitted}).items():
        with contextlib.suppress(Exception):  # The peer lacks this function, or its gradient.
            (run := make())()
            runs[peer] = run
    return runs


def print_targets(times):
    """For each of the two targets of an eager op, the spread and the misses."""
    rows = []
    for title, size, top, bottom, meets in [
        ("Small: HIPS autograd's time over ours, 2 or more", "small", "HIPS", "eager", lambda ratio: ratio >= 2),
        ("Large: our time over by hand, 1.3 or less", "large", "eager", "by hand", lambda ratio: ratio <= 1.3),
    ]:
        ratios = {key[0]: t[top] / t[bottom] for key, t in times.items() if key[1:] == (size, "float64") and top in t}
        misses = ", ".join(f"`{name}` {ratio:.2f}" for name, ratio in ratios.items() if not meets(ratio))
        rows.append([title, *np.percentile(list(ratios.values()) or np.nan, [0, 50, 100]).tolist(), misses or "none"])
    print_table("Eager ops in float64", ["Target", "Least", "Median", "Most", "Misses"], rows)


CASES = dict.fromkeys(OPS, op_runs)

if __name__ == "__main__":
    print_targets(main(__doc__, "Ops", CASES))
