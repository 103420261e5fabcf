"""Running a function once on Tracers, and leaving no mark of having done so."""

from __future__ import annotations

import contextvars
import traceback
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Function, Settings
from minigrad.autograd import Tensor
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.mode import grad_on
from minigrad.autograd.views import View
from minigrad.compiler.capture import hooks
from minigrad.compiler.program import CheckFailed, Program, Variable, without_dead_work
from minigrad.compiler.source import Code
from minigrad.compiler.trace import loops
from minigrad.compiler.trace.inputs import Inputs, Write
from minigrad.compiler.trace.tracer import LIBRARY_FOLDERS, RecordingGenerator, Trace, Tracer, innermost, symbolic
from minigrad.errors import CompileError, raise_if_interruption
from minigrad.ops import plain, registry
from minigrad.ops.guard import Guarded, is_ours
from minigrad.ops.op import Op
from minigrad.ops.operand import Operand
from minigrad.ops.stand_in import tracing, uses_stand_ins
from minigrad.randomness import drawing_from
from minigrad.state import Snapshot, Stateful, postponed, uninterrupted, with_parts
from minigrad.transforms.batched import Batched


@dataclass
class ReturnedTensor:
    value: Any  # A Variable or a constant.
    leaves: list[Code] | None  # If it has a graph, the leaves from outside that this may lead to.
    is_view: bool  # Of something that outlives the call.
    expression: str | None  # Set if it is an argument or a captured Tensor, which is returned itself.


@dataclass
class Recording:
    inputs: Inputs
    failure: BaseException | None = None
    program: Program = field(init=False)
    writes: list[Write] = field(default_factory=list)
    tidying: list[tuple[Function, Any]] = field(default_factory=list)  # What `tidy_now_and_then` was given.
    result: Any = None

    @property
    def is_steady(self) -> bool:
        """Whether the state that it leaves has the form of the state that it takes."""
        return all(write.keeps_form for write in self.writes)

    def bare_result(self) -> Any:
        return tree.mapped(lambda value: value.value if type(value) is ReturnedTensor else value, self.result)

    def snapshot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
        """The state that a call with these arguments can change."""
        captured = [owner.instance for owner in self.inputs.overlay.owners.values() if owner.is_captured]
        return Snapshot(with_parts([*captured, *tree.leaves((args, kwargs), Tensor)]))

    def refusal(self) -> CompileError:
        """For a function that does not run on Tracers. It names the user's line."""
        error: Any = self.failure
        if str(error).startswith("Cannot compile"):
            return CompileError(str(error))
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((each for each in reversed(frames) if not each.filename.startswith(LIBRARY_FOLDERS)), None)
        where = f"{frame.filename}, line {frame.lineno}:\n    {frame.line}" if frame else "this function."
        advice = "" if isinstance(error, CompileError) else ". Move this out of the function, or into an @mg.op."
        return CompileError(f"Cannot compile {where}\n{error}{advice}")


# An op that is made anew in each call is never the one that failed before, so the attempts need an end.
_MOST_UNTRACEABLE = 64


@dataclass(frozen=True)
class _Choices:
    """How to trace. The defaults suit most functions, and `_Session.next_choices` has the rest."""

    runs_loops: bool = False
    takes_shortcuts: bool = True
    may_have_effects: bool = True  # Whether tracing may really call an op that prints, say, or draws.
    unrolls_training: bool = False
    watches_objects: bool = False  # It is slow, and needed only if an op runs as one call.
    lists_are_data: bool = True
    data_floats: frozenset[int] = frozenset()  # The ids of the Python floats that are not to be constants.
    untraceable: tuple[Function, ...] = ()  # The functions of users' ops that are to run as one call.


def record(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], **first_choices: Any) -> Recording:
    def best_attempt(choices: _Choices | None) -> _Session:
        attempts: list[_Session] = []
        while choices is not None:
            attempts.append(_attempt(function, _Session(choices, args, kwargs)))
            for earlier in attempts[:-1]:  # Only these saw what an untraceable op changes, so only they can undo it.
                earlier.close()
            choices = attempts[-1].next_choices()
        attempts[-1].finish()
        return attempts[-1]

    session = best_attempt(_Choices(**first_choices))
    # A float is a constant, unless it turns out to be differentiated.
    if floats := session.differentiated & set(map(id, tree.leaves((args, kwargs), float))):
        again = best_attempt(replace(session.choices, data_floats=frozenset(floats)))
        session = again if again.outcome.failure is None else session
    return session.outcome


def _attempt(function: Function, session: _Session) -> _Session:
    try:
        # In a context of its own, so that not even Ctrl-C can leave a mode or a listener set.
        contextvars.copy_context().run(session.run, function)
        session.close()
    except BaseException:
        uninterrupted(session.close)
        raise
    return session


class _Session:
    """One attempt at tracing. It listens to the hooks, and passes on what they report."""

    def __init__(self, choices: _Choices, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.choices, self.args, self.kwargs = choices, args, kwargs
        self.trace = Trace(runs_loops=choices.runs_loops)
        self.trace.takes_shortcuts = choices.takes_shortcuts
        self.inputs = Inputs(self.trace, choices.lists_are_data, choices.data_floats)
        self.outcome = Recording(self.inputs)
        self.changed: list[str] = []
        self.differentiated: set[int] = set()
        self._entered: list[Function] = []  # The functions of users' ops that it has traced into.
        self._failed: list[Function] = []
        self._roots: list[Any] = []
        self._objects: object = None

    def call_users_code(self, guarded: Guarded, args: Sequence[Any], settings: Settings) -> Any:
        """One that cannot be traced is called afresh on each replay, so nothing inside it needs a guard."""
        function = hooks.without_hooks(getattr, guarded, "function")
        if tree.leaves(args, Operand):  # A rule that is differentiated again must be traced.
            return guarded.run(args, settings)
        if function in self.choices.untraceable:
            self._refuse_if_objects_changed()
            batches = tree.leaves((args, settings), Batched)
            result = (batches[0].handle if batches else innermost.get().record)(guarded, args, settings)
            self._objects = loops.python_state(self._roots)
            return result
        self._entered.append(function)
        errors, whole_calls = len(self.trace.errors), self.trace.whole_calls
        try:
            result = guarded.run(args, settings)
        except Exception:
            self._failed.append(function)
            raise
        self._failed += [function] * (len(self.trace.errors) > errors)  # It caught a refusal, and went on.
        if self.trace.whole_calls > whole_calls:
            self._refuse_if_objects_changed()
        return result

    def _refuse_if_objects_changed(self) -> None:
        """On a replay, an op that runs as one call finds Python's objects as the last such op left them."""
        if self.choices.watches_objects and loops.python_state(self._roots) != self._objects:
            problem = "It changes a variable or an attribute before an op that may read it. Pass the value to the op."
            self.trace.fail(CompileError(problem))

    def next_choices(self) -> _Choices | None:
        """Another way to trace, if this attempt came to nothing and there is one."""
        choices, failure = self.choices, self.outcome.failure
        if failure is None and not self.changed:
            must_watch = self.trace.whole_calls and not choices.watches_objects
            return replace(choices, watches_objects=True) if must_watch else None
        if isinstance(failure, loops.NeedsUnrolling):
            return replace(choices, unrolls_training=True)
        if isinstance(failure, CheckFailed) and self.trace.has_shortcuts:
            return replace(choices, takes_shortcuts=False)
        if failure is not None and self.trace.has_guesses:
            return replace(choices, runs_loops=True)
        suspects = self._failed[:1] or (self._entered if self.changed or isinstance(failure, CompileError) else [])
        if suspects and choices.may_have_effects and len(choices.untraceable) < _MOST_UNTRACEABLE:
            return replace(choices, untraceable=(*choices.untraceable, *suspects), watches_objects=True)
        has_lists = any(type(value) is list for _, value in tree.walk((self.args, self.kwargs), tree.branches))
        if has_lists and choices.lists_are_data and not (self.changed or isinstance(failure, CheckFailed)):
            return replace(choices, lists_are_data=False, untraceable=())  # A list of numbers may be meant as a shape.
        return None

    def note_differentiated(self, numbers: list[float]) -> None:
        self.differentiated.update(map(id, numbers))

    def loop(
        self, step: Any, carry: list[Tensor], xs: list[Tensor], length: Any, written: Sequence[Any] = ()
    ) -> list[Tensor] | None:
        loop = loops.LoopTracer(self.inputs.overlay, step, carry, xs)
        loop.expect_writes(written)
        body = loop.traced()
        return None if body is None or (loop.trains and self.choices.unrolls_training) else loop.results(body, length)

    # `tracing` is off while an instruction runs on real arrays, as it will in the program.

    def on_lookup(self, instance: Any, name: str, caller: types.FrameType) -> None:
        if tracing.get() is self:
            self._noting_refusals(self.inputs.captured.on_lookup, instance, name, caller)

    def on_class_lookup(self, kind: type, name: str, value: Any) -> None:
        if tracing.get() is self:
            self._noting_refusals(self.inputs.captured.on_class_lookup, kind, name, value)

    def on_get(self, instance: Any, name: str, real: Callable[[Any], Any]) -> Any:
        overlay = self.inputs.overlay
        return self._noting_refusals(overlay.get if tracing.get() is self else overlay.get_real, instance, name, real)

    def on_set(self, instance: Any, name: str, value: Any, hook: hooks.StateHook) -> None:
        if id(instance) in self.inputs.overlay.owners and tracing.get() is not self:
            self.trace.fail(CompileError("An op writes to a Tensor that is not its own. Return the new value."))
        if type(value) is np.ndarray and id(instance) in self.inputs.overlay.owners:
            value = self.trace.record(np.asarray, (value,), {})  # An optimizer could not add a Tracer into a constant.
        self._noting_refusals(self.inputs.overlay.set, instance, name, value, hook)

    def _noting_refusals(self, function: Function, *args: Any) -> Any:
        """The traced function might catch a refusal and go on, so the trace keeps it too."""
        try:
            return function(*args)
        except CompileError as error:
            self.trace.fail(error)

    def run(self, function: Function) -> None:
        hooks.acquire(self)
        try:
            if self.choices.watches_objects:
                self._roots = [
                    function,
                    *(x for x in tree.leaves((self.args, self.kwargs)) if type(x) is not np.ndarray),
                ]
                self._objects = loops.python_state(self._roots)
            self._guard_surroundings(function)
            args, kwargs = self.inputs.arguments(self.args, "args"), self.inputs.arguments(self.kwargs, "kwargs")
            given = tree.mapped(id, (args, kwargs))
            tidying: list[Any] = []
            postponed.set(tidying)
            uses_stand_ins.set(True)
            tracing.set(self)
            innermost.set(self.trace)
            hooks.listener.set(self)
            with drawing_from(RecordingGenerator()):  # type: ignore[arg-type]
                result = function(*args, **kwargs)
            if self.trace.errors:
                raise self.trace.errors[0][1]
            if tree.mapped(id, (args, kwargs)) != given:
                raise CompileError("It changes a list or a dict that it was given. Return the new values instead.")
            self.outcome.result = tree.mapped(self._returned, result)
            self.outcome.tidying = tree.mapped(symbolic, tidying)
            hooks.listener.set(None)
            self.outcome.writes = list(self.inputs.overlay.writes())
            self.inputs.overlay.guard_aliasing(self.outcome.writes)
        except (Exception, CheckFailed) as error:
            raise_if_interruption(error)
            refusals = [each for _, each in self.trace.errors if isinstance(each, CompileError)]
            self.outcome.failure = refusals[0] if refusals and not isinstance(error, CompileError) else error

    def _guard_surroundings(self, function: Function) -> None:
        captured, names = self.inputs.captured, self.inputs.names
        for kind in (
            Tensor,
            *(each for each in Stateful.__subclasses__() if is_ours(each) and each not in Tensor.__mro__),
        ):
            hooks.intercept_state(kind)
        is_on = f"({names.name(grad_on.peek)}() is None or {names.name(grad_on)}.get())"
        captured.require(is_on if grad_on.get() else f"not {is_on}", "the gradient mode")
        # NumPy's dispatch reaches users' ops without the function's naming them.
        is_unchanged = f"len({names.name(registry.HISTORY)}) == {len(registry.HISTORY)}"
        captured.require(is_unchanged, "the ops for NumPy functions")
        for each in registry.NUMPY_FUNCTIONS.values():
            if isinstance(each, Op) and not each.built_in:
                captured.visit(each, each.name)
        captured.visit(function, getattr(function, "__name__", type(function).__name__))

    def _returned(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            owners = self.inputs.overlay.owners
            if id(value) in owners:
                return ReturnedTensor(symbolic(plain(value)), None, False, owners[id(value)].expression)
            node = value._node
            has_graph = node is not None and not (node.parents and node.is_freed)
            leaves = [Code(owner.expression) for owner in owners.values() if type(owner.instance) is Leaf]
            is_view = type(value) is not Tensor and not (type(value) is View and value._is_number())
            return ReturnedTensor(symbolic(plain(value)), leaves if has_graph else None, is_view, None)
        if value is None or type(value) is Tracer or isinstance(value, np.ndarray | np.generic | int | float | str):
            return symbolic(value)
        raise CompileError(
            f"It returns a {type(value).__name__}. Return Tensors, arrays or numbers, in tuples or dicts."
        )

    def close(self) -> None:
        """Safe to call again, if Ctrl-C cuts it short."""
        self.changed += hooks.release(self)
        self.trace.close()
        scope = {**self.inputs.names, "args": self.args, "kwargs": self.kwargs}
        self.changed += self.inputs.captured.undo_changes(scope)

    def finish(self) -> None:
        outcome, inputs = self.outcome, self.inputs
        if self.changed:
            raise CompileError(
                f"Cannot compile this function: it changes {self.changed[0]}, and a program would do that only once. "
                "Do that outside the function, or keep the value in a Tensor and assign into it: t[...] = new."
            )
        if outcome.failure is None:
            reads, writes = inputs.overlay.state()
            arguments = list(inputs.loads.keys() - reads.values())
            outputs = tree.leaves((outcome.bare_result(), outcome.tidying), Variable)
            outcome.program = program = Program(arguments, self.trace.instructions, outputs, reads, writes)
            program.instructions = without_dead_work(program.instructions, program.results)
        for owner in inputs.overlay.owners.values():
            owner.values.clear()
            owner.instance = owner.instance if owner.is_captured else None
