"""Getting arrays out of whatever an op is handed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy import ndarray

from minigrad.arrays import Array, Settings, in_type, to_array
from minigrad.ops.stand_in import StandIn

if TYPE_CHECKING:
    from minigrad.ops.op import Op


class Operand:
    """The base of Tensor. Ops come before the engine, and this is all that they know of it."""

    __slots__ = ()

    _storage: Array  # Not `_data`, which numpy.ma would read and write behind our back.

    @staticmethod
    def record(op: Op, args: Sequence[Any], settings: Settings) -> Any:
        raise NotImplementedError


class Unsaved:
    """What a rule gets in place of an array that its op has promised not to read."""

    __slots__ = ("dtype", "shape", "size")

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype, self.size = array.shape, array.dtype, array.size

    @property
    def ndim(self) -> int:
        return len(self.shape)


AnOperand = TypeVar("AnOperand", bound=Operand)


def plain(value: Any) -> Array:
    """The array inside a Tensor, with no graph. Anything else comes back as it is."""
    if not isinstance(value, Operand):
        return value
    if type(value._storage) is ndarray:  # A graph may share it, so it is read-only from here on.
        value._storage.setflags(False)  # type: ignore[call-arg]
    return value._storage


def owned(data: Any, dtype: Any = None) -> Array:
    """An array that the caller cannot change: their data copied, or a Tensor's storage as it is."""
    if isinstance(data, Operand):
        array = data._storage
    elif isinstance(data, StandIn):
        array = data.snapshot()
    else:
        return to_array(data, dtype)
    return array if dtype is None or array.dtype == dtype else in_type(array, dtype)


def as_array(value: Any) -> Array:
    """Something with a shape and a dtype."""
    return value if isinstance(value, Operand) or type(value) is ndarray else owned(value)


def as_operand(value: Any) -> Array:
    """As `as_array`, but Python numbers stay, so that they do not promote float32."""
    return value if value is None or isinstance(value, (float, int, complex, np.generic, Unsaved)) else as_array(value)
