"""Exception and warning types. Each message says what happened and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class MinigradError(Exception):
    """Base of the errors below."""


class ShapeError(MinigradError, ValueError):
    """Shapes do not fit together."""


class BatchSizeError(ShapeError):
    """A layer needs more examples at once than it was given."""


class RuleShapeError(ShapeError):
    """A gradient rule returned the wrong shape. `may_broadcast` says that declaring it so might be the fix."""

    may_broadcast = False


class DTypeError(MinigradError, TypeError):
    """Data has a type that cannot be used here."""


class DataError(MinigradError, ValueError):
    """Data holds a value that cannot be used here, such as a label out of range."""


class SettingError(MinigradError, ValueError):
    """A setting is outside the values that make sense."""


class GraphError(MinigradError, RuntimeError):
    """The computation graph would be dropped, reused or given a wrong gradient."""


class KinkError(GraphError):
    """A second derivative was asked for at a corner, where the first one jumps."""


class SharedWriteError(GraphError):
    """A function under vmap changes something that all the examples share."""


class NonFiniteError(MinigradError, FloatingPointError):
    """A loss or a gradient is NaN or infinite."""


class UnsupportedError(MinigradError, TypeError, NotImplementedError):
    """A function or an option that minigrad lacks."""


class StateError(MinigradError, ValueError):
    """Saved state does not fit the object that is loading it."""


class CheckpointError(MinigradError, ValueError):
    """A file cannot be read or written as a checkpoint."""


class DivergenceError(NonFiniteError):
    """Training blew up. `history` holds the epochs before that."""

    history: Any


class CompileError(MinigradError, RuntimeError):
    """A function does something that a compiled program could not repeat faithfully."""


class UnknownValueError(CompileError):
    """Code asked for the numbers in an array that only stands in for later values."""

    def __init__(self, message: str, array: Any = None) -> None:
        super().__init__(message)
        self.array = array


class BroadcastWarning(UserWarning):
    """A column met a vector of the same length and became a square matrix."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into one that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with minigrad's '{extra}' extra. "
            f'In a clone of minigrad, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def raise_if_interruption(error: BaseException) -> None:
    """Code that recovers from errors must let through one that a signal handler raised, such as a timeout."""
    step = error.__traceback__
    while step is not None and step.tb_next is not None:
        # Python calls a handler with the frame that it interrupts, by name or among *args.
        arguments = list(step.tb_next.tb_frame.f_locals.values())
        arguments += [item for each in arguments if type(each) is tuple for item in each]
        if any(each is step.tb_frame for each in arguments):
            raise error
        step = step.tb_next
    if error.__cause__ is not None:
        raise_if_interruption(error.__cause__)


@contextmanager
def ignoring_errors() -> Iterator[None]:
    """For an attempt that has an alternative."""
    try:
        yield
    except Exception as error:
        raise_if_interruption(error)
