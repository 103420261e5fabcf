"""The seam under Tensor: its storage is an ndarray, or a stand-in for one: vmap's batch, or the compiler's tracer.

A stand-in answers NumPy's calls but will not give out its numbers. Code that must look at them goes through `holds`.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy import ndarray

from minigrad.arrays import Array, Function, Settings
from minigrad.threads import ThreadVar

# True inside vmap or a trace, where a compiled program must not run.
uses_stand_ins: ThreadVar[bool] = ThreadVar(False)


class Compiler(Protocol):
    """What ops and transforms can ask of the compiler that is tracing them."""

    def call_users_code(self, function: Any, args: Sequence[Any], settings: Settings) -> Any: ...
    def loop(self, step: Any, carry: list[Any], xs: list[Any], length: Any, written: Any = ()) -> list[Any] | None: ...
    def note_differentiated(self, numbers: list[float]) -> None: ...


tracing: ThreadVar[Compiler | None] = ThreadVar(None)


class StandIn:
    """What each kind of stand-in must provide. `ArrayFacade` builds the rest of an ndarray on top of it."""

    __slots__ = ()

    def snapshot(self) -> Array:
        """The same values, safe from a later `+=` on this one."""
        raise NotImplementedError

    def holds(self) -> bool:
        """Whether these booleans are all true."""
        raise NotImplementedError

    def allows_shortcut(self) -> bool:
        """As `holds`, where False only means more work. So it may also say False when it does not know."""
        raise NotImplementedError

    def call_whole(self, function: Function, args: Sequence[Any], options: Settings, error: Exception) -> Any:
        """Call a function that failed with `error` because it needs real numbers, by giving it real arrays."""
        raise NotImplementedError

    # These two matter only to a stand-in for a table.

    def labels(self) -> list[Any] | None:
        """The names of its columns."""
        return None

    def with_columns(self, positions: list[int]) -> Any:
        raise NotImplementedError

    # These three matter only to a stand-in for many examples.

    def every_value(self) -> Array:
        """The values of all the examples."""
        return self

    def for_each_example(self, value: Any) -> Any:
        """A value that was computed from this one, made separate for each example."""
        return value

    def gathered(self, share: Any, value: Array) -> Any:
        """What `value` receives of the gradient that comes back through this result."""
        return share


def every_value(x: Array) -> Array:
    """For an error message, which may look at all the examples."""
    return x.every_value() if isinstance(x, StandIn) else x


def first_where(mask: Array, values: Array) -> Any:
    """The first value that a check has found wrong, for its message."""
    return np.extract(every_value(mask), every_value(np.where(mask, values, values)))[0]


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


def surely_has_no_nan(x: Array) -> bool:
    """For a quick first look, before a fuller one."""
    if not (isinstance(x, StandIn) and math.isnan(_witness(x))):
        return has_no_nan(x)
    is_a_number: Any = x == x
    return is_a_number.allows_shortcut()  # type: ignore[no-any-return]


def _witness(x: Array) -> Any:
    """A number that is quick to compute, and finite only if every element is. NaN where there is no such shortcut."""
    if type(x) is not ndarray:
        if not isinstance(x, StandIn):
            return x
        if type(x := x.every_value()) is not ndarray:
            return math.nan
    return x.item() if x.size == 1 else np.vdot(x, x) if x.size < 1000 or x.flags.c_contiguous else math.nan
