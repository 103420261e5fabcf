"""Turning what users hold into NumPy arrays that nobody else can change."""

import sys
from collections.abc import Callable
from numbers import Number
from typing import Any, TypeAlias, TypeVar

import numpy as np

from minigrad import advice
from minigrad.errors import DataError, DTypeError, GraphError, ShapeError

# An ndarray, or anything that behaves as one under NumPy's dispatch, such as a Tensor.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Axis: TypeAlias = int | tuple[int, ...] | None
Function: TypeAlias = Callable[..., Any]
Settings: TypeAlias = dict[str, Any]
F = TypeVar("F", bound=Function)

FLOATS = frozenset([np.dtype(np.float32), np.dtype(np.float64)])
COMPLEX = frozenset([np.dtype(np.complex64), np.dtype(np.complex128)])
REAL_ARRAYS = frozenset([np.ndarray, np.float32, np.float64])  # As against Tensors and stand-ins.
_PLAIN = FLOATS | {np.dtype(np.int64), np.dtype(bool)}
_NUMBERS = frozenset([float, int, bool, np.float32, np.float64])

# glibc hands large freed blocks back to the system, and a training step then spends up to half its time
# faulting them in again. Once it has seen a block this large freed, it keeps smaller ones for reuse.
np.empty(30 << 20, np.uint8)


def to_array(data: Any, dtype: Any = None, name: str = "The data") -> Array:
    """A new numeric ndarray from a list, scalar, array, column or table."""
    if type(data) is np.ndarray and data.dtype in _PLAIN:
        return np.array(data, dtype)
    if hasattr(data, "iloc"):
        array = _from_pandas(data, name)
    elif (columns := column_names(data)) is not None:
        array = np.column_stack([_from_arrow(data[column], f"{name} (column {column!r})") for column in columns])
    else:
        array = _from_arrow(data, name) if hasattr(data, "null_count") else _from_nested(data, name)
    return in_type(array, array.dtype.newbyteorder("=") if dtype is None else dtype, name)


def in_type(array: Array, dtype: Any, name: str = "The data") -> Array:
    """`astype` for a conversion that the user did not ask for, and that so must not drop an imaginary part."""
    if array.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        raise DTypeError(f"{name} is complex. Pass its real and imaginary parts as separate numbers.")
    return array.astype(dtype, copy=False)


def column_names(data: Any) -> list[Any] | None:
    """The columns of a pandas, polars or Arrow table, and None for anything else."""
    names = getattr(data, "column_names", None) or getattr(data, "columns", None)
    return None if names is None else list(names)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(reversed(shape), reversed(target)))


def is_sparse(value: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices or arrays. If SciPy has not been imported, it cannot be."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def digest(*arrays: Array) -> str:
    """A short text that differs wherever the arrays do. A memory-mapped one is read a little at a time."""
    import hashlib  # Only now, as it is slow to import.

    hashed = hashlib.sha256(repr([(array.shape, array.dtype.str) for array in arrays]).encode())
    for array in arrays:
        for chunk in np.array_split(np.atleast_1d(array), 1 + array.nbytes // 2**20):
            hashed.update(chunk.tobytes())
    return hashed.hexdigest()


def read_only(array: Array) -> Array:
    """A view through which the array cannot be changed."""
    if type(array) is not np.ndarray:
        return array
    view: Array = array.view()
    view.setflags(False)
    return view


def _from_pandas(data: Any, name: str) -> Array:
    if data.ndim == 2:
        if all(map(_is_plain_number, data.dtypes)):
            return np.array(data.to_numpy(), order="C")
        return np.column_stack([_from_pandas(column, name) for _, column in data.items()])
    if data.name is not None:
        name = f"{name} (column {data.name!r})"
    if not _is_plain_number(data.dtype) and data.dtype.kind not in "mM" and data.hasnans:
        return _from_nested(data.astype(object).where(data.notna(), np.nan).to_numpy(), name)
    return _from_nested(data.to_numpy(), name)


def _from_arrow(column: Any, name: str) -> Array:
    """A polars or Arrow column. As in pandas, a missing value becomes NaN."""
    array = np.asarray(column)
    return _from_nested(np.where(np.equal(array, None), np.nan, array) if array.dtype.hasobject else array, name)  # type: ignore[call-overload]


def _has_masked_entries(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return not _NUMBERS.issuperset(map(type, data)) and any(map(_has_masked_entries, data))
    return isinstance(data, np.ndarray) and hasattr(data, "mask") and bool(np.ma.is_masked(data))


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def _from_nested(data: Any, name: str) -> Array:
    if _has_masked_entries(data):
        raise DataError(f"{name} has masked entries. Drop them, or fill them with .filled(value).")
    try:
        array = np.asarray(data) if isinstance(data, list | tuple) else np.array(np.asarray(data))
    except GraphError as error:
        if type(data) is tuple and hasattr(data[0], "requires_grad"):
            error.args = (advice.TUPLE,)
        raise
    except ValueError as error:
        if type(data) is tuple and hasattr(data[0], "requires_grad"):
            raise ShapeError(advice.TUPLE) from None
        raise ShapeError(f"{name} has rows of unequal length. Pad or cut them to one length.") from error
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind not in "OUS":
        raise DTypeError(f"{name} has dtype {array.dtype}. Convert it to plain numbers first.")
    # As objects, the numbers in a mixed list stay numbers, so the message can name the odd one.
    odd = [pair for pair in np.ndenumerate(np.array(data, dtype=object)) if not isinstance(pair[1], Number | np.bool_)]
    if odd:
        # One bad cell turns a whole CSV column into text. That cell is the one to name.
        position, item = next((pair for pair in odd if not _reads_as_a_number(pair[1])), odd[0])
        where = f" in row {position[0]}" if position else ""
        raise DTypeError(f"{name} holds {item!r:.60}{where}, which is not a number. {_remedy(item)}")
    numbers = np.array(array.tolist())
    return numbers.astype(np.float64) if numbers.dtype.kind == "O" else numbers


def _reads_as_a_number(item: Any) -> bool:
    try:
        float(item)
    except (TypeError, ValueError):
        return False
    return True


def _remedy(item: object) -> str:
    if isinstance(item, str | bytes):
        return "Parse text with pd.to_numeric, or encode categories with pd.get_dummies or pd.factorize."
    if hasattr(item, "toarray"):
        return (
            "A sparse matrix can only be the right side of `t @ a`. For anything else, make it dense with .toarray()."
        )
    return "Pass numbers in a list, an array, a Series or a DataFrame, with missing values dropped or filled."
