"""Borrowing a model: `functional_call`, `predict`, `fit`, the plots and the checker change it for a while.

Other threads must not see that. One that wants the same parts waits its turn, or gets an error if the loan is a long
one. One that just reads a borrowed mode or weight gets an error.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

from minigrad.errors import StateError
from minigrad.state import uninterrupted

# There is no lock around these, as Ctrl-C or a fork could leave one locked for good.
_loans: list[Loan] = []  # Granted or waiting, in the order that they were asked for.
_holders: dict[int, int] = {}  # The thread that may be changing a part, by the part's id.
_waiting: set[int] = set()


class Loan:
    def __init__(self, parts: Iterable[object], changes: bool, is_long: bool) -> None:
        self.ids, self.changes, self.is_long = set(map(id, parts)), changes, is_long
        self.thread, self.is_trying, self.is_granted = get_ident(), False, False
        self.undo: list[Callable[[], object]] = []  # Run from last to first when the loan ends. Each is safe to repeat.
        self.modes: dict[int, bool] = {}  # Those that its modules had before, by id.
        self._held: set[int] = set()

    def hide(self, tensors: Iterable[Any]) -> None:
        """Let no other thread read these Tensors. They change class for that, so that no other Tensor pays for it."""
        for tensor in tensors:
            kind = usual_type(tensor)
            if tensor.__class__ is kind:
                self.undo.append(functools.partial(setattr, tensor, "__class__", kind))
                tensor.__class__ = _hidden_type(kind)

    def _take(self) -> None:
        holds_another = any(other.thread == self.thread for other in _loans.copy())
        _loans.append(self)
        while True:
            self.is_trying = True  # Of two that try at once, at least one sees the other.
            queue = _loans.copy()
            ahead = [] if holds_another else queue[: queue.index(self)]  # Those may be waiting for this very thread.
            rivals = [other for other in queue if (other.is_trying or other in ahead) and self._clashes_with(other)]
            if not rivals:
                break
            self.is_trying = False
            for rival in (rival for rival in rivals if rival.is_granted):
                if rival.is_long or (holds_another and rival.thread in _waiting):  # They might wait for each other.
                    raise _in_use()
            if any(rival.is_granted for rival in rivals):
                _waiting.add(self.thread)
            time.sleep(1e-4)
            _waiting.discard(self.thread)
        self.is_granted, self._held = True, self.ids.difference(_holders) if self.changes else set()
        _holders.update(dict.fromkeys(self._held, self.thread))

    def _clashes_with(self, other: Loan) -> bool:
        return other.thread != self.thread and (self.changes or other.changes) and not self.ids.isdisjoint(other.ids)

    def _give_back(self) -> None:
        while self.undo:
            self.undo[-1]()
            self.undo.pop()
        for each in self._held:
            _holders.pop(each, None)
        _waiting.discard(self.thread)
        if self in _loans:
            _loans.remove(self)


@contextlib.contextmanager
def borrowed(parts: Iterable[object], changes: bool = True, is_long: bool = False) -> Iterator[Loan]:
    """Have these modules and Tensors in this thread alone, or share them with other threads that change nothing."""
    loan = Loan(parts, changes, is_long)
    try:
        loan._take()
        yield loan
    finally:
        uninterrupted(loan._give_back)


def refuse_if_borrowed(part: object) -> None:
    if (holder := _holders.get(id(part))) is not None and holder != get_ident():
        raise _in_use()


def modes_to_restore() -> dict[int, bool]:
    theirs = [loan for loan in reversed(_loans.copy()) if loan.thread != get_ident()]
    return {module: mode for loan in theirs for module, mode in loan.modes.items()}


def usual_type(tensor: object) -> Any:
    return getattr(type(tensor), "_usual_type", type(tensor))


@functools.cache
def _hidden_type(kind: Any) -> Any:
    def only_for_the_holder(name: str) -> property:
        home = vars(next(base for base in kind.__mro__ if name in vars(base)))

        def read(tensor: Any) -> Any:
            if _holders.get(id(tensor)) != get_ident():
                raise _in_use()
            return home[name].__get__(tensor)

        def write(tensor: Any, value: Any) -> None:
            read(tensor)
            home[name].__set__(tensor, value)

        return property(read, write)

    properties = {name: only_for_the_holder(name) for name in kind.state_attributes}
    return type(
        kind.__name__, (kind,), {"__slots__": (), "__module__": kind.__module__, "_usual_type": kind} | properties
    )


def _in_use() -> StateError:
    return StateError(
        "Another thread has changed this model's weights or mode for a while, as fit, predict, functional_call and "
        "the gradient checks do. Wait for that call to end, or give each thread a copy.deepcopy of the model."
    )


def _after_fork() -> None:
    """The other threads are gone, and will never give back what they borrowed."""
    _holders.update(dict.fromkeys(_holders, get_ident()))
    for loan in reversed([loan for loan in _loans if loan.thread != get_ident()]):
        loan._give_back()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
