"""Running a function once on Tracers, and leaving no mark of having done so."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from minigrad.autograd.graph import Leaf, Node
from minigrad.autograd.mode import recording
from minigrad.autograd.tensor import Tensor
from minigrad.autograd.transforms import inside_transform
from minigrad.autograd.views import live_views
from minigrad.compiler.guards import Captured
from minigrad.compiler.namespace import Namespace
from minigrad.compiler.program import CheckFailed, Instruction, Variable, leaves, mapped, without_dead_work
from minigrad.compiler.state import UNSET, Inputs, Slot
from minigrad.compiler.tracer import RecordingGenerator, Trace, Tracer
from minigrad.errors import CompileError
from minigrad.ops.op import Function
from minigrad.randomness import drawing_from

is_tracing: ContextVar[bool] = ContextVar("is_tracing", default=False)


@dataclass
class ReturnedTensor:
    value: Any  # A Variable or a constant.
    has_graph: bool
    expression: str | None  # Set if it is an argument or a captured Tensor, which is returned itself.


@dataclass
class Recording:
    inputs: Inputs
    failure: BaseException | None = None
    instructions: list[Instruction] = field(default_factory=list)
    writes: list[tuple[Slot, Any]] = field(default_factory=list)
    result: Any = None
    is_steady: bool = True  # The state that it leaves has the form of the state that it takes.

    def state_variables(self) -> list[Variable]:
        return leaves([value for _, value in self.writes], Variable)

    def outputs(self) -> list[Variable]:
        """The variables that are written or returned."""
        return self.state_variables() + leaves(self.bare_result(), Variable)

    def bare_result(self) -> Any:
        return mapped(lambda value: value.value if type(value) is ReturnedTensor else value, self.result)

    def written_expressions(self) -> Iterator[tuple[str, Any]]:
        for slot, value in self.writes:
            items = value.items() if type(value) is dict else ()
            yield from [(slot.expression, value), *((f"{slot.expression}[{key!r}]", item) for key, item in items)]

    def refusal(self) -> CompileError:
        """For a function that runs eagerly but not on Tracers. It names the user's line."""
        error: Any = self.failure
        libraries = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(np.__file__) + os.sep)
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((each for each in reversed(frames) if not each.filename.startswith(libraries)), None)
        where = f"{frame.filename}, line {frame.lineno}:\n    {frame.line}" if frame else "this function."
        error = error.__cause__ if isinstance(error.__cause__, CompileError) else error
        advice = "" if isinstance(error, CompileError) else ". Move this out of the function, or into an @mg.op."
        return CompileError(f"Cannot compile {where}\n{error}{advice}")


def record(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    """Most steps clear the gradients before reading them. Trying that first gives one program for any state."""
    for lists_are_data in (True, False):  # A list of numbers that fails as data may be meant as a shape.
        found = _record(function, args, kwargs, False, lists_are_data)
        if isinstance(found.failure, AttributeError) and type(found.failure.obj) is Leaf:
            found = _record(function, args, kwargs, True, lists_are_data)
        if found.failure is None or isinstance(found.failure, CheckFailed):
            break
    return found


def _record(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], reads_gradients: bool, lists_are_data: bool
) -> Recording:
    names, trace = Namespace(), Trace()
    captured = Captured(names)
    for mode in (recording, inside_transform):
        captured.require(f"{names.name(mode)}.get() is {mode.get()}", "the gradient mode")
    captured.walk(function, getattr(function, "__name__", type(function).__name__))
    inputs = Inputs(captured, trace, lists_are_data)
    traced_args, traced_kwargs = inputs.argument(args, "args", "args"), inputs.argument(kwargs, "kwargs", "kwargs")
    given = mapped(lambda leaf: leaf, (traced_args, traced_kwargs))
    inputs.find_slots()

    scope = {**names, "args": args, "kwargs": kwargs}
    stand_ins = [
        UNSET
        if slot.is_gradient and not reads_gradients
        else inputs.stand_in(slot.get(scope), slot.expression, slot.path)
        for slot in inputs.slots
    ]
    before = [mapped(_symbolic, value) for value in stand_ins]
    outcome = Recording(inputs)
    with _standing_in(inputs, stand_ins, scope) as keeps_graphs:
        try:
            result = function(*traced_args, **traced_kwargs)
            if trace.errors:
                raise trace.errors[0][1]
            if mapped(id, (traced_args, traced_kwargs)) != mapped(id, given):
                raise CompileError("It changes a list or a dict that it was given. Return the new values instead.")
            if not keeps_graphs():
                raise CompileError("It sets requires_grad, or stores a graph. Store t.detach(), or do it outside.")
            after = [mapped(_symbolic, slot.get(scope)) for slot in inputs.slots]
            outcome.result = mapped(lambda value: _returned(value, inputs), result)
        except (Exception, CheckFailed) as error:
            outcome.failure = error
    if outcome.failure is None:
        for slot, old, new in zip(inputs.slots, before, after):
            if mapped(id, old) != mapped(id, new):
                outcome.writes.append((slot, new))
                outcome.is_steady &= old is UNSET or mapped(_form, old) == mapped(_form, new)
        outcome.instructions = without_dead_work(trace.instructions, outcome.outputs())
    return outcome


@contextmanager
def _standing_in(inputs: Inputs, stand_ins: list[Any], scope: dict[str, Any]) -> Iterator[Callable[[], bool]]:
    """Put the stand-ins into their slots, and afterwards put everything back. Yields a test that no node changed."""
    trace, originals = inputs.trace, [slot.get(scope) for slot in inputs.slots]
    tensors = [(tensor, tensor._node, getattr(tensor, "_origin", None)) for tensor, _ in inputs.tensors.values()]
    stream, token = trace.generator.bit_generator.state, is_tracing.set(True)
    try:
        for slot, value in zip(inputs.slots, stand_ins):
            slot.set(scope, value)
        for tensor in (tensor for tensor, _, origin in tensors if origin or live_views(tensor)):
            tensor._origin = _SharedWithOutside()  # type: ignore[assignment]
        with drawing_from(RecordingGenerator(trace)):  # type: ignore[arg-type]
            yield lambda: all(tensor._node is node for tensor, node, _ in tensors)
    finally:
        is_tracing.reset(token)
        trace.forget_values()
        trace.generator.bit_generator.state = stream
        for tensor, node, origin in tensors:
            tensor._node = node
            if origin:
                tensor._origin = origin
            elif hasattr(tensor, "_origin"):
                del tensor._origin
        for slot, value in zip(inputs.slots, originals):
            slot.set(scope, value)
        changed = inputs.captured.undo_changes(scope)
    if changed:
        raise CompileError(
            f"Cannot compile this function: it changes {changed[0]}, and a program would do that only once. "
            "Do that outside the function, or keep the value in a Tensor and assign into it: t[...] = new."
        )


def _symbolic(value: Any) -> Any:
    return value.variable if type(value) is Tracer else value


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if hasattr(value, "shape") else value


def _returned(value: Any, inputs: Inputs) -> Any:
    if isinstance(value, Tensor):
        node = value._node
        has_graph = node is not None and not (type(node) is Node and node.spent)
        return ReturnedTensor(_symbolic(value._data), has_graph, inputs.tensors.get(id(value), (None, None))[1])
    if value is None or isinstance(value, np.ndarray | np.generic | int | float | str):
        return _symbolic(value)
    raise CompileError(f"It returns a {type(value).__name__}. Return Tensors, arrays or numbers, in tuples or dicts.")


class _SharedWithOutside:
    def write(self, view: Tensor, new: Tensor) -> NoReturn:
        raise CompileError("It writes into a Tensor that is, or has, a view made outside. Use a .copy() for the view.")
