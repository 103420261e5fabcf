"""The engine's error messages, kept apart so that the engine reads as an algorithm."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.errors import BroadcastWarning, DTypeError, GraphError, NonFiniteError, RuleShapeError
from minigrad.ops.op import Op

if TYPE_CHECKING:
    from minigrad.autograd.graph import Node


def dropped_graph(action: str) -> GraphError:
    return GraphError(
        f"{action} would cut this Tensor off from its graph. To print, plot or store it, use t.item(), t.numpy() or "
        "t.detach(). To keep the gradient, write np.exp(t) for math.exp(t), np.stack([a, b]) for np.array([a, b]) "
        "or a list, np.dot(frame, t) for frame @ t, and np.zeros_like(t) for an array to assign into."
    )


def cannot_require_grad(dtype: Any) -> DTypeError:
    fix = "Keep the real and imaginary parts apart." if dtype.kind == "c" else "Use dtype=np.float32 or float64."
    return DTypeError(f"Only float32 and float64 Tensors can have gradients, and this one is {dtype}. {fix}")


def no_graph() -> GraphError:
    return GraphError(
        "This Tensor has no graph: nothing that it was computed from has requires_grad=True, "
        "or it was computed under no_grad() or from detach()."
    )


def changed_leaf() -> GraphError:
    return GraphError(
        "A Tensor made with requires_grad=True cannot be changed in place while recording. To update it, "
        "use `with mg.no_grad():`. To compute with it, write `t = t + u`, or assign into t.copy()."
    )


def stale_view() -> GraphError:
    return GraphError(
        "This Tensor is a view of one that has changed since, so writing through it is ambiguous. "
        "Assign to the original (t[i] = ...), or take a .copy() of the view."
    )


def spent_graph(op: Op) -> GraphError:
    return GraphError(
        f"An earlier backward pass freed this graph (at {op.name}). To go through it twice, pass "
        "retain_graph=True the first time. To carry a value into the next step, use its .detach()."
    )


def missing_rule(op: Op, position: int) -> GraphError:
    return GraphError(f"{op.name} has no rule for input {position}. Give it one with {op.name}.defvjp(...).")


def in_rule(op: Op, error: Exception, on_tensors: bool) -> str:
    note = f"This happened in the gradient rule of {op.name}."
    if "read-only" in str(error):
        return f"{note} A rule must not change its arguments: write `g = g * x` rather than `g *= x`."
    if on_tensors:
        return f"{note} For higher derivatives it runs on Tensors, so it may only call functions with rules."
    return note


def in_forward(op: Op, values: Sequence[Array]) -> str:
    return f"This happened in {op.name}, on inputs of shape {', '.join(str(np.shape(v)) for v in values[:8])}."


def not_an_array(op: Op, out: Any) -> DTypeError:
    return DTypeError(f"An op returns one array, but {op.name} returned {type(out).__name__}.")


def not_a_gradient(op: Op, position: int, g: Any) -> DTypeError:
    return DTypeError(f"The rule for input {position} of {op.name} must return a real array, not {g!r:.60}.")


def wrong_shape(op: Op, position: int, found: Shape, expected: Shape) -> RuleShapeError:
    hint = "" if op.broadcasts else " If the op broadcasts its inputs, declare it with @mg.op(broadcasts=True)."
    error = RuleShapeError(
        f"The rule for input {position} of {op.name} returned shape {found}, but that input has shape {expected}.{hint}"
    )
    error.may_broadcast = not op.broadcasts
    return error


def leaked_nan() -> NonFiniteError:
    return NonFiniteError(
        "A gradient is NaN, most likely from values that np.where or a mask left out: they are still "
        "differentiated, and 0 * NaN is NaN. Make the input safe with an inner where:\n"
        "    safe = np.where(x > 0, x, 1)\n"
        "    np.where(x > 0, safe * np.log(safe), 0)"
    )


def non_finite_loss(root: Node, loss: Array) -> NonFiniteError:
    """Follow the bad value back to where it began."""
    node, origin = root, "It is itself an input."
    while node.parents and not node.spent:
        bad = [i for i, value in enumerate(node.inputs) if value is not None and not np.isfinite(value).all()]
        if not bad:
            origin = f"The first op to go non-finite was {node.op.name}, from finite inputs."
            break
        # An infinity may be a deliberate mask, so a NaN is the better suspect.
        position = max(bad, key=lambda i: bool(np.isnan(node.inputs[i]).any()))
        parent, value = node.parents[position], np.asarray(node.inputs[position])
        if parent is None or not parent.parents:
            at = tuple(np.argwhere(~np.isfinite(value))[0].tolist())
            origin = (
                f"It began in input {position} of {node.op.name}, {'a parameter' if parent else 'data'} "
                f"of shape {value.shape} that holds {value[at]} at index {at}."
            )
            break
        node = parent
    return NonFiniteError(
        f"The loss is {'NaN' if np.isnan(loss).any() else 'infinite'}, so no gradient was written. {origin} "
        "The usual causes are a learning rate that is too high, missing values in the data, "
        "a log, root or division outside its domain, and a mean of nothing, as when every label is ignored."
    )


def warn_of_outer_broadcast(op: Op, a: Array, b: Array) -> None:
    """Called for square results. A column against a vector is far more often a slip than meant."""
    shapes = getattr(a, "shape", ()), getattr(b, "shape", ())
    size = max(getattr(a, "size", 1), getattr(b, "size", 1))
    if size < 2 or set(shapes) != {(size, 1), (size,)}:
        return
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHERS:
        frame, level = frame.f_back, level + 1
    if not str(frame.f_globals.get("__name__")).startswith("minigrad."):
        warnings.warn(
            f"{op.name} of shapes {shapes[0]} and {shapes[1]} gives a ({size}, {size}) matrix. To pair the "
            "elements, write column[:, 0]. If every pair is meant, say so with vector[None, :].",
            BroadcastWarning,
            stacklevel=level,
        )


_DISPATCHERS = ("minigrad.ops.op", "minigrad.autograd.tensor", "minigrad.autograd.numpy_api")
