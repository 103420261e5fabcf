"""The engine's error messages, kept apart so that the engine reads as an algorithm."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad import advice
from minigrad.arrays import Array, Shape
from minigrad.errors import (
    BroadcastWarning,
    DTypeError,
    GraphError,
    NonFiniteError,
    RuleShapeError,
    ShapeError,
    ignoring_errors,
)
from minigrad.ops.op import Op
from minigrad.ops.outputs import Outputs, parts_of
from minigrad.ops.stand_in import every_value
from minigrad.threads import ThreadVar

if TYPE_CHECKING:
    from minigrad.autograd.graph import Node

# Inside `fit`'s loss, a likely slip, such as a column that meets a vector, is an error and not a warning.
in_fits_loss: ThreadVar[bool] = ThreadVar(False)

_LOAD_METHOD, _LOAD_ATTR = dis.opmap.get("LOAD_METHOD"), dis.opmap["LOAD_ATTR"]

OUTDATED_READ = (
    "This slice or transpose was taken from a parameter that has been updated since, so it holds old values. Take it "
    "again where you use it: inside the loop, or inside forward. To compute with the old values, keep its .detach()."
)
OUTDATED_WRITE = (
    "This Tensor was read from one that has changed since, so writing through it is ambiguous. "
    "Assign to the original (t[i] = ...), or take a .copy() of the view."
)
DETACHED_WRITE = (
    "This Tensor came from detach(), so writing to it would not change the original. "
    "To change the original, write to t.data. For a separate Tensor, use t.detach().copy()."
)
DOUBTFUL_RESHAPE = (
    "This Tensor is a reshape of one that is not in C order in memory, so a write to it would not reach the original. "
    "To change the original, assign into it directly. For a separate Tensor, take a .copy() of the reshape."
)
ONE_ELEMENT = (
    "This Tensor is a copy of what was read from another, so writing to it would not change the original. "
    "Write t[i] = value, or t.data[i] = value for a parameter. For a separate Tensor, take a .copy()."
)
READ_ONLY = "A broadcast Tensor, or the real or imaginary part of one, is a read-only view. Assign into a .copy()."
UNRECORDED_VIEW = "This view was taken under no_grad(), so a write now would lose gradients. Take the view again here."


def _function_being_called() -> str:
    """Its name in the source, as one that is written in C leaves no frame. It is "" if there is no source."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("minigrad."):
        frame = frame.f_back
    with ignoring_errors():
        place: Any = inspect.getframeinfo(frame, 0)
        source = ast.get_source_segment("".join(linecache.getlines(place.filename)), place.positions)
        call: Any = ast.parse(f"({source})", mode="eval").body
        return ast.unparse(call.func).rpartition(".")[2]
    return ""


def dropped_graph(action: str) -> GraphError:
    if draw := advice.DRAWS.get(_function_being_called()):
        return GraphError(f"A random generator would cut this Tensor off from its graph. Write {draw}.")
    return GraphError(
        f"{action} would cut this Tensor off from its graph.\n"
        "To print, plot or store it, use t.item(), t.numpy() or t.detach().\n"
        "If it came from mg.grad or its kin and is going to SciPy, make that call under `with mg.no_grad():`.\n"
        "To keep the gradient, write:\n"
        "    np.exp(t)                            for math.exp(t)\n"
        "    np.stack([a, b])                     for np.array([a, b]), or a list of Tensors\n"
        "    np.dot(data, t)                      for data.dot(t), or a DataFrame @ t\n"
        "    minigrad.scipy.stats.norm.logpdf(t)  for scipy.stats.norm.logpdf(t); likewise special and linalg\n"
        "    mu + sigma * rng.standard_normal()   for rng.normal(mu, sigma)\n"
        "    masked.filled()                      for a masked array\n"
        "    np.zeros_like(t)                     for an array to assign into"
    )


def cannot_require_grad(dtype: Any) -> DTypeError:
    fix = "Use dtype=np.float32 or float64."
    if dtype.kind == "c":
        fix = "Make the real and imaginary parts two Tensors, and write x + 1j * y."
    return DTypeError(f"Only float32 and float64 Tensors can have gradients, and this one is {dtype}. {fix}")


def only_for_real_values(op: Op) -> DTypeError:
    fix = "" if op.built_in else " If its rule is right for them, declare it with @mg.op(complex=True)."
    return DTypeError(f"{op.name} has no gradient for complex values. Give it np.real, np.imag or abs of them.{fix}")


def complex_end(action: str) -> DTypeError:
    return DTypeError(f"{action} real values, and these are complex. Take np.real, np.imag or abs of them first.")


def number_as_a_key() -> DTypeError:
    return DTypeError(
        "A dict or a set would never find this Tensor under its number. Look up t.item() instead. "
        "Under vmap or mg.compile, index a Tensor with it, or choose with np.where(t == key, ...)."
    )


def no_graph() -> GraphError:
    return GraphError(
        "This Tensor has no graph: nothing that it was computed from has requires_grad=True, "
        f"or it was computed under no_grad() or from detach(). {advice.UPDATE}"
    )


def changed_leaf() -> GraphError:
    return GraphError(
        "A Tensor made with requires_grad=True cannot be changed in place while recording. To update it, "
        "use `with mg.no_grad():`. To compute with it, write `t = t + u`, or assign into t.copy()."
    )


def freed_graph(op: Op) -> GraphError:
    return GraphError(
        f"An earlier backward pass freed this graph (at {op.name}). If the value should follow the parameters, compute "
        "it again in each step. To carry it into the next step as it is, use its .detach(). To go through one "
        "step's graph twice, pass retain_graph=True the first time."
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


def not_a_gradient(op: Op, position: int, g: Any) -> DTypeError:
    return DTypeError(f"The rule for input {position} of {op.name} must return a real array, not {g!r:.60}.")


def wrong_shape(op: Op, position: int, found: Shape, expected: Shape) -> RuleShapeError:
    hint = "" if op.broadcasts else " If the op broadcasts its inputs, declare it with @mg.op(broadcasts=True)."
    error = RuleShapeError(
        f"The rule for input {position} of {op.name} returned shape {found}, but that input has shape {expected}.{hint}"
    )
    error.may_broadcast = not op.broadcasts
    return error


def warn_of_unkept_grad() -> None:
    warnings.warn(f"Only leaves keep .grad. Call t.retain_grad() before backward(). {advice.UPDATE}", stacklevel=3)


def nan_gradient(backward_pass: Iterator[tuple[Node, Array]]) -> NonFiniteError:
    """Go through the backward pass again, to see which rule gives the first NaN."""
    name, left_values_out, graph = _first_culprit(backward_pass, np.isnan)
    if graph and (origin := _origin(graph))[1]:
        return NonFiniteError(
            f"NaN in the data reached a gradient, though not the result. {origin[0]} Mask before computing:\n"
            "    seen = ~np.isnan(y)\n"
            "    np.sum((y[seen] - prediction[seen]) ** 2)"
        )
    cause = "Most likely an infinite slope, as of sqrt or log at 0, met a zero"
    if left_values_out:
        cause = "Most likely it is from values that np.where or a mask left out: they are still differentiated"
    return NonFiniteError(
        f"The gradient rule of {name} gave NaN, though the result is finite. {cause}, and 0 * inf and 0 * NaN are NaN. "
        "Keep the op away from such values by adding a small constant, or with an inner where:\n"
        "    safe = np.where(x > 0, x, 1)\n"
        "    np.where(x > 0, np.sqrt(safe), 0)"
    )


def infinite_gradient(backward_pass: Iterator[tuple[Node, Array]]) -> str:
    name = _first_culprit(backward_pass, np.isinf)[0]
    if name is None:
        return "Gradients overflowed as they were added up. Scale the loss down."
    return f"The gradient rule of {name} gave an infinite slope. Keep its input away from that point."


def _first_culprit(
    backward_pass: Iterator[tuple[Node, Array]], is_bad: np.ufunc
) -> tuple[str | None, bool, list[Node]]:
    """The op that first sent a bad gradient on, whether any op before it left values out, and the graph up to it."""
    sender: dict[Node | None, Node] = {}
    left_values_out, infinite_slope = False, None
    with np.errstate(all="ignore"):
        for node, g in backward_pass:
            name = sender[node].op.name if node in sender else "the starting gradient"
            shares = list(map(every_value, parts_of(g)))
            if any(is_bad(share).any() for share in shares):
                earlier = f", after an infinite slope in {infinite_slope}," if infinite_slope else ""
                older = [node, *(each for each, _ in backward_pass)][::-1]
                return name + earlier, left_values_out, [*older, sender[node]] if node in sender else []
            infinite_slope = infinite_slope or (name if any(np.isinf(each).any() for each in shares) else None)
            left_values_out |= bool(node.parents) and node.op.selects
            sender.update(dict.fromkeys(node.parents, node))
    return None, left_values_out, []


def non_finite_loss(graph: Sequence[Node], loss: Array) -> NonFiniteError:
    return NonFiniteError(
        f"The loss is {'NaN' if np.isnan(loss).any() else 'infinite'}, so no gradient was written. "
        f"{_origin(graph)[0]} The usual causes are a learning rate that is too high, missing values in the data, "
        "a log, root or division outside its domain, and a mean of nothing, as when every label is ignored."
    )


def _origin(graph: Sequence[Node]) -> tuple[str, bool]:
    """Follow a bad value back from the last node. Returns where it began, and whether that is a NaN in the data."""
    worst: dict[Node | None, int] = {}

    def badness(value: Any, parent: Node | None) -> int:
        """2 for NaN, 1 for an infinity, which may be a deliberate mask. A value that was not saved is as its inputs."""
        if type(value) is Outputs:
            return max(badness(part, None) for part in parts_of(value))
        if not isinstance(value, np.ndarray | np.generic | float):
            return worst.get(parent, 0)
        return 2 if np.isnan(every_value(value)).any() else int(np.isinf(every_value(value)).any())

    for node in (node for node in graph if node.parents):
        worst[node] = max(map(badness, node.inputs, node.parents))
        worst[node] = badness(node.out, node)
    node = graph[-1]
    while node.parents and not node.is_freed:
        scores = list(map(badness, node.inputs, node.parents))
        if not any(scores):
            return f"The first op to go non-finite was {node.op.name}, from finite inputs.", False
        position = scores.index(max(scores))
        parent = node.parents[position]
        if parent is None or not parent.parents:
            value = np.asarray(every_value(node.inputs[position]))
            at = tuple(np.argwhere(~np.isfinite(value))[0].tolist())
            return (
                f"It began in input {position} of {node.op.name}, {'a parameter' if parent else 'data'} "
                f"of shape {value.shape} that holds {value[at]} at index {at}."
            ), parent is None and bool(np.isnan(value[at]))
        node = parent
    return "It is itself an input.", False


def check_for_column_against_vector(op: Op, values: Sequence[Array], out: Array) -> None:
    """A column that meets a vector of its length gives a square matrix, which is far more often a slip than meant."""
    size = len(out)
    if size < 2 or len(values) != 2 or not op.built_in or op.selects:
        return
    shapes = [getattr(value, "shape", ()) for value in values]
    if set(shapes) != {(size, 1), (size,)}:
        return
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHERS:
        frame, level = frame.f_back, level + 1
    if str(frame.f_globals.get("__name__")).startswith("minigrad."):
        return
    message = (
        f"{op.name} of shapes {shapes[0]} and {shapes[1]} gives a ({size}, {size}) matrix. To pair the "
        "elements, write column[:, 0]. If every pair is meant, say so with vector[None, :]."
    )
    if in_fits_loss.get():
        raise ShapeError(message)
    warnings.warn(message, BroadcastWarning, stacklevel=level)


_DISPATCHERS = ("minigrad.ops.op", *(f"minigrad.autograd.{name}" for name in ("tensor", "numpy_api", "dispatch")))


def check_for_shuffle() -> None:
    """A shuffle swaps rows by `t[i], t[j] = t[j], t[i]`. Rows are views, so that would duplicate one and lose one."""
    caller = sys._getframe(2)
    is_plain_assignment = dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE")
    if not is_plain_assignment or caller.f_globals.get("__name__") == "random":
        raise GraphError(
            "A library is copying rows within this Tensor, as a shuffle does, and that would lose some of them. "
            "Write t = t[rng.permutation(len(t))]."
        )


def check_for_a_call_of_size() -> None:
    """For PyTorch's `t.size(0)`, Python would say only that an int is not callable. Its bytecode shows that coming."""
    caller = sys._getframe(2)
    opcode, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    if opcode == _LOAD_METHOD or (opcode == _LOAD_ATTR and argument % 2 and sys.version_info >= (3, 12)):
        raise DTypeError("As in NumPy, t.size is the number of elements. For an axis's length, write t.shape[0].")
