"""The one source of random numbers: starting weights, dropout and shuffling all draw from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_shared: np.random.Generator | None = None  # Made on first use, as numpy.random is slow to import.
_substitute: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)


def manual_seed(seed: int) -> None:
    """Make everything random in minigrad repeatable from here on."""
    generator().bit_generator.state = np.random.PCG64(seed).state


def generator() -> np.random.Generator:
    """The NumPy generator that `manual_seed` seeds. Draw from it in your own layers."""
    global _shared
    if _shared is None:
        _shared = np.random.default_rng()
    return _substitute.get() or _shared


@contextmanager
def drawing_from(source: np.random.Generator) -> Iterator[None]:
    """Draw from `source` in this thread, and leave the shared stream where it is."""
    token = _substitute.set(source)
    try:
        yield
    finally:
        _substitute.reset(token)
