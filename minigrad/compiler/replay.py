"""A recording as one generated function: check the guards, load, compute, and only then write."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.autograd.views import Detached
from minigrad.compiler.program import Program, Variable, draw
from minigrad.compiler.source import Body, Code, Namespace, NumPySource, fits, is_true, step_source
from minigrad.compiler.trace.recording import Recording, ReturnedTensor
from minigrad.compiler.trace.tracer import without_a_way_back
from minigrad.errors import CompileError, raise_if_interruption
from minigrad.state import STEPS_BETWEEN_TIDYING

MISS: Any = object()  # A guard failed: this program is not for this call.
EAGER: Any = object()  # A check on the values failed.


class Replay:
    def __init__(
        self, recording: Recording, kernels: bool, calls_until_kernels: int, needs_kernels: bool = False
    ) -> None:
        self.recording, self.inputs, self.names = recording, recording.inputs, recording.inputs.names
        self.calls_until_kernels, self._needs_kernels = calls_until_kernels, needs_kernels
        guards = self.inputs.captured.guards.values()
        self.conditions = self.inputs.conditions + [(each.condition, each.path) for each in guards]
        if self.inputs.trace.reads_memory_order:
            loads = [load for load in self.inputs.loads.values() if len(load.strides) > 1]
            for load in loads:
                condition = f"{load.expression}.strides == {load.strides}"
                self.conditions.append((condition, f"the memory order of {load.path}"))
        self._careful_run: Function | None = None
        self._build(kernels)

    def count_call(self) -> None:
        self.calls_until_kernels -= 1
        if not self.calls_until_kernels:
            self._build(kernels=True)

    def run_carefully(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call whose check has failed. A kernel gives up on a nearly singular matrix, which LAPACK may take."""
        if self.backend == "numpy" or not self._has_small_matrices:
            return EAGER
        self._careful_run = self._careful_run or self._function(self._kernel_body(spells_matrices=False))
        return self._careful_run(args, kwargs)

    def _build(self, kernels: bool) -> None:
        body = self._kernel_body(spells_matrices=True) if kernels else self._numpy_body()
        self._report, self.backend = body.report, "llvm" if body.report else "numpy"
        self.run = self._function(body)

    def _function(self, body: Body) -> Function:
        recording, names = self.recording, self.names
        shapes = [fits(v.name, v, names) for v in self.inputs.loads if v not in body.self_checked]
        instructions = list(recording.program.all_instructions())
        runs_users_code = any(each.runs_users_code for each in instructions)
        draws = runs_users_code or any(each.function is draw for each in instructions)
        unchanged = " and ".join(condition for condition, _ in self.conditions)
        undo = names.name(self.inputs.captured.undo_guarded_changes, "undo")  # The op will run again.
        lines = [
            "try:",
            f"    if not ({unchanged}): return MISS",
            *(f"    {variable.name} = {load.expression}" for variable, load in self.inputs.loads.items()),
            f"    if not ({' and '.join(shapes) or True}): return MISS",
            "except Exception as error: return raise_if_interruption(error) or MISS",
            *["stream = generator().bit_generator.state"] * draws,
            "try:",
            *(f"    {line}" for line in body.lines or ["pass"]),
            *[f"    if not ({unchanged}): raise CheckFailed"] * runs_users_code,  # An op may have changed something.
            "except (CheckFailed, Exception) as error:",
            *["    generator().bit_generator.state = stream"] * draws,
            *[f"    {undo}({{**globals(), 'args': args, 'kwargs': kwargs}})"] * runs_users_code,
            "    return raise_if_interruption(error) or EAGER",
            *self._ending(body),
        ]
        scope = {**names, "MISS": MISS, "EAGER": EAGER}  # Python looks globals up quickly only in a plain dict.
        exec("\n    ".join(["def run(args, kwargs):", *lines]), scope)
        return scope.pop("run")  # type: ignore[no-any-return]

    def _kernel_body(self, spells_matrices: bool) -> Body:
        from minigrad.compiler.native.schedule import kernel_body
        from minigrad.compiler.spellings import ON_MATRICES, respelt, spelling_of

        program = self.recording.program
        self._has_small_matrices = any(spelling_of(each.function) in ON_MATRICES for each in program.all_instructions())
        try:
            return kernel_body(respelt(program, () if spells_matrices else ON_MATRICES), self.names)
        except Exception as error:
            raise_if_interruption(error)
            if self._needs_kernels:
                raise CompileError(f'Cannot build machine code: {error}\nUse backend="numpy".') from error
            return self._numpy_body()

    def _numpy_body(self) -> Body:
        program = self.recording.program
        borrowed = set(program.inputs)
        for instruction in program.instructions:
            if instruction.is_view and not borrowed.isdisjoint(instruction.variables):
                borrowed.add(instruction.out)
        return Body(NumPySource(self.names, tuned=True).body(program), borrowed)

    def _ending(self, body: Body) -> list[str]:
        """The lines that write the state back and return the result."""
        names, recording = self.names, self.recording

        def owned(value: Any) -> Any:
            return Code(f"{value.name}.copy()") if type(value) is Variable and value in body.borrowed else value

        def returned(value: Any) -> Any:
            if type(value) is not ReturnedTensor:
                is_array = (value.kind if type(value) is Variable else type(value)) is np.ndarray
                is_shared = is_array and not (type(value) is Variable and value in body.unshared)
                return Code(f"{names.code(value)}.copy()") if is_shared else value
            maker = _with_unusable_graph if value.leaves is not None else _former_view if value.is_view else wrap
            arguments = names.code((owned(value.value), *(value.leaves or ())))
            return Code(value.expression or f"{names.function(maker)}{arguments}")

        writes = [f"    {each.target} = {names.code(tree.mapped(owned, each.value))}" for each in recording.writes]
        # If Ctrl-C lands among the writes, they are finished first, so that no step is left half taken.
        lines = ["try:", *writes, "except BaseException:", *writes, "    raise"] if writes else []
        for tidy, steps in recording.tidying:
            lines.append(f"if not {names.code(steps)} % {STEPS_BETWEEN_TIDYING}: {names.name(tidy)}()")
        return [*lines, f"return {names.code(tree.mapped(returned, recording.result))}"]

    def listing(self) -> str:
        """The program for a person to read."""
        recording, names = self.recording, Namespace()
        body = NumPySource(names, tuned=False).body(recording.program)
        body += [f"{each.path} = {names.code(each.value)}" for each in recording.writes if type(each.value) is not str]
        body.append(f"return {names.code(recording.bare_result())}")
        loads = [f"{v.name} = {load.path}  # {_type_of(v)}" for v, load in self.inputs.loads.items()]
        report = self._report or ["Every call runs in NumPy, as this program has no kernels."]
        steps = _step_listings(recording.program, names)
        arrays = [(name, value) for name, value in names.items() if type(value) is np.ndarray]
        constants = [f"# {name} is a constant, {_type_of(Variable(name, value))}" for name, value in arrays]
        return "\n".join([*loads, *constants, "", *steps, *body, "", *(f"# {line}" for line in report)])

    def culprit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What differs between this call and the traced one."""
        scope = {**self.names, "args": args, "kwargs": kwargs}
        loads = self.inputs.loads.items()
        shapes = [(fits(load.expression, v, self.names), f"the shape or dtype of {load.path}") for v, load in loads]
        return next((path for test, path in self.conditions + shapes if not is_true(test, scope)), "its state")


def _step_listings(program: Program, names: Namespace) -> list[str]:
    lines = []
    for step in filter(None, (each.step for each in program.instructions)):
        lines += [*_step_listings(step, names), *step_source(step, names.name(step), names, tuned=False), ""]
    return lines


def _type_of(variable: Variable) -> str:
    return variable.kind.__name__ if variable.weak else f"{variable.dtype}{list(variable.shape)}"


def _with_unusable_graph(value: Array, *leaves: Leaf) -> Tensor:
    problem = "A compiled function keeps no graph. Compile the whole step, with the gradient taken inside it."
    return without_a_way_back(value, [_NOWHERE, *leaves], CompileError, problem)


def _former_view(value: Array) -> Tensor:
    """Eagerly this result would be a view. A write to it must fail, not go missing."""
    reason = "A compiled function returns a copy of a view, so a write would not reach the original. Take a .copy()."
    return Detached(value, None, _NOWHERE_TENSOR, reason)


_NOWHERE_TENSOR = Tensor(0.0)
_NOWHERE = Leaf(_NOWHERE_TENSOR)
