"""A traced program: a list of NumPy calls on variables of known shape and dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Function, Settings
from minigrad.ops.guard import Guarded
from minigrad.ops.stand_in import holds
from minigrad.randomness import generator
from minigrad.transforms import facade
from minigrad.transforms.facade import OPERATORS

VIEWS = {facade.reshape, facade.transpose, operator.getitem, np.broadcast_to}


class Variable:
    """An input or a result. A Python number is `weak`: it adopts the dtype of the array that it meets."""

    def __init__(self, name: str, example: Any) -> None:
        self.name = name
        self.kind = type(example)
        self.weak = self.kind in (bool, int, float)
        self.is_array = isinstance(example, np.ndarray | np.generic)
        array = np.asarray(example if self.weak or self.is_array else 0.0)
        self.shape, self.dtype, self.size, self.ndim = array.shape, array.dtype, array.size, array.ndim
        # The axes from slowest to fastest in memory, as NumPy laid the example out.
        self.order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]) or -math.inf))
        if array.flags.c_contiguous:
            self.order = tuple(range(array.ndim))

    @property
    def form(self) -> tuple[Any, ...]:
        return self.shape, self.dtype

    def laid_out(self, flat: Any) -> Any:
        """Flat memory as an array of this shape and order."""
        return flat.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


@dataclass(eq=False)
class Instruction:
    function: Function
    args: tuple[Any, ...]
    options: Settings
    out: Variable
    is_view: bool = False  # The result shares memory with an argument.
    shape_may_vary: bool = False  # Nothing says that values do not decide the result's shape.
    is_abandoned: bool = False  # It is from a trial of a loop's step, so even a check need not run.
    origin: str = ""  # The user's file and line.

    def __post_init__(self) -> None:
        self.variables: list[Variable] = tree.leaves((self.args, self.options), Variable)

    @property
    def ufunc(self) -> Any:
        """The elementwise ufunc that it calls, on plain arguments, or else None."""
        function: Any = OPERATORS.get(self.function, (None, self.function))[1]
        is_elementwise = isinstance(function, np.ufunc) and function.nout == 1 and function.signature is None
        is_plain = not self.options and not any(isinstance(arg, list | tuple | dict) for arg in self.args)
        return function if is_elementwise and is_plain else None

    def loop_dtypes(self) -> tuple[np.dtype[Any], ...]:
        """The dtypes that its ufunc casts the arguments to, and that of the result."""
        kinds = [x.kind if type(x) is Variable and x.weak else getattr(x, "dtype", type(x)) for x in self.args]
        return tuple(self.ufunc.resolve_dtypes((*[np.dtype(bool) if kind is bool else kind for kind in kinds], None)))

    @property
    def is_movable(self) -> bool:
        """Whether it can run at another point in the program, or not at all."""
        return self.is_abandoned or not (self.function in (check, draw) or self.shape_may_vary)

    @property
    def step(self) -> Program | None:
        """The program that it repeats, if it is a loop."""
        return self.args[0] if self.args and type(self.args[0]) is Program else None

    @property
    def runs_users_code(self) -> bool:
        if not self.shape_may_vary:
            return False
        module = str(getattr(self.function, "__module__", ""))
        is_given_code = any(callable(x) and not isinstance(x, type) for x in tree.leaves((self.args, self.options)))
        is_a_library = module.startswith(("numpy", "_operator", "minigrad")) and not isinstance(self.function, Guarded)
        return is_given_code or not is_a_library or self.step is not None


@dataclass(eq=False)
class Program:
    """From inputs and the old state to outputs and the new state. An output or a new value may be a constant.

    A *slot* is any key that names one array or number of state: a Slot for a function, and a position in the carry for
    the step of a loop. What a program writes to a slot, its next run reads from there.
    """

    inputs: list[Variable]
    instructions: list[Instruction]
    outputs: list[Any]
    reads: dict[Hashable, Variable]
    writes: dict[Hashable, Any]

    @property
    def results(self) -> list[Variable]:
        return tree.leaves([*self.writes.values(), *self.outputs], Variable)

    def all_instructions(self) -> Iterator[Instruction]:
        """With each loop's own in place of that loop."""
        for each in self.instructions:
            yield from each.step.all_instructions() if each.step else [each]

    def turns(self) -> int:
        """How often the steps of its loops run. A loop whose length is an input counts once."""
        loops = [(each.step, each.args[1]) for each in self.instructions if each.step]
        return sum((length if type(length) is int else 1) * (1 + step.turns()) for step, length in loops)


class CheckFailed(BaseException):
    """These values take a path that the program does not have. The call then runs eagerly instead."""


def check(condition: Any) -> bool:
    if not holds(condition):
        raise CheckFailed
    return True


def keys_of(container: Any) -> list[Any]:
    return [key for key, _ in tree.branches(container) or ()]


def has_keys(container: Any, keys: list[Any]) -> bool:
    return keys_of(container) == keys


def draw(method: str, *args: Any, **options: Any) -> Any:
    return getattr(generator(), method)(*args, **options)


def without_dead_work(
    instructions: list[Instruction], results: Iterable[Variable], given: Collection[Variable] = (), first: int = 0
) -> list[Instruction]:
    """The instructions that lead from what is given to the results, and the checks and draws from `first` on."""
    needed, kept = set(results), []
    for position, each in reversed(list(enumerate(instructions))):
        if each.out not in given and (each.out in needed or (position >= first and not each.is_movable)):
            needed.update(each.variables)
            kept.append(each)
    return kept[::-1]
