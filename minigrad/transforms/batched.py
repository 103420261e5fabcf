"""Batched: a stand-in that looks like one example, and holds all of them along hidden leading axes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function, Settings, Shape
from minigrad.errors import GraphError, ShapeError, UnknownValueError
from minigrad.ops import guard, index, shape
from minigrad.ops.op import op
from minigrad.ops.operand import Operand, plain
from minigrad.ops.queries import QUERIES
from minigrad.ops.registry import NUMPY_FUNCTIONS
from minigrad.ops.stand_in import StandIn, holds, uses_stand_ins
from minigrad.ops.sums import total
from minigrad.threads import ThreadVar
from minigrad.transforms.facade import WRITE_ADVICE, ArrayFacade

_births = itertools.count()

# How each call runs on a whole batch. batch_rules.py fills it. A rule gets the function, and then the call's arguments.
RULES: dict[Function | str, Function] = {}


class Level:
    """One call of vmap. It is open until that call returns."""

    def __init__(self, size: int) -> None:
        self.size, self.birth = size, next(_births)
        # Errors that met the whole batch, though in a loop some examples might have got by without them.
        self.errors: list[Exception] = []

    def __enter__(self) -> Level:
        self._tokens = open_levels.set((*open_levels.get(), self)), uses_stand_ins.set(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.errors = []  # Their tracebacks hold arrays.
        open_levels.reset(self._tokens[0])
        uses_stand_ins.reset(self._tokens[1])


Levels = tuple[Level, ...]  # Always oldest first.
open_levels: ThreadVar[Levels] = ThreadVar(())

_REWRITES = {
    "Conversion to an ndarray": (
        "Leave out np.asarray and .numpy(), and write np.stack([a, b]) for np.array([a, b]). "
        "To index an array with it, make that a Tensor."
    ),
    **WRITE_ADVICE,
}


class Batched(ArrayFacade):
    """`values` has a leading axis for each of its levels. It is an ndarray, or a stand-in of another kind."""

    __slots__ = ("dtype", "is_shared", "levels", "ndim", "shape", "size", "values")

    def __init__(self, values: Array, levels: Levels) -> None:
        self.values, self.levels, self.dtype = values, levels, values.dtype
        self.shape: Shape = values.shape[len(levels) :]
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.is_shared = False  # With a view, so that `+=` on it should show elsewhere.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return np.ndarray if self.ndim else self.dtype.type

    @property
    def example(self) -> Any:
        real: Any = getattr(self.values, "example", self.values)
        return real[(0,) * len(self.levels)] if real.size else np.zeros(self.shape, self.dtype)[()]

    @property
    def flags(self) -> Any:
        return self.values.flags and self.example.flags  # A stand-in below wants to know that it was asked.

    def handle(self, function: Function, args: Sequence[Any], options: Settings) -> Any:
        try:
            if (rule := _rule_for(function)) is not None:
                # A rule covers the usual calls. For any other, and for a mistake, one example gives NumPy's own answer.
                with contextlib.suppress(TypeError, ValueError, IndexError, AttributeError):
                    return rule(function, *args, **options)
            return one_by_one(self.levels[-1], function, args, options)
        except Exception as error:
            _note(error, levels_of(*tree.leaves((args, options))))
            raise

    def call_whole(self, function: Function, args: Sequence[Any], options: Settings, error: Exception) -> Any:
        if function is index.masked.forward and index.has_mask(tuple(filter(levels_of, options["index"]))):
            self.refuse("Indexing with a mask")
        if tree.leaves(args, Operand):
            raise error
        for level in self.levels:  # This one is dealt with here, and the user's function never sees it.
            level.errors = [each for each in level.errors if not _is_part_of(each, error)]
        is_ours = guard.is_ours(function) and not isinstance(function, guard.Guarded)
        is_partly_shared = any(hasattr(arg, "shape") and not levels_of(arg) for arg in args)
        if is_ours and is_partly_shared and function not in RULES:
            # It may only have added a batch into an array of its own.
            return guard.call(function, [self.for_each_example(arg) for arg in args], options)
        return self.handle(function, args, options)

    def refuse(self, action: str) -> NoReturn:
        rewrite = _REWRITES.get(action, "Choose with np.where, or return the value and read it outside.")
        message = f"{action} needs one example's numbers, and vmap has them all at once. {rewrite}"
        raise _note(UnknownValueError(message, self), self.levels)

    def holds(self) -> bool:
        if not (for_all := holds(self.values)):
            _note(ValueError("A check has failed for some example."), self.levels)
        return for_all

    def allows_shortcut(self) -> bool:
        return self.values.allows_shortcut() if isinstance(self.values, StandIn) else holds(self.values)

    def every_value(self) -> Array:
        return self.values

    def snapshot(self) -> Batched:
        return Batched(self.values, self.levels)

    def copy(self) -> Batched:
        return Batched(shape.copy(self.values), self.levels)

    def become(self, new: Any) -> None:
        if self.is_shared:
            self.refuse("Writing into an ndarray")
        self.values, self.levels = new.values, new.levels

    def for_each_example(self, value: Any) -> Any:
        return spread(value, levels=self.levels) if isinstance(value, np.ndarray | np.generic) else value

    def gathered(self, share: Any, value: Array) -> Any:
        """Inside vmap each example has a gradient of its own. Once it has returned, a shared input gets their sum."""
        for level in self.levels:
            if level not in open_levels.get() and level not in levels_of(value):
                if type(share) is index.SparseGradient:
                    share = _piece_of_all(share, level, value.ndim)
                elif level in levels_of(share):
                    share = sum_of_examples(share, level=level)
        return share


def _rule_for(function: Function) -> Function | None:
    if function in RULES:
        return RULES[function]
    if isinstance(function, np.ufunc):
        return None if function.signature else RULES["any ufunc"]
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return RULES["any ufunc.reduce"] if function.__name__ == "reduce" else None
    is_composed = guard.is_ours(NUMPY_FUNCTIONS.get(function)) and function not in QUERIES
    return RULES["any composed function"] if is_composed else None


def _is_part_of(earlier: Exception, error: Exception) -> bool:
    """Whether it was raised in the same failed call. To index, NumPy tries several conversions and reports the last."""
    import traceback  # Only now, as it is slow to import.

    if earlier.__traceback__ is None:  # Python 3.11 gives none to an error that only NumPy has seen.
        return type(earlier) is UnknownValueError
    failed = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    callers = [frame for frame, _ in traceback.walk_stack(earlier.__traceback__.tb_frame)]
    return earlier in (error, error.__cause__) or any(frame in failed for frame in callers)


def _note(error: Exception, levels: Levels) -> Exception:
    for level in levels:
        level.errors.append(error)
    return error


def levels_of(*values: Any) -> Levels:
    found: Levels = ()
    for value in map(plain, values):
        if type(value) is Batched and value.levels != found:
            found = merged(found, value.levels) if found else value.levels
    return found


def merged(*groups: Iterable[Level]) -> Levels:
    return tuple(sorted(set(itertools.chain(*groups)), key=lambda level: level.birth))


def sizes(levels: Levels) -> Shape:
    return tuple([level.size for level in levels])


def with_levels(values: Array, levels: Levels) -> Array:
    return Batched(values, levels) if levels else values


def aligned(x: Any, levels: Levels, ndim: int = 0) -> Array:
    """The values of x with an axis for each level, and at least `ndim` more. Those that it lacks have length 1."""
    values, own = (x.values, x.levels) if type(x) is Batched else (x if hasattr(x, "shape") else np.asarray(x), ())
    each = values.shape[len(own) :]
    if own == levels and len(each) >= ndim:
        return values
    return values.reshape((*[level.size if level in own else 1 for level in levels], *[1] * (ndim - len(each)), *each))


def filled(x: Any, levels: Levels) -> Array:
    """As `aligned`, but repeated along the levels that x lacks."""
    values = aligned(x, levels)
    whole = sizes(levels) + values.shape[len(levels) :]
    return values if values.shape == whole else np.broadcast_to(values, whole)


@op(complex=True)
def spread(x: Array, *, levels: Levels) -> Array:
    """The same for each example."""
    levels = merged(levels_of(x), levels)
    return with_levels(filled(x, levels), levels)


@op(complex=True)
def hide(x: Array, *, level: Level) -> Array:
    """The first axis becomes the examples of a level."""
    levels = merged(own := levels_of(x), [level])
    return Batched(moved(aligned(x, own), len(own), levels.index(level)), levels)


@op(complex=True)
def expose(x: Array, *, level: Level) -> Array:
    """The examples of a level become the first axis."""
    levels = merged(levels_of(x), [level])
    others = tuple([each for each in levels if each is not level])
    return with_levels(moved(filled(x, levels), levels.index(level), len(others)), others)


def _hide_rule(g: Array, out: Array, x: Array, *, level: Level) -> Array:
    if level in open_levels.get():
        raise GraphError("Inside vmap, differentiate with respect to the example, and not the whole batch.")
    return expose(g, level=level)


spread.defvjp(lambda g, out, x, *, levels: g)
hide.defvjp(_hide_rule)
expose.defvjp(lambda g, out, x, *, level: hide(g, level=level) if level in levels_of(x) else total(g, 0))


def sum_of_examples(x: Array, *, level: Level) -> Array:
    return total(expose(x, level=level), 0)


def moved(x: Array, source: int, destination: int) -> Array:
    return x if source == destination else shape.moveaxis(x, source, destination)


def advanced(parts: index.Index, ndim: int) -> tuple[list[Any], int, int]:
    """The index with positions for its masks, where its arrays' axes start in the result, and how many they are."""
    if any(index.has_mask((part,)) and (levels_of(part) or not part.ndim) for part in parts):
        raise ValueError
    flat = [each for part in parts for each in (part.nonzero() if index.has_mask((part,)) else [part])]
    return flat, index.where_arrays_go(flat, ndim), max(getattr(each, "ndim", 0) for each in flat)


def _piece_of_all(piece: index.SparseGradient, level: Level, ndim: int) -> index.SparseGradient:
    """One piece for all the examples. Its size is that of their values, however large the array that they index."""
    if level not in levels_of(*piece.index):
        is_batched = level in levels_of(piece.values)
        return index.SparseGradient(piece.index, sum_of_examples(piece.values, level=level)) if is_batched else piece
    parts, start, rank = advanced(piece.index, ndim)

    def of_all(part: Any) -> Any:
        return expose(part[(None,) * (rank - part.ndim)], level=level) if level in levels_of(part) else part

    return index.SparseGradient(tuple(map(of_all, parts)), moved(expose(piece.values, level=level), 0, start))


def one_by_one(level: Level, function: Function, args: Sequence[Any], options: Settings) -> Any:
    """The last resort, and the definition of vmap: a loop over the examples."""
    if not level.size:
        raise ShapeError("This function runs on one example at a time, so vmap needs at least one.")

    def picked(value: Any, position: int) -> Any:
        return expose(value, level=level)[position] if level in levels_of(value) else value

    token = open_levels.set(tuple([each for each in open_levels.get() if each is not level]))
    try:
        calls = (tree.mapped(lambda value, i=i: picked(value, i), (args, options)) for i in range(level.size))  # type: ignore[misc]
        results = [guard.call(function, *call) for call in calls]
    finally:
        open_levels.reset(token)

    def joined(*parts: Any) -> Any:
        if len({np.shape(part) for part in parts}) > 1:
            name = getattr(function, "__name__", "A function")
            raise ShapeError(f"{name} gives each example a result of another shape. Keep one shape, with np.where.")
        return hide(np.stack(parts), level=level)

    columns = zip(*map(tree.leaves, results))
    return tree.refilled(results[0], [joined(*parts) for parts in columns if parts[0] is not None])
