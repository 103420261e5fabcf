"""Indexing as a view: slices change the strides, and each array of indices becomes a shift."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.compiler.native.layout import Layout
from minigrad.compiler.program import Variable
from minigrad.ops.index import Index, is_basic, where_arrays_go


def is_supported(part: Any) -> bool:
    if type(part) is slice:
        return is_basic((part.start, part.stop, part.step))
    return is_basic((part,)) or (type(part) in (Variable, np.ndarray) and part.dtype.kind in "iu")


def as_view(parts: Index) -> Index:
    """An index that gives a 0-d view where it would give a scalar."""
    return parts if any(part is ... for part in parts) else (*parts, ...)


def view(layout: Layout, x: Variable, parts: Index, checked: Callable[[Variable, int], Variable]) -> Variable:
    """`checked(indices, length)` gives indices that are certain to lie along an axis of that length."""
    parts = as_view(parts)
    arrays = {place: part for place, part in enumerate(parts) if type(part) in (Variable, np.ndarray)}
    model = layout.model(x)[tuple([0 if place in arrays else part for place, part in enumerate(parts)])]
    if not arrays:
        return layout.view(x, model)

    shape, start = np.broadcast_shapes(*[part.shape for part in arrays.values()]), where_arrays_go(parts, x.ndim)
    shifts = []
    for place, part in arrays.items():
        axis = _axis_of(parts, place, x.ndim)
        length = x.shape[axis]
        indices = checked(part, length) if type(part) is Variable else layout.variable(part.astype(np.int64) % length)
        aligned = layout.model(indices)[..., *[None] * (model.ndim - start)]
        shifts.append((layout.view(indices, aligned), layout.strides(x)[axis]))
    spread = np.expand_dims(model, tuple(range(start, start + len(shape))))
    return layout.view(x, np.broadcast_to(spread, (*model.shape[:start], *shape, *model.shape[start:])), tuple(shifts))


def _axis_of(parts: Index, place: int, ndim: int) -> int:
    """The axis that a part indexes. After the Ellipsis, axes count from the end."""
    if any(part is ... for part in parts[:place]):
        return ndim - sum(part is not None for part in parts[place:])
    return sum(part is not None for part in parts[:place])
