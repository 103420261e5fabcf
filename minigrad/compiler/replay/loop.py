"""Running a traced scan: a Python loop around the program of one step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.compiler.namespace import Namespace
from minigrad.compiler.program import Instruction, Variable
from minigrad.compiler.replay.source import NumPySource


class Step:
    """A function from the carry, the xs and what it captures, to the new carry and the ys."""

    def __init__(
        self, instructions: list[Instruction], inputs: list[Variable], results: list[Any], carried: int
    ) -> None:
        self.instructions, self.inputs, self.results, self.carried = instructions, inputs, results, carried
        names = Namespace()
        source = "\n".join(self.lines("step", names, tuned=True))
        exec(source, scope := dict(names))
        self.function = scope["step"]

    def lines(self, name: str, names: Namespace, tuned: bool) -> list[str]:
        kept = [result for result in self.results if type(result) is Variable]
        # A Python number that was stacked comes back as a NumPy one, which would promote float32.
        lines = [f"{v.name} = {v.kind.__name__}({v.name})" for v in self.inputs if v.weak and tuned]
        lines += [*NumPySource(names, tuned).body(self.instructions, kept), f"return {names.code(tuple(self.results))}"]
        return [f"def {name}({', '.join(v.name for v in self.inputs)}):", *(f"    {line}" for line in lines)]

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        """Being callable tells `Instruction.runs_users_code` that a loop may draw, or run a user's op."""
        return self.function(*inputs)  # type: ignore[no-any-return]


def run_loop(step: Step, length: int, is_reversed: bool, carry: Any, xs: Any, captured: Any) -> tuple[Array, ...]:
    function, count = step.function, step.carried
    ys = [np.empty((length, *getattr(y, "shape", ())), y.dtype) for y in step.results[count:]]
    for position in range(length)[:: -1 if is_reversed else 1]:
        results = function(*carry, *[x[position] for x in xs], *captured)
        carry = results[:count]
        for stacked, y in zip(ys, results[count:]):
            stacked[position] = y
    return (*[leaf if v.weak else np.array(leaf, order="C")[()] for v, leaf in zip(step.inputs, carry)], *ys)


def with_bodies(instructions: list[Instruction]) -> Iterator[Instruction]:
    """The instructions, with each loop's own in place of that loop."""
    for each in instructions:
        yield from with_bodies(each.args[0].instructions) if each.function is run_loop else [each]


def step_listings(instructions: list[Instruction], names: Namespace) -> list[str]:
    """The steps of these instructions' loops, for a person to read."""
    lines = []
    for step in (each.args[0] for each in instructions if each.function is run_loop):
        lines += [*step_listings(step.instructions, names), *step.lines(names.name(step), names, tuned=False), ""]
    return lines
