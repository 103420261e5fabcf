"""The compiled function: find a program whose guards hold, or trace a new one."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import threading
from typing import Any

from minigrad import settings
from minigrad.autograd.graph import Node
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.program import CheckFailed, leaves
from minigrad.compiler.recording import Recording, is_tracing, record
from minigrad.compiler.replay import EAGER, MISS, Replay
from minigrad.errors import CompileError, needs_extra
from minigrad.ops.op import Function

_PROGRAMS_KEPT = 16
_RETRACES_IN_A_ROW = 32
# Kernels take a second or so to build, so a program for changed settings must first show that it is here to stay.
_CALLS_BEFORE_KERNELS = 500


def compile(function: Function, *, backend: str | None = None) -> Compiled:
    """A quicker version of a training step, a forward pass, or any function of arrays and Tensors.

    Each call gives what the function itself would, or raises CompileError. `backend` is "numpy" or "numba";
    by default numba is used if the `fast` extra is installed.
    """
    return Compiled(function, backend)


def has_fast_extra() -> bool:
    return all(map(importlib.util.find_spec, ("numba", "scipy")))


class Compiled:
    """What `mg.compile` returns. Print it to read its latest program."""

    _guarded_attributes = frozenset(["function"])

    def __init__(self, function: Function, backend: str | None) -> None:
        if not callable(function):
            raise CompileError(f"compile takes a function, not {type(function).__name__}. Pass step, not step(x, y).")
        functools.update_wrapper(self, function, updated=())
        self.function, self.backend = function, settings.choice("backend", backend, (None, "numpy", "numba"))
        if backend == "numba":
            with needs_extra("fast"):
                import numba  # noqa: F401
                import scipy  # noqa: F401
        self.traces = 0
        self.eager_calls = 0  # Calls whose values took a path that the program does not have.
        self._replays: list[Replay] = []
        self._just_ran: Replay | None = None
        self._retraces = 0
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing.get() or not self._lock.acquire(False):  # A program's buffers serve one call at a time.
            return self.function(*args, **kwargs)
        try:
            self._just_ran = None
            for replay in self._replays:
                if (result := replay.run(args, kwargs)) is not MISS:
                    break
            else:
                return self._first_call(args, kwargs)
            self._retraces = 0
            if replay is not self._replays[0]:
                self._replays.insert(0, self._replays.pop(self._replays.index(replay)))
            if replay.calls_until_kernels:
                replay.count_call()
            if result is EAGER:
                return self._eagerly(replay, args, kwargs)
            self._just_ran = replay if replay.keeps_guards else None
            return result
        finally:
            self._lock.release()

    def _call_unguarded(self, *arrays: Any) -> Any:
        """A call that checks only the shapes, for a caller who knows that nothing has changed since the last."""
        result = self._just_ran.run(arrays, {}, skips_guards=True) if self._just_ran else MISS
        return self(*arrays) if result is MISS or result is EAGER else result

    def _eagerly(self, replay: Replay, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A check failed, and nothing has been changed yet. The function itself has the right error or result."""
        self.eager_calls += 1
        with replay.inputs.restored_on_error(args, kwargs):
            return self.function(*args, **kwargs)

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(type(t._node) is Node and t._is_recorded() for t in leaves((args, kwargs), Tensor)):
            self.eager_calls += 1  # The caller is differentiating through this call.
            return self.function(*args, **kwargs)
        self._retraces += 1
        if self._retraces > _RETRACES_IN_A_ROW and self._replays:
            raise CompileError(
                f"This function was traced again on each of {_RETRACES_IN_A_ROW} calls, because "
                f"{self._replays[0].culprit(args, kwargs)} keeps changing. Pass a changing number as a NumPy "
                "scalar or a Tensor, pass changing data as an argument, and keep shapes the same."
            )
        recording = record(self.function, args, kwargs)
        if recording.failure is not None:
            self.eager_calls += 1
            with recording.inputs.restored_on_error(args, kwargs):
                result = self.function(*args, **kwargs)
                if isinstance(recording.failure, CheckFailed):
                    self._retraces = 0
                    return result
                raise recording.refusal() from recording.failure

        replay = self._add(recording)
        result = replay.run(args, kwargs)
        if result is EAGER or result is MISS:
            return self._eagerly(replay, args, kwargs)
        if not recording.is_steady:  # An optimizer's first step creates its state. Prepare for the steps after it.
            with contextlib.suppress(CompileError):
                if (following := record(self.function, args, kwargs)).failure is None and following.is_steady:
                    self._add(following)
        return result

    def _add(self, recording: Recording) -> Replay:
        self.traces += 1
        wants_kernels = self.backend == "numba" or (self.backend is None and has_fast_extra())
        is_first = not any(replay.recording.is_steady for replay in self._replays)
        now = wants_kernels and recording.is_steady and (self.backend == "numba" or is_first)
        wait = _CALLS_BEFORE_KERNELS if wants_kernels and not now else 0
        replay = Replay(recording, kernels=now, calls_until_kernels=wait)
        self._replays[:] = [replay, *self._replays[: _PROGRAMS_KEPT - 1]]
        return replay

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self and self.__module__ != "__main__"
        return name if is_global else (Compiled, (self.function, self.backend))

    def __str__(self) -> str:
        return self._replays[0].listing() if self._replays else "# Not traced yet: call it once."
