"""Hypothesis strategies for the inputs of differentiable functions."""

import itertools
from typing import Any, TypeAlias

import numpy as np
from hypothesis import strategies as st

from minigrad.arrays import Array, Shape

Shapes: TypeAlias = Shape | st.SearchStrategy[Shape]

# Kinds of values. The restricted ones let a function such as log or arcsin be defined on a whole array.
_KINDS = ("whole", "ordinary", "positive", "unit", "zeros", "wide", "small", "large", "huge", "above one", "negative")


# A loop over chunks can be wrong only where there is more than one.
_LONG = st.sampled_from([(13,), (13, 2), (2, 13), (37, 3), (70,), (70, 2), (3, 37)])


def shapes(min_dims: int = 0, max_dims: int = 3, max_side: int = 4) -> st.SearchStrategy[Shape]:
    """Small shapes of every rank, square or not, with axes of length 1 among them."""
    sides = st.integers(1, max_side)
    ranks = [*range(min_dims, max_dims + 1)]
    ranks += [rank for rank in (1, 2, 2) if rank in ranks]  # Vectors and matrices show the most.
    return st.sampled_from(ranks).flatmap(lambda rank: st.tuples(*[sides] * rank))


def _values(kind: str, shape: Shape, seed: int, digits: int) -> Array:
    rng = np.random.default_rng([seed, _KINDS.index(kind)])
    normal, uniform = rng.standard_normal(shape), rng.random(shape)
    sign = np.where(normal < 0, -1.0, 1.0)
    values = {
        "whole": np.round(2 * normal),  # Rich in ties and exact zeros.
        "ordinary": 1.5 * normal,
        "positive": 10 ** (3 * uniform - 2),
        "unit": 0.05 + 0.85 * uniform,
        "zeros": np.where(uniform < 0.5, 0, normal),
        "wide": sign * 10 ** (5 * uniform - 3),
        "small": sign * 10 ** (4 * uniform - 7),
        "large": sign * 10 ** (2 * uniform + 0.75),
        "huge": sign * 10 ** (uniform + 2.75),  # Past where exp overflows.
        "above one": 1.5 + 10 ** (3 * uniform - 1),
        "negative": -(10 ** (3 * uniform - 1.5)),
    }[kind]
    unit = 10 ** (digits - 1 - np.floor(np.log10(np.abs(values) + (values == 0))))
    return np.asarray(np.round(values * unit) / unit + 0.0)


@st.composite
def arrays_like(draw: st.DrawFn, *each_shape: Shape) -> tuple[Array, ...]:
    """One float64 array for each shape. Often all are of one kind, so that they share a domain."""
    seed, digits = draw(st.integers(0, 9999)), draw(st.integers(1, 6))
    # Hypothesis repeats its choices a lot. Mixing them all into the kind spreads the cases evenly.
    rng = np.random.default_rng([seed, digits, *(side for shape in each_shape for side in shape)])
    kinds = rng.choice(_KINDS, len(each_shape)).tolist()
    if seed < 3 and digits == 1:  # Shrinking heads here, so these are the kinds that read most easily.
        kinds = [_KINDS[seed]] * len(kinds)
    elif seed < 3 or rng.random() < 0.7:
        kinds = kinds[:1] * len(kinds)
    if seed >= 3 and rng.random() < 0.1:  # Here a norm or a standard deviation is 0, and a rule may divide by it.
        return tuple(np.zeros(shape) for shape in each_shape)
    return tuple(_values(kind, shape, seed + i, digits) for i, (kind, shape) in enumerate(zip(kinds, each_shape)))


@st.composite
def arrays(draw: st.DrawFn, shape: Shapes | None = None, low: float | None = None, high: float | None = None) -> Array:
    """float64 arrays with both signs, exact zeros, ties, and small and large magnitudes, within any bounds."""
    shape = shapes() if shape is None else shape
    (values,) = draw(arrays_like(shape if isinstance(shape, tuple) else draw(shape)))
    if low is not None and high is not None:
        return np.asarray(np.where((low <= values) & (values <= high), values, low + values % 1 * (high - low)))
    if low is not None:
        return np.asarray(low + abs(values))
    return values if high is None else np.asarray(high - abs(values))


@st.composite
def broadcastable_shapes(draw: st.DrawFn, count: int = 2, full: Shapes | None = None) -> tuple[Shape, ...]:
    """Shapes that broadcast together."""
    shape = full if isinstance(full, tuple) else draw(shapes(1) if full is None else full)
    with_ones = itertools.product(*[(1, side) for side in shape])
    forms = [form[start:] for form in with_ones for start in range(len(shape) + 1)]
    return tuple(draw(st.sampled_from([*dict.fromkeys(forms), shape, shape])) for _ in range(count))


def broadcastable_pairs() -> st.SearchStrategy[tuple[Array, ...]]:
    """Two arrays that broadcast together."""
    return broadcastable_shapes().flatmap(lambda pair: arrays_like(*pair))


@st.composite
def matmul_pairs(draw: st.DrawFn, vectors: bool = False, batches: bool = False) -> tuple[Array, ...]:
    """Two matrices that can be multiplied and, if asked, vectors and broadcast batches too."""
    rows, inner, columns = draw(shapes(3, 3))
    stacks = draw(broadcastable_shapes(2, shapes(0, 2, 2))) if batches else ((), ())
    left, right = (*stacks[0], rows, inner), (*stacks[1], inner, columns)
    left, right = ((inner,) if vectors and draw(st.integers(0, 3)) == 3 else shape for shape in (left, right))
    return draw(arrays_like(left, right))


def axes(ndim: int) -> st.SearchStrategy[int | Shape | None]:
    """What `axis=` takes for an array of this rank: None, an axis counted from either end, or a tuple."""
    if ndim == 0:
        return st.sampled_from([None, ()])
    single = st.integers(-ndim, ndim - 1)
    return st.none() | single | st.lists(single, unique_by=lambda axis: axis % ndim, max_size=ndim).map(tuple)


def indices(length: int, max_size: int = 6) -> st.SearchStrategy[Array]:
    """Integer vectors that index an axis of this length, with repeats and negative indices."""
    return st.lists(st.integers(-length, length - 1), min_size=1, max_size=max_size).map(np.array)


def labels(shape: int | Shape, classes: int) -> st.SearchStrategy[Array]:
    """Integer arrays of class numbers."""
    size = int(np.prod(shape))
    numbers = st.lists(st.integers(0, classes - 1), min_size=size, max_size=size)
    return numbers.map(lambda drawn: np.array(drawn, np.int64).reshape(shape))


@st.composite
def _any_arguments(draw: st.DrawFn, count: int, broadcast: bool) -> tuple[Any, ...]:
    """Arguments for a function of which nothing is known but their number."""
    layouts = ["same", *["broadcast" if broadcast else "same"] * 2, "same", "chain"] if count > 1 else ["same"]
    layout = draw(st.sampled_from(layouts))
    if layout == "chain":  # As for a matrix product. The sides differ, so these cannot broadcast by accident.
        sides = draw(st.permutations([2, 3, 4]))
        return draw(arrays_like(*[(sides[i % 3], sides[(i + 1) % 3]) for i in range(count)]))
    if layout == "broadcast":
        return draw(arrays_like(*draw(broadcastable_shapes(count))))
    each_shape = [draw(_LONG if draw(st.integers(0, 5)) == 5 else shapes())] * count
    return draw(arrays_like(*each_shape))
