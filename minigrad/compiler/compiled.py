"""The compiled function: find a program whose guards hold, or trace a new one."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, overload

import numpy as np

from minigrad import mistakes, settings, tree
from minigrad.autograd import Tensor, is_grad_enabled
from minigrad.compiler.program import CheckFailed
from minigrad.compiler.replay import EAGER, MISS, Replay
from minigrad.compiler.trace.recording import Recording, record
from minigrad.errors import CompileError, ignoring_errors, needs_extra
from minigrad.ops.guard import importable_name
from minigrad.ops.stand_in import uses_stand_ins
from minigrad.transforms.reachable import Sealed

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

PROGRAMS_KEPT = 16
_RETRACES_IN_A_ROW = 32
# Kernels take a while to build, so a program for changed settings, or a very long one, must first be used a lot.
_CALLS_BEFORE_KERNELS = 500
_LONG_PROGRAM = 2000


def compile(function: Callable[P, R], *, backend: str | None = None) -> Compiled[P, R]:
    """A quicker version of a training step, a forward pass, or any function of arrays and Tensors.

    Each call gives what the function itself would, or raises CompileError. `backend` is "numpy" or "llvm";
    by default it is "llvm" wherever the `fast` extra is installed and works.
    """
    return Compiled(function, backend)


def _import_kernels() -> None:
    with needs_extra("fast"):
        importlib.import_module("minigrad.compiler.native.schedule")


@functools.cache
def has_kernels() -> bool:
    """Whether the `fast` extra is installed and works."""
    with ignoring_errors():
        _import_kernels()
        return True
    return False


def _error_settings_reader() -> Callable[[], object]:
    """A quick function whose result is another object whenever `np.errstate` has changed anything.

    NumPy keeps those settings in a private context variable. If that is not found, each call gives a new object.
    """

    def variables(divide: Literal["warn", "raise"]) -> dict[contextvars.ContextVar[Any], Any]:
        with np.errstate(divide=divide):
            return dict(contextvars.copy_context())

    quiet, loud = variables("warn"), variables("raise")
    changed = [variable for variable in quiet if quiet[variable] is not loud.get(variable)]
    return changed[0].get if len(changed) == 1 else object


_error_settings = _error_settings_reader()
_quiet_settings = None  # The latest that were found not to raise. `np.geterr()` takes longer than a small program does.


def may_replay() -> bool:
    """A program needs real arrays, and cannot raise on a floating-point error where NumPy is set to."""
    global _quiet_settings
    if (current := _error_settings()) is not _quiet_settings:
        if not {"raise", "call", "log"}.isdisjoint(np.geterr().values()):
            return False
        _quiet_settings = current
    return uses_stand_ins.peek() is None or not uses_stand_ins.get()


class Compiled(Generic[P, R]):
    """What `mg.compile` returns. Print it to read its latest program."""

    def __init__(
        self, function: Callable[P, R], backend: str | None, kernels_at_once: bool = False, is_asked_for: bool = True
    ) -> None:
        """Unless it `is_asked_for`, tracing has no effects at all, and whatever stops it raises CompileError."""
        if not callable(function):
            raise CompileError(f"compile takes a function, not {type(function).__name__}. Pass step, not step(x, y).")
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[..., R] = function
        self.backend = settings.choice("backend", backend, (None, "numpy", "llvm"))
        if backend == "llvm":
            _import_kernels()
        self._kernels_at_once = kernels_at_once or backend == "llvm"
        self._is_asked_for, self._cache = is_asked_for, _Cache()

    @property
    def traces(self) -> int:
        """How many programs have been made."""
        return self._cache.traces

    @property
    def eager_calls(self) -> int:
        """How many calls ran the function itself, as their values took a path that the program does not have."""
        return self._cache.eager_calls

    @property
    def latest_backend(self) -> str | None:
        """How its latest program runs: "numpy" or "llvm". None if it has no program."""
        return self._cache.replays[0].backend if self._cache.replays else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        cache, result = self._cache, MISS
        try:
            # A program's buffers serve one call at a time, so any other runs eagerly. Only this call has this dict.
            if may_replay() and cache.caller.setdefault(0, kwargs) is kwargs:
                for replay in cache.replays:
                    if (result := replay.run(args, kwargs)) is not MISS:
                        break
                if result is MISS:
                    result = self._first_call(args, kwargs)
                elif result is EAGER or replay.calls_until_kernels or cache.retraces or replay is not cache.replays[0]:
                    result = self._noted(replay, result, args, kwargs)
                del cache.caller[0]
                return result  # type: ignore[no-any-return]
        except BaseException as error:
            if cache.caller.get(0) is kwargs:
                del cache.caller[0]
            mistakes.name_the_users_line(error, self.function)
            raise
        cache.eager_calls += not uses_stand_ins.get()
        return self.function(*args, **kwargs)

    def _noted(self, replay: Replay, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The rest of a call that found its program, where there is more to do than to return."""
        cache = self._cache
        cache.retraces = 0
        cache.replays = [replay, *[other for other in cache.replays if other is not replay]]
        if replay.calls_until_kernels:
            replay.count_call()
        result = replay.run_carefully(args, kwargs) if result is EAGER else result
        if result is EAGER and replay.inputs.trace.has_shortcuts:
            return self._without_shortcuts(args, kwargs)
        if result is EAGER:
            return self._eagerly(replay.recording, args, kwargs)
        return result

    def _eagerly(self, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A check failed, and nothing has been changed yet. The function itself has the right error or result."""
        self._cache.eager_calls += 1
        before = recording.snapshot(args, kwargs)
        try:
            return self.function(*args, **kwargs)
        except BaseException:
            before.restore()
            raise

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_grad_enabled() and not all(t.is_leaf for t in tree.leaves((args, kwargs), Tensor)):
            self._cache.eager_calls += 1  # The caller is differentiating through this call.
            return self.function(*args, **kwargs)
        recording = self._record(args, kwargs)
        failure, replays = recording.failure, self._cache.replays
        self._cache.retraces = 0 if isinstance(failure, CheckFailed) else self._cache.retraces + 1
        is_hopeless = self._cache.retraces > _RETRACES_IN_A_ROW
        if failure is not None:
            is_refused = isinstance(failure, CompileError) or not (self._is_asked_for or type(failure) is CheckFailed)
            if is_refused or is_hopeless:
                self._cache.retraces = 0
                raise recording.refusal() from failure
            return self._eagerly(recording, args, kwargs)
        if is_hopeless and replays:
            raise CompileError(
                f"This function was traced again on each of {_RETRACES_IN_A_ROW} calls, because "
                f"{replays[0].culprit(args, kwargs)} keeps changing. Pass a changing number as a NumPy "
                "scalar or a Tensor, pass changing data as an argument, and keep shapes the same."
            )

        result = (replay := self._add(recording)).run(args, kwargs)
        result = replay.run_carefully(args, kwargs) if result is EAGER else result
        if result is EAGER and recording.inputs.trace.has_shortcuts:
            return self._without_shortcuts(args, kwargs)
        if result is EAGER and recording.inputs.trace.has_guesses:  # A shape may have depended on a guess.
            again = self._record(args, kwargs, runs_loops=True)
            result = EAGER if again.failure else self._add(again).run(args, kwargs)
        if result is EAGER or result is MISS:
            return self._eagerly(recording, args, kwargs)
        if not recording.is_steady:  # An optimizer's first step creates its state. Prepare for the steps after it.
            with contextlib.suppress(CompileError):
                if (following := self._record(args, kwargs)).failure is None and following.is_steady:
                    self._add(following)
        return result

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], runs_loops: bool = False) -> Recording:
        choices = {"takes_shortcuts": self._cache.takes_shortcuts, "may_have_effects": self._is_asked_for}
        return record(self.function, args, kwargs, runs_loops=runs_loops, **choices)

    def _without_shortcuts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A check has failed that may only have guarded a shortcut. Values like these may well come again."""
        self._cache.takes_shortcuts, self._cache.replays = False, []
        return self._first_call(args, kwargs)

    def _add(self, recording: Recording) -> Replay:
        cache = self._cache
        wants_kernels = self.backend != "numpy" and has_kernels()
        is_first = not any(replay.recording.is_steady for replay in cache.replays)
        is_cheap = is_first and len(recording.program.instructions) <= _LONG_PROGRAM
        wait = _CALLS_BEFORE_KERNELS // (1 + recording.program.turns())  # A turn of a loop costs as much as a call.
        now = wants_kernels and (not wait or (recording.is_steady and (self._kernels_at_once or is_cheap)))
        wait = wait if wants_kernels and not now else 0
        replay = Replay(recording, kernels=now, calls_until_kernels=wait, needs_kernels=self.backend == "llvm")
        cache.replays, cache.traces = [replay, *cache.replays[: PROGRAMS_KEPT - 1]], cache.traces + 1
        return replay

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(self: Compiled[Concatenate[S, Q], R], instance: S, owner: Any = None) -> Callable[Q, R]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return importable_name(self) or (Compiled, (self.function, self.backend))

    def __str__(self) -> str:
        return self._cache.replays[0].listing() if self._cache.replays else "# Not traced yet: call it once."


class _Cache(Sealed):
    """What changes as a compiled function is used. It is kept apart, so that one can be called from inside another."""

    def __init__(self) -> None:
        self.replays: list[Replay] = []  # The latest to be used comes first.
        self.caller: dict[int, object] = {}
        self.takes_shortcuts = True
        self.traces = self.eager_calls = self.retraces = 0
