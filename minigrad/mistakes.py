"""Classic mistakes in putting a network together. Each one trains with no error, but to the wrong end."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.autograd import Tensor
from minigrad.autograd.diagnose import in_fits_loss
from minigrad.autograd.gradients import node_of
from minigrad.errors import SettingError, ignoring_errors
from minigrad.threads import ThreadVar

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
