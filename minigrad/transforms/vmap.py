"""vmap: a function of one example, run on a whole batch at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import columns, tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.journal import without_shared_writes
from minigrad.errors import SettingError, ShapeError
from minigrad.ops import holds, plain
from minigrad.transforms.batched import (
    Level,
    expose,
    hide,
    levels_of,
    moved,
    one_by_one,
    open_levels,
)
from minigrad.transforms.calls import Call, as_data, is_branch, transformed
from minigrad.transforms.draws import OtherGenerators, drawing_separately


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`f` for each example along an axis, with the results stacked. It equals the loop, and is far quicker.

    in_axes: the axis of the examples, or None for what they all share. One for all the arguments, or a tuple.
    out_axes: where the examples go in the result.

    >>> vmap(np.dot, in_axes=(0, None))([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.])
    """
    return transformed(_mapped, f, in_axes, out_axes)


def _mapped(f: Function, in_axes: Any, out_axes: Any, /, *args: Any, **options: Any) -> Any:
    if arrays := [name for name, value in options.items() if tree.leaves(value, np.ndarray | Tensor)]:
        raise SettingError(f"in_axes cannot say whether to map the keyword {arrays[0]}. Pass it by position.")
    if args and hasattr(f, "_features_in") and in_axes == 0:  # A model will get a table's rows as bare arrays.
        args = columns.matched(f._features_in(args[0]), args[0], "The input"), *args[1:]
    call, lengths = Call(args), {}

    def batch_first(value: Any, axis: int | None, name: str) -> Any:
        if axis is None:  # A Tensor, so that an example can index it.
            return as_tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value
        batch = as_data(value)
        batch = moved(batch, _axis_within(batch.ndim, axis, f"{name} has shape {batch.shape}", "in_axes"), 0)
        lengths[name] = len(batch)
        return _Examples(batch)

    given = _with_axes(batch_first, list(args), in_axes, "args", is_branch, is_root=True)
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{length} in {name}" for name, length in lengths.items()) or "nothing to map"
        raise ShapeError(f"vmap needs one number of examples, but found {found}. Give in_axes=None for what is shared.")
    level = Level(next(iter(lengths.values())))

    def stacked(value: Any, axis: int | None, name: str) -> Tensor:
        tensor: Any = as_tensor(value)
        if axis is None and level in levels_of(tensor):
            rows = expose(tensor, level=level)
            if not (len(rows) and holds(plain(rows == rows[0]))):
                raise ShapeError(f"out_axes is None for {name}, but that differs between the examples. Give an axis.")
            tensor = rows[0]
        if axis is None:
            return tensor.copy()  # type: ignore[no-any-return]
        axis = _axis_within(tensor.ndim + 1, axis, f"{name} has {tensor.ndim + 1} axes when stacked", "out_axes")
        return moved(expose(tensor, level=level), 0, axis).copy()  # type: ignore[no-any-return]

    def examples() -> Any:
        return tree.mapped(lambda x: hide(x.batch.copy(), level=level) if type(x) is _Examples else x, given)

    def run() -> Any:
        if level.size < 2 or others.can_be_watched:
            results = f(*examples(), **options)
        # If f caught an error, or drew from another generator, then it did so once for all the examples.
        if level.size > 1 and (not others.can_be_watched or level.errors or others.have_drawn()):
            results = one_by_one(level, f, examples(), options)
        for each in open_levels.get():  # A traceback would keep f's own Tensors alive, so that they looked shared.
            each.errors = [Exception() for _ in each.errors]
        return _with_axes(stacked, results, out_axes, "the result", tree.is_container)

    others = OtherGenerators((f, given, options))
    with level, drawing_separately(others):
        results = without_shared_writes(run)
    return call.returned(results)


class _Examples:
    def __init__(self, batch: Tensor) -> None:
        self.batch = batch


def _axis_within(ndim: int, axis: int, situation: str, setting: str) -> int:
    if not -ndim <= axis < ndim:
        raise ShapeError(f"{situation}, so it has no axis {axis}. Change {setting}.")
    return axis % ndim


def _with_axes(
    leaf: Callable[[Any, int | None, str], Any],
    value: Any,
    axes: Any,
    name: str,
    is_tree: tree.Test,
    is_root: bool = False,
) -> Any:
    """`leaf` of each leaf and its axis. One axis can stand for a whole branch."""
    is_one = axes is None or (isinstance(axes, int | np.integer) and type(axes) is not bool)
    if is_one and not (is_root or is_tree(value)):
        return value if value is None else leaf(value, axes, name)
    parts = dict(tree.branches(value) or ())
    each = dict.fromkeys(parts, axes) if is_one else dict(tree.branches(axes) or ())
    if each.keys() != parts.keys() or not tree.is_container(value):
        raise SettingError(f"The axes {axes!r} do not fit {name}. Give an int or None, or one for each of its parts.")
    return tree.rebuilt(value, [_with_axes(leaf, parts[key], each[key], f"{name}[{key!r}]", is_tree) for key in parts])
