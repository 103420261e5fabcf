"""The seam under Tensor: its storage is an ndarray, or a stand-in for one, such as the compiler's tracer.

A stand-in answers NumPy's calls but will not give out its numbers. Code that must look at them goes through `holds`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, Function, Settings


class StandIn:
    """What each kind of stand-in must provide. `ArrayFacade` builds the rest of an ndarray on top of it."""

    __slots__ = ()

    def snapshot(self) -> Array:
        """The same values, safe from a later `+=` on this one."""
        raise NotImplementedError

    def holds(self) -> bool:
        """Whether these booleans are all true."""
        raise NotImplementedError

    def call_whole(self, function: Function, args: Sequence[Any], options: Settings, error: Exception) -> Any:
        """Call a function that failed with `error` because it needs real numbers, by giving it real arrays."""
        raise NotImplementedError


def holds(condition: Array) -> bool:
    """Whether a condition is true everywhere. Unlike `.all()`, this also works under `mg.compile`."""
    if condition is np.True_ or condition is True:
        return True
    if isinstance(condition, StandIn):
        return condition.holds()
    return condition is not False and bool(np.count_nonzero(condition) == condition.size)


def all_finite(x: Array) -> bool:
    """Whether no element is NaN or infinite."""
    return math.isfinite(_witness(x)) or holds(np.isfinite(x))


def has_no_nan(x: Array) -> bool:
    return not math.isnan(_witness(x)) or holds(x == x)


def _witness(x: Array) -> Any:
    """A number that is quick to compute, and finite only if every element is. NaN where there is no such shortcut."""
    if type(x) is not np.ndarray:
        return math.nan if isinstance(x, StandIn) else x
    return x.item() if x.size == 1 else np.vdot(x, x) if x.size < 1000 or x.flags.c_contiguous else math.nan
