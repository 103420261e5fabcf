"""Modes, such as `no_grad` or an open vmap, belong to the thread that set them."""

import threading
from contextvars import ContextVar, Token
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_local = threading.local()  # Its __dict__ differs in each thread. Unlike a thread's number, it is never reused.


class ThreadVar(Generic[T]):
    """A ContextVar that other threads see at its default.

    A new thread may start with a copy of its parent's context, as on free-threaded Python or in `asyncio.to_thread`.
    With a plain ContextVar, a pool that was first used inside `no_grad()` would never record again.
    """

    def __init__(self, default: T) -> None:
        self._default = default
        self._variable: ContextVar[tuple[object, T] | None] = ContextVar("minigrad", default=None)
        self.peek = self._variable.get  # Quicker than `get`. None means that it is at its default.

    def get(self) -> T:
        held = self._variable.get()
        return held[1] if held is not None and held[0] is _local.__dict__ else self._default

    def set(self, value: T) -> Token[Any]:
        return self._variable.set((_local.__dict__, value))

    def reset(self, token: Token[Any]) -> None:
        self._variable.reset(token)
