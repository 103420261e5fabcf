"""scan: a loop that carries a state. Eagerly it is just that loop; a compiler can trace its step once."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import settings, tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.gradients import separate
from minigrad.errors import CompileError, DTypeError, ShapeError
from minigrad.ops import plain
from minigrad.ops.stand_in import tracing
from minigrad.transforms.calls import Call, as_data, is_branch


def scan(step: Function, carry: Any, xs: Any = None, length: int | None = None) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each x along the first axis of `xs`. Returns the last carry and the ys, stacked.

    Each may be a tree, and `xs` and `y` may be None. Without `xs`, give a `length`.

    >>> scan(lambda total, x: (total + x, total), 0.0, [1.0, 2.0, 3.0])[1]
    array([0., 1., 3.])
    """
    call = Call((carry, xs))
    xs = tree.converted(as_data, xs, is_branch)
    length = _length(xs, length)
    loop = _FlatStep(step, carry, xs)
    carry, inputs = tree.leaves(loop.carry, Tensor | int | float), tree.leaves(xs, Tensor)

    if length:
        carry, stacked = _all_steps(loop, carry, inputs, length)
    else:  # One step on zeros shows the shapes that the ys would have had.
        with np.errstate(all="ignore"):
            stacked = [y[None][:0] for y in loop(carry, [Tensor(np.zeros(x.shape[1:], x.dtype)) for x in inputs])[1]]
    carry = list(map(as_tensor, carry))
    return call.returned((tree.refilled(loop.carry, carry), tree.refilled(loop.y, stacked)))  # type: ignore[no-any-return]


def _all_steps(loop: Function, carry: list[Any], xs: list[Tensor], length: int) -> tuple[list[Any], list[Any]]:
    """A compiler may take over once every form has settled: a number's dtype, say, or an optimizer's state."""
    compiler, offers, rows = tracing.get(), 3, list[Any]()
    for position in range(length):
        if compiler is not None and offers and length - position > 1 and not any(map(_is_number, carry)):
            offers -= 1
            if (
                results := compiler.loop(loop, carry, [x[position:] if rows else x for x in xs], length - position)
            ) is not None:
                carry, rest = results[: len(carry)], results[len(carry) :]
                columns = [[*(row[i][None] for row in rows), ys] for i, ys in enumerate(rest)]
                return carry, [np.concatenate(each, dtype=each[-1].dtype) for each in columns] if rows else rest
        carry, ys = loop(carry, [x[position] for x in xs])
        rows.append(ys)
    return carry, [np.stack(column, dtype=column[-1].dtype) for column in zip(*rows)]


def scan_first(count: Any, step: Function, xs: list[Any], written: list[Any]) -> Any:
    """The ys of a scan over the first `count` rows. Compiled, one program serves every count, and adds spare rows.

    written: the Tensors and optimizers that the step is likely to change. It only makes tracing quicker.
    """
    if (compiler := tracing.get()) is None:
        return scan(step, None, [x[:count] for x in xs])[1]
    loop = _FlatStep(step, None, xs := list(map(as_data, xs)))
    if (stacked := compiler.loop(loop, [], xs, count, written)) is None:
        raise CompileError("One step cannot stand for all of these.")
    return tree.refilled(loop.y, list(map(plain, stacked)))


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


class _FlatStep:
    """The user's step, on flat lists of Tensors. It holds the carry and the ys to one form."""

    def __init__(self, step: Function, carry: Any, xs: Any) -> None:
        self.step, self.xs = step, xs
        self.carry, self.y = _as_tensors_or_numbers(carry), None
        self._has_begun = self._is_settled = False

    def __call__(self, carry: list[Any], x: list[Tensor]) -> tuple[list[Any], list[Tensor]]:
        result = self.step(tree.refilled(self.carry, map(_own, carry)), tree.refilled(self.xs, map(_own, x)))
        if type(result) not in (tuple, list) or len(result) != 2:
            raise DTypeError("scan's step must return (carry, y). With nothing to stack, return (carry, None).")
        if not self._has_begun:
            self.y = tree.converted(_own, _as_tensors_or_numbers(result[1]))  # The step's own Tensors end with it.
        new, ys = _leaves_in_form(result[0], self.carry, ("carry",)), _leaves_in_form(result[1], self.y, ("y",))
        if not self._is_settled:
            self._settle(carry, new, ys)
        self._has_begun = True
        return new, list(map(as_tensor, ys))

    def _settle(self, old: list[Any], new: list[Any], ys: list[Any]) -> None:
        """A number may take several steps to meet an array, as in a delay line. Once none does, the rest never will."""
        numbers = sum(map(_is_number, old))
        if sum(map(_is_number, new)) == numbers:
            new[:] = map(as_tensor, new)
        self.carry = tree.refilled(self.carry, map(_own, new))
        self.y = tree.refilled(self.y, map(_own if numbers else as_tensor, ys))
        self._is_settled = not numbers


def _as_tensors_or_numbers(values: Any) -> Any:
    """A Python number stays one for now, so that it takes its dtype from what it meets."""
    return tree.converted(lambda leaf: leaf if _is_number(leaf) else as_tensor(leaf), values)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool)


def _own(leaf: Any) -> Any:
    """The step may assign into what it is given."""
    return leaf if _is_number(leaf) else separate(leaf)


def _leaves_in_form(new: Any, old: Any, path: tree.Path) -> list[Any]:
    """The leaves of `new`, in the order of those of `old`. The two must have one structure, shapes and dtypes."""
    if old is None and new is None:
        return []
    if old is None or new is None or tree.is_container(old) or tree.is_container(new):
        before, after = dict(tree.branches(old) or ()), dict(tree.branches(new) or ())
        if type(new) is not type(old) or before.keys() != after.keys():
            raise ShapeError(f"{_change(path, old, new)}. Keep one structure.")
        return [leaf for key in before for leaf in _leaves_in_form(after[key], before[key], (*path, key))]
    if _is_number(new) and _is_number(old):
        return [new]
    new = as_tensor(new, np.result_type(new, old.dtype) if _is_number(new) else None)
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
