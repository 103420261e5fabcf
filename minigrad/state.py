"""State: what a training step changes. Each class declares its own, so that one Snapshot can save any of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import ClassVar

from minigrad.threads import ThreadVar

STEPS_BETWEEN_TIDYING = 256

# While a step is only being rehearsed, as the compiler does, what `tidy_now_and_then` has put off.
postponed: ThreadVar[list[tuple[Callable[[], None], int]] | None] = ThreadVar(None)


class Stateful:
    """An object whose `state_attributes` change from step to step. Their values are replaced, never written into."""

    __slots__ = ()

    state_attributes: ClassVar[tuple[str, ...]] = ()

    def stateful_parts(self) -> Iterable[Stateful]:
        """The objects inside this one that have state of their own."""
        return ()


def with_parts(owners: Iterable[Stateful]) -> list[Stateful]:
    """The owners and every stateful object inside them, once each."""
    found: dict[int, Stateful] = {}
    unvisited = list(owners)
    while unvisited:
        owner = unvisited.pop()
        if id(owner) not in found:
            found[id(owner)] = owner
            unvisited += owner.stateful_parts()
    return list(found.values())


class Snapshot:
    """The attributes of some objects as they are now. It holds references to them, and so copies no array."""

    def __init__(self, owners: Iterable[Stateful]) -> None:
        owners = list(owners)
        self._dicts = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        slotted = [owner for owner in owners if any(vars(base).get("__slots__") for base in type(owner).__mro__)]
        self._owners = [owner for owner in slotted for _ in owner.state_attributes]
        self._names = [name for owner in slotted for name in owner.state_attributes]
        self._take()

    def _take(self) -> None:
        self._copies, self._values = list(map(dict.copy, self._dicts)), list(map(getattr, self._owners, self._names))

    def retaken(self) -> Snapshot:
        """A new Snapshot of the same objects, which is quicker than finding their attributes again."""
        new = object.__new__(Snapshot)
        new._dicts, new._owners, new._names = self._dicts, self._owners, self._names
        new._take()
        return new

    def restore(self) -> None:
        uninterrupted(self._put_back)

    def _put_back(self) -> None:
        for attributes, saved in zip(self._dicts, self._copies):
            attributes.update(saved)
            for name in attributes.keys() - saved.keys():
                del attributes[name]
        for owner, name, value in zip(self._owners, self._names, self._values):
            if getattr(owner, name) is not value:
                object.__setattr__(owner, name, value)


def uninterrupted(assignments: Callable[[], None]) -> None:
    """Run code that is safe to repeat. If Ctrl-C cuts it short, finish it first, so that nothing is half-changed."""
    try:
        assignments()
    except BaseException:
        assignments()
        raise


def tidy_now_and_then(tidy: Callable[[], None], steps: int) -> None:
    """Call a function that tidies the state, if this many steps make that due. Calling it more often does no harm."""
    if (calls := postponed.get()) is not None:
        calls.append((tidy, steps))
    elif not steps % STEPS_BETWEEN_TIDYING:
        tidy()
