"""Calling what is being checked: its arguments going in, and its outputs coming back as one Tensor."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function, read_only, to_array
from minigrad.autograd import Tensor, as_tensor
from minigrad.randomness import drawing_from
from minigrad.testing.report import source


class Arguments:
    """One call's arguments, with floats as float64. Those are differentiated, but for the `constants`."""

    def __init__(self, declared: list[str], values: Sequence[Any], constants: Collection[int] = ()) -> None:
        self.names = (declared + [f"args[{i}]" for i in range(len(values))])[: len(values)]
        self.values = [_as_float64(value) for value in values]
        self.moving = [i for i, value in enumerate(self.values) if is_float(value) and i not in constants]
        self.arrays = {self.names[i]: self.values[i] for i in self.moving}

    def replaced(self, moved: Sequence[Any]) -> list[Any]:
        """All the arguments, with others in place of those that are differentiated."""
        return list((dict(enumerate(map(read_only, self.values))) | dict(zip(self.moving, moved))).values())

    def described(self, moved: Sequence[Array]) -> tuple[list[str], list[str]]:
        """A line of the report for each argument, and code for each."""
        code = [source(value) for value in self.replaced(moved)]
        return [f"input:    {name} = {text}" for name, text in zip(self.names, code)], code


def _as_float64(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        argument = argument.numpy()
    if isinstance(argument, float | list | np.ndarray | np.floating) or hasattr(argument, "iloc"):
        argument = to_array(argument)
    return argument.astype(np.float64) if is_float(argument) else argument


def is_float(argument: Any) -> bool:
    return isinstance(argument, np.ndarray | Tensor) and argument.dtype.kind == "f"


def repeatable(call: Function, seed: int) -> Callable[..., Tensor]:
    """Every call sees the same random numbers, and several outputs count as one."""
    rng = np.random.default_rng(seed)
    start = rng.bit_generator.state

    def function(*tensors: Tensor) -> Tensor:
        rng.bit_generator.state = start
        with drawing_from(rng):
            out = call(*tensors)
        out = joined(out)
        return out if out.dtype.kind == "f" else Tensor(out.detach(), dtype=float)

    return function


def joined(out: Any) -> Tensor:
    parts: Array = flattened(out)
    return as_tensor(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None))


def flattened(out: Any) -> list[Tensor]:
    return list(map(as_tensor, tree.leaves(out)))
