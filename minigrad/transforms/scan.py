"""scan: a loop that carries a state. Eagerly it is just that loop; a compiler can trace its step once."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import settings, tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.gradients import separate
from minigrad.errors import DTypeError, ShapeError
from minigrad.transforms.calls import Call, as_data, is_branch, tracing


def scan(step: Function, carry: Any, xs: Any = None, length: int | None = None) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each x along the first axis of `xs`. Returns the last carry and the ys, stacked.

    Each may be a tree, and `xs` and `y` may be None. Without `xs`, give a `length`.

    >>> scan(lambda total, x: (total + x, total), 0.0, [1.0, 2.0, 3.0])[1]
    array([0., 1., 3.])
    """
    call = Call((carry, xs))
    xs = tree.converted(as_data, xs, is_branch)
    length = _length(xs, length)
    loop = _Loop(step, carry, xs)
    carry, inputs = tree.leaves(loop.carry, Tensor | int | float), tree.leaves(xs, Tensor)

    stacked: list[Any]
    if not length:  # One step on zeros shows the shapes that the ys would have had.
        with np.errstate(all="ignore"):
            ys = loop(carry, [Tensor(np.zeros(x.shape[1:], x.dtype)) for x in inputs])[1]
        carry, stacked = list(map(as_tensor, carry)), [y[None][:0] for y in ys]
    elif (compiler := tracing.get()) is None:
        carry, stacked = unrolled(loop, carry, inputs, length)
    elif length > 1 and not all(isinstance(leaf, Tensor) for leaf in carry):  # The first step settles their dtypes.
        carry, first = unrolled(loop, carry, inputs, 1)
        carry, rest = compiler.scan(loop, carry, [x[1:] for x in inputs], length - 1)
        stacked = [np.concatenate(pair, dtype=pair[1].dtype) for pair in zip(first, rest)]
    else:
        carry, stacked = compiler.scan(loop, carry, inputs, length)
    return call.returned((tree.refilled(loop.carry, carry), tree.refilled(loop.y, stacked)))  # type: ignore[no-any-return]


def unrolled(loop: Function, carry: list[Any], xs: list[Tensor], length: int) -> tuple[list[Any], list[Any]]:
    rows = []
    for position in range(length):
        carry, ys = loop(carry, [x[position] for x in xs])
        rows.append(ys)
    return carry, [np.stack(column, dtype=column[-1].dtype) for column in zip(*rows)]


def _length(xs: Any, length: int | None) -> int:
    found = {} if length is None else {"length": settings.count("length", length, low=0)}
    for path, x in tree.walk(xs, tree.branches):
        if isinstance(x, Tensor):
            if not x.ndim:
                raise ShapeError(f"xs{tree.subscripts(path)} is one number. scan needs a first axis to go along.")
            found[f"xs{tree.subscripts(path)}"] = len(x)
    if len(set(found.values())) != 1:
        listed = ", ".join(f"{n} for {name}" for name, n in found.items()) or "none"
        raise ShapeError(f"scan needs one number of steps, but found {listed}. Give xs of one length, or length=.")
    return next(iter(found.values()))


class _Loop:
    """The user's step, on flat lists of Tensors. It holds the carry and the ys to one form."""

    def __init__(self, step: Function, carry: Any, xs: Any) -> None:
        self.step, self.xs = step, xs
        self.carry, self.y, self._steps = _as_tensors_or_numbers(carry), None, 0

    def __call__(self, carry: list[Any], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = self.step(tree.refilled(self.carry, map(_own, carry)), tree.refilled(self.xs, map(_own, x)))
        if type(result) not in (tuple, list) or len(result) != 2:
            raise DTypeError("scan's step must return (carry, y). With nothing to stack, return (carry, None).")
        if not self._steps:
            self.y = tree.converted(_own, _as_tensors_or_numbers(result[1]))  # The step's own Tensors end with it.
        carry, ys = _leaves_in_form(result[0], self.carry, ("carry",)), _leaves_in_form(result[1], self.y, ("y",))
        if self._steps < 2:  # By now each number has met its dtype: the carry's in one step, and a y's in two.
            self.carry, self.y = tree.refilled(self.carry, carry), tree.refilled(self.y, ys) if self._steps else self.y
        self._steps += 1
        return carry, ys


def _as_tensors_or_numbers(values: Any) -> Any:
    """A Python number stays one for now, so that it takes its dtype from what it meets."""
    return tree.converted(lambda leaf: leaf if _is_number(leaf) else as_tensor(leaf), values)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool)


def _own(leaf: Any) -> Any:
    """The step may assign into what it is given."""
    return leaf if _is_number(leaf) else separate(leaf)


def _leaves_in_form(new: Any, old: Any, path: tree.Path) -> list[Tensor]:
    """The leaves of `new`, in the order of those of `old`. The two must have one structure, shapes and dtypes."""
    if old is None and new is None:
        return []
    if old is None or new is None or tree.is_container(old) or tree.is_container(new):
        before, after = dict(tree.branches(old) or ()), dict(tree.branches(new) or ())
        if type(new) is not type(old) or before.keys() != after.keys():
            raise ShapeError(f"{_change(path, old, new)}. Keep one structure.")
        return [leaf for key in before for leaf in _leaves_in_form(after[key], before[key], (*path, key))]
    new = as_tensor(new)
    shape, dtype = ((), np.result_type(old, new.dtype)) if _is_number(old) else (old.shape, old.dtype)
    if new.shape != shape or new.dtype != dtype:
        error = DTypeError if new.shape == shape else ShapeError
        raise error(f"{_change(path, old, new)}. Start from the form that it gives.")
    return [separate(new)]


def _change(path: tree.Path, old: Any, new: Any) -> str:
    return f"scan's step changes {path[0]}{tree.subscripts(path[1:])} from {_form(old)} to {_form(new)}"


def _form(value: Any) -> str:
    if tree.is_container(value):
        return f"a {type(value).__name__} of {list(value) if isinstance(value, dict) else len(value)}"
    return f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else repr(value)
