"""vmap: a function of one example, run on a whole batch at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.journal import without_shared_writes
from minigrad.errors import SettingError, ShapeError, UnsupportedError
from minigrad.randomness import NOT_DRAWS, drawing_from, generator
from minigrad.transforms.batched import (
    Level,
    aligned,
    expose,
    hide,
    levels_of,
    moved,
    one_by_one,
    open_levels,
    sizes,
    with_levels,
)
from minigrad.transforms.calls import Call, as_data, is_branch, transformed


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
        if axis is None:
            if level in levels_of(tensor):
                raise ShapeError(f"out_axes is None for {name}, but that differs between the examples. Give an axis.")
            return tensor.copy()  # type: ignore[no-any-return]
        axis = _axis_within(tensor.ndim + 1, axis, f"{name} has {tensor.ndim + 1} axes when stacked", "out_axes")
        return moved(expose(tensor, level=level), 0, axis).copy()  # type: ignore[no-any-return]

    def run() -> Any:
        examples = tree.mapped(lambda x: hide(x.batch.copy(), level=level) if type(x) is _Examples else x, given)
        return _with_axes(stacked, f(*examples, **options), out_axes, "the result", tree.is_container)

    source = generator()
    with level, drawing_from(source if isinstance(source, _SeparateDraws) else _SeparateDraws(source)):  # type: ignore[arg-type]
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


class _SeparateDraws:
    """What `mg.generator()` returns under vmap. Each example gets numbers of its own."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, method: str) -> Function:
        if method in NOT_DRAWS:
            raise UnsupportedError(f"generator().{method} does not run under vmap. Seed outside, and use permutation.")

        def draw(*args: Any, **options: Any) -> Any:
            levels = open_levels.get()
            if not levels:
                return getattr(self._source, method)(*args, **options)
            if method in _SIZE_POSITIONS and len(args) <= _SIZE_POSITIONS[method] + 1:
                return self._at_once(method, args, options)
            return one_by_one(levels[-1], draw, args, options)

        return draw

    def _at_once(self, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        levels, position = open_levels.get(), _SIZE_POSITIONS[method]
        size = options.pop("size", args[position] if len(args) > position else None)
        given = tree.mapped(_without_graph, (args[:position], options))
        if size is None:
            size = np.broadcast_shapes(*[np.shape(each) for each in (*given[0], *given[1].values())])
        size = tuple(size) if np.iterable(size) else (size,)
        args, options = tree.mapped(lambda x: aligned(x, levels, len(size)) if levels_of(x) else x, given)
        return with_levels(getattr(self._source, method)(*args, size=sizes(levels) + size, **options), levels)


def _without_graph(value: Any) -> Any:
    return value._unrecorded("Drawing with it") if isinstance(value, Tensor) else value


# The commonest draws are made in one call, with a larger `size`. This is where that argument comes.
_SIZE_POSITIONS = {"random": 0, "standard_normal": 0, "normal": 2, "uniform": 2}
