"""The one source of random numbers: starting weights, dropout and shuffling all draw from it."""

from __future__ import annotations

import os
import random
from typing import Any

import numpy as np

from minigrad.threads import ThreadVar

# What a generator has besides its draws of arrays. A stand-in for it cannot offer these.
NOT_DRAWS = ("bit_generator", "spawn", "shuffle", "bytes")

_shared: np.random.Generator | None = None  # Made on first use, as numpy.random is slow to import.
_seed: str | None = None
_substitute: ThreadVar[np.random.Generator | None] = ThreadVar(None)


def manual_seed(seed: int) -> None:
    """Make everything random in minigrad repeatable from here on."""
    global _seed
    generator().bit_generator.state = np.random.PCG64(seed).state
    _seed = None if seed is None else str(seed)


def last_seed() -> str | None:
    """The value that `manual_seed` was last given, as text."""
    return _seed


def generator() -> np.random.Generator:
    """The NumPy generator that `manual_seed` seeds. Draw from it in your own layers."""
    global _shared
    if _shared is None:
        _shared = np.random.default_rng()
    return _substitute.get() or _shared


class drawing_from:
    """Draw from `source` in this thread, and leave the shared stream where it is."""

    def __init__(self, source: np.random.Generator) -> None:
        self._source = source

    def __enter__(self) -> None:
        self._token = _substitute.set(self._source)

    def __exit__(self, *exception: object) -> None:
        _substitute.reset(self._token)


def stream_of(value: Any) -> Any:
    """What holds the state of one of NumPy's or Python's generators, and None for anything else."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        return value.bit_generator
    has_state = issubclass(kind, (np.random.BitGenerator, np.random.RandomState, random.Random))
    return value if has_state and not issubclass(kind, random.SystemRandom) else None


def global_streams() -> list[Any]:
    """Those behind the functions of `np.random` and of `random`."""
    return [np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]


def state_of(stream: Any) -> Any:
    if isinstance(stream, random.Random):
        return stream.getstate()
    return stream.get_state(legacy=False) if isinstance(stream, np.random.RandomState) else stream.state


def set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, random.Random):
        stream.setstate(state)
    elif isinstance(stream, np.random.RandomState):
        stream.set_state(state)
    else:
        stream.state = state


def _after_fork() -> None:
    """A forked worker inherits the generator. Unless the user asked for repeatable numbers, it must draw its own."""
    if _shared is not None and _seed is None:
        _shared.bit_generator.state = np.random.PCG64().state


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
