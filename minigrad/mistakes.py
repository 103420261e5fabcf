"""Classic mistakes in putting a network together. Each trains to the wrong end, or fails far from its cause."""

import contextlib
import dis
import os
import re
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.autograd.diagnose import in_fits_loss
from minigrad.autograd.gradients import node_of
from minigrad.errors import CompileError, SettingError, ShapeError, ignoring_errors
from minigrad.threads import ThreadVar
from minigrad.transforms.reachable import reachable

_LOGITS = "Drop the {}, so that the model gives logits, and apply it only when you need probabilities."
_LOGARITHMS = "End the model with nn.LogSoftmax(), or end it with a Linear and use CrossEntropyLoss."

# By loss, and by the op that made its input: what is wrong, and whether `fit` refuses it. Otherwise it is a warning.
_MISMATCHES = {
    "CrossEntropyLoss": {
        "softmax": (f"Softmax, and CrossEntropyLoss takes a softmax itself. {_LOGITS}", True),
        "sigmoid": (f"Sigmoid, but CrossEntropyLoss takes logits, and cannot fall far on these. {_LOGITS}", False),
    },
    "BCEWithLogitsLoss": {"sigmoid": (f"Sigmoid, and BCEWithLogitsLoss takes a sigmoid itself. {_LOGITS}", True)},
    "NLLLoss": {
        "softmax": (f"Softmax, but NLLLoss needs log-probabilities. {_LOGARITHMS}", True),
        "linear": (f"Linear, but NLLLoss needs log-probabilities. {_LOGARITHMS}", True),
    },
}
_ONLY_MOVE_VALUES = {"reshape", "ravel", "transpose", "getitem", "copy", "astype"}

_LARGEST_EXAMPLE = 2**22  # In numbers.
_FOLDERS = [re.escape(os.path.join(os.path.dirname(file), "")) for file in (os.__file__, __file__)]
_LIBRARY_FILE = re.compile("|".join([*_FOLDERS, "(site|dist)-packages", "<frozen"]))

# While `fit` or `predict` listens: each recurrent or attention layer that runs, with the length of its sequences.
_sequences: ThreadVar[list[tuple[str, int]] | None] = ThreadVar(None)


def check_input_of(loss: str, scores: Tensor, class_axis: int | None = None) -> None:
    """The graph says which op made a loss's input."""
    node: Any = node_of(scores)
    while _name(node) in _ONLY_MOVE_VALUES:
        node = node.parents[0]
    if (mismatch := _MISMATCHES[loss].get(maker := _maker(node))) is None:
        return
    if _name(node) == "softmax" and not _is_over_classes(node, scores, class_axis):
        return
    message, is_refused = f"This model ends in {mismatch[0].format(maker.title())}", mismatch[1]
    if is_refused and in_fits_loss.get():
        raise SettingError(message)
    warnings.warn(message, stacklevel=3)


def _name(node: Any) -> str:
    return node.op.name if node is not None and node.parents and node.op.built_in and not node.is_freed else ""


def _maker(node: Any) -> str:
    """The op's name. A softmax or a sigmoid may also be written out, as e / e.sum() or 1 / (1 + exp(-x))."""
    if _name(node) != "divide":
        return "sigmoid" if _name(node) == "expit" else _name(node)
    above, below = node.parents
    if _name(above) == "exp" and _name(below) == "sum" and _name(below.parents[0]) == "exp":
        return "softmax"
    if above is None and _name(below) == "add" and sorted(map(_name, below.parents)) == ["", "exp"]:
        constants = [node.inputs[0], *(x for x, parent in zip(below.inputs, below.parents) if parent is None)]
        return "sigmoid" if [type(x) in (int, float) and x == 1 for x in constants] == [True, True] else ""
    return ""


def _is_over_classes(node: Any, scores: Tensor, class_axis: Any) -> bool:
    axis = node.settings["axis"]
    if node is node_of(scores):
        return axis in (class_axis, class_axis - scores.ndim)
    return type(axis) is int and np.shape(node.out)[axis] == scores.shape[class_axis]


def note_sequence(layer: object, length: int) -> None:
    if (seen := _sequences.get()) is not None:
        seen.append((type(layer).__name__, length))


@contextlib.contextmanager
def noting_sequences() -> Iterator[list[tuple[str, int]]]:
    token = _sequences.set(seen := list[tuple[str, int]]())
    try:
        yield seen
    finally:
        _sequences.reset(token)


def check_batch_axis(seen: list[tuple[str, int]], rows: int, run: Callable[[int], object]) -> None:
    """Refuse a layer that takes the examples for time steps. `run(n)` calls the model on n rows."""
    if rows not in [length for _, length in seen]:
        return
    with noting_sequences() as again, ignoring_errors():  # The lengths may be equal by chance, so try another.
        run(rows + 1)
    for (name, length), (_, other_length) in zip(seen, again):
        if (length, other_length) == (rows, rows + 1):
            raise SettingError(
                f"{name} takes the first axis of x for time, but batch_size cuts along that axis, as if it held "
                "examples. For x of shape (examples, time, features), make the layer with batch_first=True. "
                "For one long sequence, leave out batch_size."
            )


def check_for_one_example(x: Array, run: Callable[[Array], object], error: Exception) -> None:
    """A model has failed on x. If it can `run` on a batch of two such, x was one example."""
    is_one_example = False
    with ignoring_errors():
        is_one_example = x.size <= _LARGEST_EXAMPLE and run(np.stack([x, x])) is not None
    if is_one_example:
        remedy = "Pass x[None], or for one row of a table, table.iloc[[i]]."
        raise ShapeError(f"x of shape {x.shape} is one example, but predict takes a batch. {remedy}") from error


def name_the_users_line(error: BaseException, function: object) -> None:
    """Start a refusal to compile with the user's own function and line, however deep in a library it arose."""
    if type(error) is not CompileError:
        return
    import linecache  # Only now, as these are slow to import.
    import traceback

    reason = re.sub(r"^Cannot compile (this function[:.]\s|.*, line \d+:\n.*\n)", "", str(error))
    codes = [each.__code__ for each in reachable(function) if type(each) is FunctionType]
    places = [(code, code.co_firstlineno) for code in codes[::-1]]  # The likeliest place goes last.
    if changed := re.match(r"it changes .*?(\w+)(\[[^]]*\])*, and", reason):
        for kind in ("LOAD", "STORE"):
            places += [at for code in codes if code.co_name != "__init__" for at in _uses(code, [changed[1]], kind)]
    cause = error.__cause__ or error
    places += [(frame.f_code, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
    places += _uses(*cause.being_read) if hasattr(cause, "being_read") else []  # It was refused before it ran.
    for code, line in places:
        if not _LIBRARY_FILE.search(code.co_filename):
            where = f"{code.co_qualname.replace('.<locals>', '')} in {code.co_filename}, line {line}"
            source = linecache.getline(code.co_filename, line).strip()
            error.args = (f"Cannot compile {where}:\n    {source}\n{reason}",)


def _uses(code: CodeType, names: list[str], kind: str = "") -> list[tuple[CodeType, int]]:
    """The lines that have all these names, as a line with np.random.rand has three. The first one comes last."""
    lines: dict[Any, list[object]] = {}
    for each in dis.get_instructions(code):
        if each.opname.startswith(kind) and each.positions and each.positions.lineno:
            lines.setdefault(each.positions.lineno, []).append(each.argval)
    inner = [at for each in code.co_consts if type(each) is CodeType for at in _uses(each, names, kind)]
    return inner + [(code, line) for line in reversed(lines) if all(name in lines[line] for name in names)]
