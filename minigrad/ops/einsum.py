"""Products of arrays, from dot to einsum. Each is composed from other ops, and so needs no rule."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays import Array, Shape
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops import reduce
from minigrad.ops.index import diagonal
from minigrad.ops.linalg import matmul
from minigrad.ops.operand import as_array, plain
from minigrad.ops.registry import implements
from minigrad.ops.shape import copy, moveaxis

# An array with a label for each axis.
Labels: TypeAlias = list[Hashable]
Term: TypeAlias = tuple[Array, Labels]


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.outer)
def _outer(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    return matmul(a.reshape(a.size, 1), b.reshape(1, b.size))


@implements(np.inner)
def _inner(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.kron)
def _kron(a: Array, b: Array) -> Array:
    """Each axis of `b` goes just after the same axis of `a`, and then the two merge."""
    a, b = as_array(a), as_array(b)
    pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    blocks = a.reshape([n for m, _ in pairs for n in (m, 1)]) * b.reshape([n for _, m in pairs for n in (1, m)])
    return blocks.reshape([m * n for m, n in pairs])


@implements(np.cross)
def _cross(a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = moveaxis(as_array(a), axisa, -1), moveaxis(as_array(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise UnsupportedError(
            "np.cross on Tensors takes vectors of length 3. In a plane, write a[0] * b[1] - a[1] * b[0]."
        )
    following, last = [1, 2, 0], [2, 0, 1]
    return moveaxis(copy(a[..., following] * b[..., last] - a[..., last] * b[..., following]), -1, axisc)


@implements(np.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = as_array(a), as_array(b)
    of_a, of_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    if [a.shape[i] for i in of_a] != [b.shape[i] for i in of_b]:
        raise ShapeError(f"tensordot cannot sum axes {of_a} of {a.shape} against axes {of_b} of {b.shape}.")
    shared = dict(zip(of_b, of_a))
    left: Term = a, list(range(a.ndim))
    right: Term = b, [shared.get(i, a.ndim + i) for i in range(b.ndim)]
    kept = [label for label in left[1] + right[1] if label not in of_a]
    return _arranged(_contract(left, right, kept), [[label] for label in kept])


@implements(np.einsum)
def _einsum(*arguments: Any, optimize: Any = False) -> Array:
    """The order of the products is always chosen for speed, so `optimize` has nothing to add."""
    terms, output = _parse(arguments)
    given = terms
    sizes: dict[Hashable, int] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ShapeError(f"einsum's axis {label!r} has both length {sizes[label]} and length {size}.")
    terms = [_without_repeats(term) for term in terms]
    terms = [_without_broadcast_axes(term, sizes) if 1 in term[0].shape else term for term in terms]

    def needed(*pair: int) -> Labels:
        return output + [label for i, term in enumerate(terms) if i not in pair for label in term[1]]

    def result_size(pair: tuple[int, int]) -> int:
        labels = set(terms[pair[0]][1] + terms[pair[1]][1]).intersection(needed(*pair))
        return math.prod(sizes.get(label, 1) for label in labels)

    while len(terms) > 1:
        pairs = [(i, j) for j in range(len(terms)) for i in range(j)]
        i, j = min(pairs, key=result_size) if len(pairs) > 1 else pairs[0]
        terms[i] = _contract(terms[i], terms[j], needed(i, j))
        del terms[j]
    result = _arranged(_summed(terms[0], output), [[label] for label in output])
    if len(given) == 1 or result.ndim < 2 or all(plain(array).flags.c_contiguous for array, _ in given):
        return result
    return _laid_out_as_in_numpy(result, given, output)


def _laid_out_as_in_numpy(result: Array, terms: list[Term], output: Labels) -> Array:
    """Memory order decides whether a later reshape is a view. NumPy's einsum on the inputs' corners shows its own."""
    labels = list(dict.fromkeys(label for term in terms for label in term[1]))
    corners: list[Any] = []
    for array, own in terms:
        corners += [np.zeros_like(plain(array)[(slice(2),) * array.ndim]), list(map(labels.index, own))]
    axes = np.argsort(np.negative(np.einsum(*corners, list(map(labels.index, output))).strides), kind="stable")
    return copy(result.transpose(axes.tolist())).transpose(np.argsort(axes).tolist())


def _parse(arguments: Sequence[Any]) -> tuple[list[Term], Labels]:
    """Either of einsum's notations, with `...` spelled out as the labels -1, -2 and so on."""
    if isinstance(arguments[0], str):
        inputs, arrow, result = arguments[0].replace(" ", "").replace("...", "*").partition("->")
        arrays, written, wanted = arguments[1:], inputs.split(","), list(result) if arrow else None
        if not f"a{inputs}{result}".replace("*", "").replace(",", "").isalpha():
            raise ShapeError(f"einsum's subscripts must be letters or '...', but got {arguments[0]!r}.")
    else:
        lists: list[Any] = [["*" if i is ... else i for i in labels] for labels in arguments[1::2]]
        arrays, written = arguments[: 2 * len(lists) : 2], lists
        wanted = ["*" if i is ... else i for i in arguments[-1]] if len(arguments) % 2 else None
    if len(arrays) != len(written):
        raise ShapeError(f"einsum got subscripts for {len(written)} arrays, but {len(arrays)} arrays.")

    terms: list[Term] = []
    for array, labels in zip(map(as_array, arrays), written):
        terms.append((array, _spelled_out(labels, array.ndim - len(labels) + 1)))
        if len(terms[-1][1]) != array.ndim:
            raise ShapeError(f"einsum's subscripts {labels!r} do not fit an array of shape {array.shape}.")
    unnamed = max(len(term[1]) - len(labels) + ("*" in labels) for term, labels in zip(terms, written))
    named = [label for labels in written for label in labels if label != "*"]
    if wanted is None:
        wanted = ["*", *sorted(label for label in named if named.count(label) == 1)]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= {"*", *named} or (unnamed and "*" not in wanted):
        raise ShapeError("einsum's output must name input axes, each once, and keep any '...'.")
    return terms, _spelled_out(wanted, unnamed)


def _spelled_out(labels: Sequence[Hashable], unnamed: int) -> Labels:
    if "*" not in labels:
        return list(labels)
    return [each for label in labels for each in (range(-unnamed, 0) if label == "*" else [label])]


def _without_repeats(term: Term) -> Term:
    array, labels = term
    if len(set(labels)) == len(labels):
        return term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if array.shape[first] != array.shape[second]:
                raise ShapeError(f"einsum's repeated axis {label!r} has unequal lengths in {array.shape}.")
            array = diagonal(array, 0, first, second)
            labels = [*(each for i, each in enumerate(labels) if i not in (first, second)), label]
    return array, labels


def _without_broadcast_axes(term: Term, sizes: dict[Hashable, int]) -> Term:
    array, labels = term
    kept = [label for label, size in zip(labels, array.shape) if size == sizes.get(label, 1)]
    return term if kept == labels else (array.reshape([sizes.get(label, 1) for label in kept]), kept)


def _summed(term: Term, needed: Labels) -> Term:
    array, labels = term
    axes = tuple([i for i, label in enumerate(labels) if label not in needed])
    if not axes:
        return term
    total = reduce.sum(array, axis=axes)
    total = total if total.dtype == array.dtype else total.astype(array.dtype)
    return total, [label for label in labels if label in needed]


def _arranged(term: Term, groups: Sequence[Labels]) -> Array:
    """The array with one axis for each group of labels."""
    array, labels = term
    order: list[int] = []
    shape: Shape = ()
    sizes = array.shape
    for group in groups:
        axes = [labels.index(label) for label in group]
        order += axes
        shape += (sizes[axes[0]] if len(axes) == 1 else math.prod([sizes[axis] for axis in axes]),)
    if order != sorted(order):
        array = array.transpose(order)
    return array if array.shape == shape else array.reshape(shape)


def _contract(left: Term, right: Term, needed: Labels) -> Term:
    """Multiply two terms, and sum over the labels that are not needed afterwards."""
    left, right = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    stacked = [batch] if batch else []
    a = _arranged(left, [*stacked, rows, inner])
    result = matmul(a, _arranged(right, [*stacked, inner, columns]))
    sizes = dict(zip(left[1] + right[1], left[0].shape + right[0].shape))
    labels = batch + rows + columns
    shape = tuple(sizes[label] for label in labels)
    return result if result.shape == shape else result.reshape(shape), labels
