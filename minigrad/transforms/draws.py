"""Random numbers under vmap: each example must get its own."""

from __future__ import annotations

import contextlib
import functools
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor
from minigrad.errors import UnsupportedError
from minigrad.randomness import NOT_DRAWS, drawing_from, generator, global_streams, state_of, stream_of
from minigrad.transforms.batched import aligned, levels_of, one_by_one, open_levels, sizes, with_levels
from minigrad.transforms.reachable import is_an_iterator, is_the_users, names_in, reachable

# Ways to get random numbers that leave no mark on any generator that was there before.
_FRESH_SOURCES = {"default_rng", "RandomState", "Random", "SystemRandom", "spawn", "urandom", "secrets", "uuid4"}
_FRESH_SOURCES |= {
    "SeedSequence",
    "PCG64",
    "PCG64DXSM",
    "MT19937",
    "Philox",
    "SFC64",
    "qmc",
    "sample_n",
    "scipy.stats._qmc",
}
_INERT = {int, float, bool, str, type(None), tuple, list, dict, types.CellType, Tensor, np.ndarray}


class OtherGenerators:
    """Those that a function can reach without calling `mg.generator()`. They draw once for all the examples."""

    def __init__(self, function: Any) -> None:
        objects = {id(each): each for each in reachable(function) if type(each) not in _INERT}.values()
        names = set[str]().union(*map(_names_of, objects))
        streams = list(filter(None, map(stream_of, objects)))
        streams += global_streams() if any(map(_may_lead_to_global_streams, names)) else []  # They are slow to read.
        self._states = {stream: _comparable_state(stream) for stream in streams}
        self.can_be_watched = _FRESH_SOURCES.isdisjoint(names) and not any(map(is_an_iterator, objects))

    def have_drawn(self) -> bool:
        return any(_comparable_state(stream) != state for stream, state in self._states.items())

    @contextlib.contextmanager
    def excusing(self, stream: Any) -> Iterator[None]:
        """The function may also hold minigrad's own generator. A draw that is made for each example does not count."""
        is_untouched = stream in self._states and _comparable_state(stream) == self._states[stream]
        yield
        if is_untouched:
            self._states[stream] = _comparable_state(stream)


def _comparable_state(stream: Any) -> Any:
    state = state_of(stream)
    if type(state) is not dict:
        return state
    return [each.tobytes() if type(each) is np.ndarray else each for each in tree.leaves(state)]


def _names_of(value: Any) -> Sequence[str]:
    """What the user's own function mentions. For anything else, where it is from and what a library calls it."""
    kind = type(value)
    if kind is types.FunctionType and is_the_users(value.__globals__.get("__name__")):
        return names_in(value.__code__)
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType) or kind is type(np.random.default_rng):
        home = str(value.__module__)
        return [home] if is_the_users(home) and value.__module__ else [home, value.__name__]
    if issubclass(kind, types.ModuleType):
        return [value.__name__]
    return [str(kind.__module__), *["SystemRandom"] * issubclass(kind, random.SystemRandom)]


@functools.lru_cache(maxsize=4096)
def _may_lead_to_global_streams(name: str) -> bool:
    """SciPy and pandas draw from `np.random` unless they are given a generator."""
    return not {"random", "scipy", "pandas"}.isdisjoint(name.split("."))


def drawing_separately(others: OtherGenerators) -> drawing_from:
    return drawing_from(_SeparateDraws(generator(), others))  # type: ignore[arg-type]


class _SeparateDraws:
    """What `mg.generator()` returns under vmap. Each example gets numbers of its own."""

    def __init__(self, source: Any, others: OtherGenerators) -> None:
        is_nested = type(source) is _SeparateDraws
        self._source: Any = source._source if is_nested else source
        self._watchers: list[OtherGenerators] = [*source._watchers, others] if is_nested else [others]

    def _drawn(self, method: str, *args: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for others in self._watchers:
                stack.enter_context(others.excusing(stream_of(self._source)))
            return getattr(self._source, method)(*args, **options)

    def __getattr__(self, method: str) -> Function:
        if method in NOT_DRAWS:
            raise UnsupportedError(f"generator().{method} does not run under vmap. Seed outside, and use permutation.")

        def draw(*args: Any, **options: Any) -> Any:
            levels = open_levels.get()
            if not levels:
                return self._drawn(method, *args, **options)
            if method in _SIZE_POSITIONS and len(args) <= _SIZE_POSITIONS[method] + 1:
                return self._at_once(method, args, options)
            return one_by_one(levels[-1], draw, args, options)

        return draw

    def _at_once(self, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        levels, position = open_levels.get(), _SIZE_POSITIONS[method]
        size = options.pop("size", args[position] if len(args) > position else None)
        given = tree.mapped(_without_graph, (args[:position], options))
        if size is None:
            size = np.broadcast_shapes(*[np.shape(each) for each in (*given[0], *given[1].values())])
        size = tuple(size) if np.iterable(size) else (size,)
        args, options = tree.mapped(lambda x: aligned(x, levels, len(size)) if levels_of(x) else x, given)
        return with_levels(self._drawn(method, *args, size=sizes(levels) + size, **options), levels)


def _without_graph(value: Any) -> Any:
    return value._unrecorded("Drawing with it") if isinstance(value, Tensor) else value


# The commonest draws are made in one call, with a larger `size`. This is where that argument comes.
_SIZE_POSITIONS = {"random": 0, "standard_normal": 0, "normal": 2, "uniform": 2}
