"""Many training steps in one call: a step's program becomes the body of a scan, with the state as its carry."""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function
from minigrad.compiler.compiled import PROGRAMS_KEPT, may_replay
from minigrad.compiler.program import Instruction, Variable
from minigrad.compiler.replay.function import EAGER, MISS, Replay
from minigrad.compiler.replay.loop import Step, run_loop, with_bodies
from minigrad.compiler.trace.inputs import Load
from minigrad.compiler.trace.recording import Recording, record
from minigrad.errors import CompileError
from minigrad.state import postponed


class Repeated:
    """Runs `step` on each row of its arguments in turn, up to `longest` of them, and stacks the results.

    It returns None, having changed nothing, if the steps must be taken one at a time: when a check fails, or when a
    step would need another program than the one before it.
    """

    def __init__(self, step: Function, longest: int) -> None:
        self._step, self._longest = functools.partial(_step_and_tidy, step), longest
        self._replays: list[Replay] = []
        self._is_hopeless = False

    def __call__(self, *stacks: Array) -> Any:
        if self._is_hopeless or not may_replay():
            return None
        for replay in self._replays:
            if (result := replay.run(stacks, {})) is not MISS:
                break
        else:
            result = self._first_call(stacks)
        if result is MISS or result is EAGER:
            return None
        return [None if each is None else each[: len(stacks[0])] for each in result]

    def _first_call(self, stacks: tuple[Array, ...]) -> Any:
        recording = record(self._step, tuple([stack[0] for stack in stacks]), {})
        # Such code could change what the guards look at, and a loop looks only before its first step.
        self._is_hopeless = any(each.runs_users_code for each in with_bodies(recording.instructions))
        if recording.failure or self._is_hopeless or not _can_follow_itself(recording):
            return MISS
        _make_a_loop(recording, stacks, self._longest)
        try:
            replay = Replay(recording, kernels=True, calls_until_kernels=0, needs_kernels=True)
        except CompileError:
            self._is_hopeless = True
            return MISS
        self._replays = [replay, *self._replays[: PROGRAMS_KEPT - 1]]
        return replay.run(stacks, {})


def _step_and_tidy(step: Function, *rows: Array) -> Any:
    """Python cannot step in to tidy now and then. In a kernel it costs next to nothing, so every step does it."""
    result = step(*rows)
    while calls := postponed.get():
        calls.pop(0)[0]()
    return result


def _can_follow_itself(recording: Recording) -> bool:
    written = dict(recording.written_expressions())
    stay_equal = all(
        written.get(expression, counter) is written.get(recording.inputs.loads[counter].expression, counter)
        for expression, counter in recording.inputs.equal_counters.items()
    )
    return recording.is_steady and stay_equal


def _make_a_loop(recording: Recording, stacks: tuple[Array, ...], longest: int) -> None:
    """Rewrite a step's recording as that of the whole loop."""
    loads, written = recording.inputs.loads, dict(recording.written_expressions())
    rows, state = list(loads)[: len(stacks)], list(loads)[len(stacks) :]
    new = {old: written[loads[old].expression] for old in state if written.get(loads[old].expression, old) is not old}
    captured = [variable for variable in state if variable not in new]
    starts: list[Any] = list(new)
    for value in recording.state_variables():  # State that the step sets without reading it is carried too.
        if value not in captured and not any(value is each for each in new.values()):
            new[_twin(value, "before")] = value
            starts.append(np.zeros(value.shape, value.dtype))

    xs = [_stack_of(row, longest) for row in rows]
    for row, x, stack in zip(rows, xs, stacks):
        loads[x] = loads.pop(row)._replace(strides=stack.strides)
    loads[length := Variable("length", longest)] = Load("len(args[0])", "the number of steps", False, ())
    recording.inputs.require(" == ".join(f"len(args[{i}])" for i in range(len(stacks))), "the number of steps")

    results = [each if type(each) is Variable else np.array(each) for each in recording.result if each is not None]
    ys = [_stack_of(y if type(y) is Variable else Variable(f"result{i}", y), longest) for i, y in enumerate(results)]
    lasts = [_twin(value if type(value) is Variable else old, f"last{i}") for i, (old, value) in enumerate(new.items())]
    step = Step(recording.instructions, [*new, *rows, *captured], [*new.values(), *results], len(new))
    arguments = step, length, False, tuple(starts), tuple(xs), tuple(captured)
    loop = Instruction(run_loop, arguments, {}, Variable("loop", ()))
    items = [Instruction(operator.getitem, (loop.out, i), {}, out) for i, out in enumerate([*lasts, *ys])]

    last_of = {value: last for value, last in zip(new.values(), lasts) if type(value) is Variable}
    finally_: Function = functools.partial(tree.mapped, lambda x: last_of.get(x, x) if type(x) is Variable else x)
    recording.instructions = [loop, *items]
    recording.writes = [write._replace(value=finally_(write.value)) for write in recording.writes]
    recording.result = tree.refilled(recording.result, ys)


def _twin(variable: Variable, role: str) -> Variable:
    twin = copy.copy(variable)
    twin.name = f"{variable.name}_{role}"
    return twin


def _stack_of(row: Variable, longest: int) -> Variable:
    stack = Variable(f"{row.name}_rows", np.empty((longest, *row.shape), row.dtype))
    stack.order, stack.may_be_shorter = (0, *[axis + 1 for axis in row.order]), True
    return stack
