"""Checks on the settings that users pass to layers, optimizers and training."""

import math
import sys
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

from minigrad.errors import SettingError

T = TypeVar("T")
FINITE = sys.float_info.max  # As an upper limit, it rules out only infinity.


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """The value as a Python float, which unlike a NumPy one does not promote float32."""
    is_number = type(value) in (float, int) or (isinstance(value, Real) and not isinstance(value, bool))
    if not is_number or not low <= float(value) <= high:
        limits = f" from {low} to {high}" if high < FINITE else f", {low} or more" if low > -math.inf else ""
        raise SettingError(
            f"{name} must be a {'finite ' if high == FINITE else ''}number{limits}, but it is {value!r}."
        )
    return float(value)


def count(name: str, value: Any, low: int = 1) -> int:
    is_whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not is_whole or int(value) < low:
        raise SettingError(f"{name} must be a whole number, {low} or more, but it is {value!r}.")
    return int(value)


def choice(name: str, value: T, options: Collection[T]) -> T:
    if value not in options:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, options))}, but it is {value!r}.")
    return value
