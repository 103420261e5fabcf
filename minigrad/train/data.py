"""Checking examples before training, and cutting them into batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad import columns, settings
from minigrad.arrays import Array, column_names, to_array
from minigrad.autograd import Tensor
from minigrad.errors import DataError, ShapeError
from minigrad.nn import Linear, Module, Sequential
from minigrad.randomness import generator

# How much of an array is read at once, so that a memory-mapped one is never copied whole.
_CHUNK_BYTES = 1 << 20

_ENDS = {columns.FEATURES: 0, columns.TARGETS: -1}


class batches:
    """Batches of examples, as a tuple of ndarrays each. Every loop over it is one epoch, shuffled afresh.

    >>> [y.tolist() for x, y in batches(np.eye(3), [0, 1, 2], batch_size=2, shuffle=False)]
    [[0, 1], [2]]
    """

    def __init__(self, *data: Any, batch_size: int, shuffle: bool = True) -> None:
        self._arrays = aligned({f"Argument {i + 1}": each for i, each in enumerate(data)})
        self._size, self._shuffle = settings.count("batch_size", batch_size), shuffle

    def __len__(self) -> int:
        return -(-len(self._arrays[0]) // self._size)

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        count = len(self._arrays[0])
        order = generator().permutation(count) if self._shuffle else np.arange(count)
        return one_by_one(in_stacks(self._arrays, order, self._size))


def in_stacks(arrays: Sequence[Array], order: Array, size: int) -> Iterator[tuple[Array, ...]]:
    """Rows are gathered many batches at a time, stacked on a new first axis. A short last batch is a stack of one."""
    rows = size * batches_per_stack(arrays, size)
    for start in range(0, len(order), rows):
        picked = order[start : start + rows]
        gathered = [a.take(picked, 0) if a.flags.c_contiguous else np.ascontiguousarray(a[picked]) for a in arrays]
        if whole := len(picked) // size * size:
            yield tuple([a[:whole].reshape(whole // size, size, *a.shape[1:]) for a in gathered])
        if whole < len(picked):
            yield tuple([a[None, whole:] for a in gathered])


def batches_per_stack(arrays: Sequence[Array], size: int) -> int:
    return max(1, min(len(arrays[0]), *map(_rows_per_chunk, arrays)) // size)


def one_by_one(stacks: Iterable[tuple[Array, ...]]) -> Iterator[tuple[Array, ...]]:
    return (batch for stack in stacks for batch in zip(*stack))


def _rows_per_chunk(array: Array) -> int:
    return max(1, _CHUNK_BYTES // max(1, int(array[:1].nbytes)))


def chunks(array: Array) -> Iterator[tuple[int, Array]]:
    rows = _rows_per_chunk(array)
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


def aligned(data: dict[str, Any]) -> list[Array]:
    """Numeric arrays with one row per example. An array that is already numeric is not copied."""
    arrays = {name: _numeric(each, name) for name, each in data.items()}
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        counts = " and ".join(f"{name} has {length} rows" for name, length in lengths.items())
        raise ShapeError(f"{counts or 'There is no data'}. Each needs one row per example, and at least one.")
    indexes = [each.index for each in data.values() if hasattr(each, "iloc")]
    for other in indexes[1:]:
        _check_pairing(indexes[0], other, " and ".join(data))
    return list(arrays.values())


def _check_pairing(first: Any, other: Any, names: str) -> None:
    """Rows pair by position. Where two pandas indexes suggest another pairing, that is probably a slip."""
    if other.equals(first):
        return
    if other.isin(first).all() and first.isin(other).all():
        raise DataError(
            f"{names} have the same index labels in different orders, so it is unclear which rows "
            "belong together. To pair them by label pass y.loc[x.index]; by position, y.to_numpy()."
        )
    only_counts_rows = any(index.tolist() == list(range(len(index))) for index in (first, other))
    if other.isin(first).any() and not only_counts_rows:
        raise DataError(
            f"{names} share some index labels but not all, as after separate dropna() calls, so their rows may not "
            "belong together. Drop rows from one table that holds both. To pair them by position, pass y.to_numpy()."
        )


def _numeric(data: Any, name: str) -> Array:
    if isinstance(data, Tensor):
        return np.asarray(data)
    if type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biuf":
        return np.asarray(data)
    return to_array(data, name=name)


def checked_examples(data: dict[str, Any]) -> list[Array]:
    """As `aligned`, and with no missing value."""
    arrays = aligned(data)
    for (name, original), array in zip(data.items(), arrays):
        if array.dtype.kind != "f":
            continue
        for start, chunk in chunks(array):
            if not np.isfinite(chunk).all():
                row, *column = np.argwhere(~np.isfinite(chunk))[0].tolist()
                what = "a missing value" if np.isnan(chunk[(row, *column)]) else "an infinite value"
                label = f" (index {original.index.tolist()[start + row]!r})" if hasattr(original, "iloc") else ""
                raise DataError(
                    f"{name} has {what} in {column_name(original, column)}row {start + row}{label}. "
                    "Drop such rows with dropna(), or fill them in."
                )
    return arrays


def column_name(data: Any, position: Sequence[int]) -> str:
    """Words such as `column 'mass', `, or nothing for a plain vector."""
    if (names := column_names(data)) is not None:
        return f"column {names[position[0]]!r}, "
    if getattr(data, "name", None) not in (None, ""):
        return f"column {data.name!r}, "
    return f"column {position[0] if len(position) == 1 else tuple(position)}, " if position else ""


def layer_at(model: Module, end: int) -> Module:
    """The first (0) or last (-1) layer of a plain Sequential. Any other model hides that, and stands for both."""
    layer = model[end] if type(model) is Sequential and len(model) else None
    return layer_at(layer, end) if isinstance(layer, Module) else model


def fitted_columns(model: Module) -> list[list[Any] | None]:
    """The names of the features and of the targets. A Sequential's are on its ends, so that its slices share them."""
    return [getattr(layer_at(model, end), key, None) or getattr(model, key, None) for key, end in _ENDS.items()]


def remember_columns(model: Module, names: Sequence[list[Any] | None]) -> None:
    """After an array, whose order is unknown, earlier names no longer hold."""
    for (key, end), each in zip(_ENDS.items(), names):
        vars(model).pop(key, None)
        vars(layer_at(model, end)).pop(key, None)
        vars(layer_at(model, end)).update({key: each} if each else {})


def with_fitted_columns(model: Module, x: Any, y: Any = None) -> tuple[Any, Any]:
    features, targets = fitted_columns(model)
    features = features or (model._features_in(x) if column_names(x) else None)
    return columns.matched(features, x, "x"), columns.matched(targets, y, "y") if column_names(y) else y


def as_features(x: Array, model: Module) -> Array:
    """A vector is one feature per example, if that is what the model's first layer takes."""
    if x.ndim != 1:
        return x
    first = next((module for module in model.modules() if not isinstance(module, Sequential)), None)
    return x[:, None] if isinstance(first, Linear) and first.in_features == 1 else x


def scale_report(original: Any, array: Array, what: str) -> str | None:
    """A sentence on the largest column, if it is far from the size that the starting weights suit."""
    sizes = np.sqrt(sum(np.sum(chunk.astype(float) ** 2, axis=0) for _, chunk in chunks(array)) / len(array))
    if not np.max(sizes, initial=0) > 10:
        return None
    column = column_name(original, [*map(int, np.unravel_index(np.argmax(sizes), sizes.shape))])
    return (
        f"The {what} look unscaled ({column}typical size {np.max(sizes):.3g}): "
        "subtract each column's mean and divide by its standard deviation."
    )
