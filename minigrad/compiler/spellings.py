"""Other spellings of NumPy calls, in terms of the few that kernels know. They are used only when building kernels.

Each is plain array code with the same arguments as the call. It returns None where NumPy's own call is the better way.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad import tree
from minigrad.arrays import FLOATS, Array, F, Function
from minigrad.compiler.program import CheckFailed, Instruction, Program, Variable, check
from minigrad.compiler.trace.tracer import Trace, Tracer, symbolic
from minigrad.errors import ignoring_errors
from minigrad.ops import assemble, index, linalg
from minigrad.ops.operand import as_array
from minigrad.ops.science import grids, matrices
from minigrad.ops.shape import along

_SPELLINGS: dict[Function | str, Function] = {}
ON_MATRICES: set[Function] = set()
_LARGEST_MATRIX = 8
_FEW = 4096  # Past about this many operations, a spelling that does extra work loses to one call of NumPy.
_sum: Function = np.add.reduce
_max: Function = np.maximum.reduce
_min: Function = np.minimum.reduce


def _spells(*functions: Function | str) -> Callable[[F], F]:
    return lambda spelling: _SPELLINGS.update(dict.fromkeys(functions, spelling)) or spelling


def respelt(program: Program, unwanted: Collection[Function]) -> Program:
    return replace(program, instructions=list(_respelt(program.instructions, unwanted)))


def _respelt(instructions: list[Instruction], unwanted: Collection[Function]) -> Iterator[Instruction]:
    trace, tuples = Trace(prefix="s"), dict[Variable, Any]()
    trace.has_guesses = True  # Its tracers hold zeros, so its checks must wait for the real values.
    for each in instructions:
        if each.function is operator.getitem and type(each.args[0]) is Variable and each.args[0] in tuples:
            yield _copy(tuples[each.args[0]][each.args[1]], each.out)
        elif not tuples.keys().isdisjoint(each.variables):  # It checks that the tuple has all its parts.
            tuples[each.out] = None
        elif each.step and all(v.dtype.kind != "c" for v in [*each.variables, *each.step.results]):
            yield replace(each, args=(respelt(each.step, unwanted), *each.args[1:]))
        else:
            start, spelling = len(trace.instructions), spelling_of(each.function)
            result = _spelt(each, spelling, trace) if spelling and spelling not in unwanted else None
            yield from (replace(part, origin=each.origin) for part in trace.instructions[start:])
            if type(result) is tuple:
                tuples[each.out] = result
            else:
                yield each if result is None else _copy(result, each.out)


def _copy(value: Any, out: Variable) -> Instruction:
    return Instruction(np.asarray, (symbolic(value),), {}, out)


def _spelt(instruction: Instruction, spelling: Function, trace: Trace) -> Any:
    def stand_in(value: Any) -> Any:
        if type(value) is not Variable:
            return value
        return Tracer(trace, value, value.kind(0) if value.weak else value.laid_out(np.zeros(value.size, value.dtype)))

    # A whole number that changes from call to call may be an axis or a count, and so decide a shape.
    has_number = any(v.dtype.kind in "iu" and not v.shape for v in instruction.variables)
    are_real = all(v.size and v.dtype.kind in "biuf" and (v.is_array or v.weak) for v in instruction.variables)
    if are_real and (not has_number or instruction.function in (np.roll, np.clip, np.searchsorted)):
        args, options = tree.mapped(stand_in, (instruction.args, instruction.options))
        try:
            with ignoring_errors(), np.errstate(all="ignore"):  # It may not take every keyword that NumPy does.
                return spelling(*args, **options)
        except CheckFailed:
            pass
    return None


def spelling_of(function: Function) -> Function | None:
    """A function that needs SciPy goes by its name, so that SciPy is not imported just for this."""
    name, homes = getattr(function, "__name__", ""), map(sys.modules.get, ("scipy.special", "minigrad.scipy.linalg"))
    found = [getattr(home, name, None) for home in homes]
    return _SPELLINGS.get(name if any(getattr(each, "forward", each) is function for each in found) else function)


# Calls that only move elements.


def _gathered(function: Function, x: Array, *args: Any, **options: Any) -> Array:
    """The same call on the positions, counted from 1, shows where each element comes from. 0 stands for itself."""
    if x.size > _FEW or tree.leaves((args, options), Tracer):
        return None
    if (sources := function(np.arange(1, x.size + 1).reshape(x.shape), *args, **options)).size > _FEW:
        return None
    moved = x.reshape(-1)[np.maximum(sources - 1, 0)]
    return moved if sources.all() else np.where(sources > 0, moved, x.dtype.type(0))


for _function in (np.tile, np.repeat, index.on_diagonal.forward):
    _spells(_function)(functools.partial(_gathered, _function))


@_spells(np.roll)
def _roll(x: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return _roll(x.reshape(-1), shift, 0).reshape(x.shape)
    if type(shift) is Tracer and not shift.shape:
        return x[along(axis, x.ndim, np.arange(x.shape[axis]) - shift % x.shape[axis])]
    for distance, one in np.broadcast(shift, axis):
        if cut := -int(distance) % x.shape[one]:
            x = np.concatenate([x[along(one, x.ndim, part)] for part in (slice(cut, None), slice(cut))], int(one))
    return x


@_spells(assemble.pad.forward)
def _pad(x: Array, *, widths: Any, value: float) -> Array:
    filled = np.broadcast_to(np.full((), value, x.dtype), [n + sum(width) for n, width in zip(x.shape, widths)])
    return index.setitem(filled, x, index=assemble.interior(x, widths))


# Elementwise calls, and questions.

_spells("expit")(lambda x: 1 / (1 + np.exp(-x)) if x.dtype in FLOATS else None)
_spells(np.imag)(lambda x: np.zeros(x.shape, x.dtype))


@_spells(np.count_nonzero)
def _count(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return _sum(x != 0, axis, keepdims=keepdims)


_spells(np.any)(lambda x, axis=None, keepdims=False: _count(x, axis, keepdims) > 0)
_spells(np.all)(lambda x, axis=None, keepdims=False: _count(x == 0, axis, keepdims) == 0)


@_spells(np.clip)
def _clip(x: Array, low: Array, high: Array) -> Array:
    x = as_array(x).astype(np.result_type(*[each for each in (x, low, high) if each is not None]))
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@_spells(np.round)
def _round(x: Array, decimals: int = 0) -> Array:
    scale = 10.0 ** abs(decimals)
    return (
        None if x.dtype not in FLOATS else np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale
    )


def _first_extreme(extreme: Function, x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """As in NumPy, a NaN beats any number."""
    positions = np.arange(x.size).reshape(x.shape) if axis is None else _positions(x, axis)
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return _min(np.where(is_extreme, positions, x.size), axis, keepdims=keepdims)


def _positions(x: Array, axis: int) -> Array:
    return np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


for _function, _extreme in ((np.argmax, _max), (np.argmin, _min)):
    _spells(_function)(
        lambda x, *args, f=_extreme, **options: _first_extreme(f, x, *args, **options) if x.size <= _FEW else None
    )


@_spells(np.searchsorted)
def _searchsorted(a: Array, v: Array, side: str = "left") -> Array:
    a = as_array(a)
    if a.size * np.size(v) > _FEW // 2:
        return None
    check(a[:-1] <= a[1:] if a.size > 1 else a == a)
    v = np.expand_dims(v, -1)
    return _count(((a < v) if side == "left" else (a <= v)) | (v != v), -1)


@_spells(np.argsort)
def _argsort(x: Array, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    """An element's place is the number of those that go before it. Only a stable sort says where ties go."""
    if not (stable or kind == "stable") or x.shape[axis] > index.SHORT_SORT or x.size * x.shape[axis] > _FEW:
        return None
    rows, positions = np.moveaxis(x, axis, -1), np.arange(x.shape[axis])
    other, own = rows[..., :, None], rows[..., None, :]
    is_before = np.where(
        positions[:, None] < positions, (other <= own) | (own != own), ~(own <= other) & (other == other)
    )
    places = _sum(is_before, -2)[..., :, None]
    return np.moveaxis(_sum(np.where(places == positions, positions[:, None], 0), -2), -1, axis)


@_spells(np.sort)
def _sort(x: Array, axis: int) -> Array:
    order = _argsort(x, axis, "stable")
    return None if order is None else x[index.along_axis(x.shape, order, axis)]


# Running totals.


def _running(ufunc: np.ufunc, x: Array, axis: int) -> Array:
    """Each result takes in the elements up to its own place."""
    if x.size * x.shape[axis] > _FEW or x.dtype not in (*FLOATS, np.int64):
        return None
    (axis,) = normalize_axis_tuple(axis, x.ndim)
    terms = np.expand_dims(x, axis + 1)
    is_taken = _positions(terms, axis) <= np.expand_dims(_positions(x, axis), 0)
    return ufunc.reduce(np.where(is_taken, terms, ufunc.identity), axis)


_spells(np.cumsum)(functools.partial(_running, np.add))
_spells(np.cumprod)(functools.partial(_running, np.multiply))


@_spells(grids.convolve.forward)
def _convolve(long: Array, short: Array, *, mode: str) -> Array:
    return grids.convolved_by_shifts(long, short, mode) if len(short) <= 32 and len(long) <= _FEW else None


@_spells(linalg.sparse_product.forward)
def _sparse_product(x: Array, *, matrix: Any) -> Array:
    if not 0 < matrix.nnz * x.size // x.shape[-1] <= 4 * _FEW or matrix.dtype.kind == "c":
        return None
    entries, shape = matrix.tocoo(), (*x.shape[:-1], matrix.shape[1])
    return index.scatter_add(x[..., entries.row] * entries.data, indices=[(..., entries.col)], shape=shape)


# Small matrices, by the textbook's algorithms with their loops written out. As in NumPy, the work is in float64.


def _on_small_matrices(function: Function | str) -> Callable[[Function], Function]:
    def declare(spelling: Function) -> Function:
        def in_float64(*arrays: Array, **options: Any) -> Any:
            is_small = arrays[0].shape[-1] <= _LARGEST_MATRIX and all(each.ndim > 1 for each in arrays)
            return spelling(*[each.astype(float) for each in arrays], **options) if is_small else None

        ON_MATRICES.add(_spells(function)(in_float64))
        return spelling

    return declare


def _eliminated(rows: Array) -> tuple[list[Array], Array]:
    """Gaussian elimination, with the largest pivot in each column.

    Returns each row of the triangle from its diagonal on, and -1 or 1 for an odd or an even number of swaps.
    """
    triangle, sign = [], np.ones(())
    while rows.shape[-2] > 1:
        is_pivot = _first_extreme(_max, abs(rows[..., :1]), -2, keepdims=True) == _positions(rows, -2)
        pivot = _sum(np.where(is_pivot, rows, 0), -2, keepdims=True)
        others = np.where(is_pivot[..., 1:, :], rows[..., :1, :], rows[..., 1:, :])
        factors = others[..., :1] / np.where(pivot[..., :1] == 0, 1, pivot[..., :1])
        rows, sign = others[..., 1:] - factors * pivot[..., 1:], np.where(is_pivot[..., 0, 0], sign, -sign)
        triangle.append(pivot[..., 0, :])
    return [*triangle, rows[..., 0, :]], sign


def _diagonal(triangle: list[Array]) -> Array:
    return np.stack([row[..., 0] for row in triangle], -1)


def _check_not_singular(a: Array, pivots: Array) -> None:
    """A pivot that is lost in rounding may be exactly 0 for NumPy. So the call is made again, and NumPy decides."""
    check(abs(pivots) > _max(abs(a), -2) * 1e-10)


def _beside(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return np.concatenate([np.broadcast_to(each, batch + each.shape[-2:]) for each in (a, b)], -1)


def _back_substituted(triangle: list[Array], unit_diagonal: bool = False) -> Array:
    """Each row has its right-hand sides at its end."""
    solved = None
    for known, row in enumerate(reversed(triangle)):
        rest = row[..., None, 1 + known :]
        rest = rest - _sum(row[..., 1 : 1 + known, None] * solved, -2, keepdims=True) if known else rest
        new = rest if unit_diagonal else rest / row[..., :1, None]
        solved = np.concatenate([new, solved], -2) if known else new
    return solved


@_on_small_matrices(np.linalg.solve)
def _solve(a: Array, b: Array) -> Array:
    triangle, _ = _eliminated(_beside(a, b))
    _check_not_singular(a, _diagonal(triangle))
    return _back_substituted(triangle)


_on_small_matrices(np.linalg.inv)(lambda a: _solve(a, np.eye(a.shape[-1])))


@_on_small_matrices("triangular_solve")
def _triangular_solve(a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    if lower:  # Upside down and back to front, it is an upper triangle.
        upside_down = _triangular_solve(a[..., ::-1, ::-1], b[..., ::-1, :], lower=False, unit_diagonal=unit_diagonal)
        return upside_down[..., ::-1, :]
    check(unit_diagonal or np.diagonal(a, 0, -2, -1) != 0)
    rows = _beside(a, b)
    return _back_substituted([rows[..., i, i:] for i in range(a.shape[-1])], unit_diagonal)


@_on_small_matrices(np.linalg.slogdet)
def _slogdet(a: Array, may_be_singular: bool = False) -> tuple[Array, Array]:
    triangle, sign = _eliminated(a)
    pivots = _diagonal(triangle)
    if not may_be_singular:
        _check_not_singular(a, pivots)
    return sign * np.multiply.reduce(np.sign(pivots), -1), _sum(np.log(abs(pivots)), -1)


@_on_small_matrices(np.linalg.det)
def _det(a: Array, may_be_singular: bool = False) -> Array:
    sign, logarithm = _slogdet(a, may_be_singular)  # A plain product could overflow on its way.
    return sign * np.exp(logarithm)


@_on_small_matrices(matrices.cofactors.forward)
def _cofactors(a: Array) -> Array:
    if (size := a.shape[-1]) == 1:
        return np.ones(a.shape)
    check(np.isfinite(a))
    others = np.array(list(itertools.combinations(range(size), size - 1))[::-1])
    minors = a[..., others[:, None, :, None], others[None, :, None, :]]
    return _det(minors, may_be_singular=True) * (-1.0) ** np.add.outer(range(size), range(size))


@_on_small_matrices(np.linalg.cholesky)
def _cholesky(a: Array) -> Array:
    columns, rest, size = [], a, a.shape[-1]
    for done in range(size):
        check(rest[..., 0, 0] > a[..., done, done] * 1e-7)  # One small pivot magnifies the rounding in the next.
        columns.append(column := rest[..., 0] / np.sqrt(rest[..., :1, 0]))
        if done < size - 1:
            rest = rest[..., 1:, 1:] - column[..., 1:, None] * column[..., None, 1:]
    places = [(..., slice(i, None), i) for i in range(size)]
    return index.scatter_add(*columns, indices=places, shape=a.shape)
