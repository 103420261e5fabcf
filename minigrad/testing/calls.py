"""Calling what is being checked: its arguments going in, and its outputs coming back as one Tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import COMPLEX, Array, Function, read_only, to_array
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.graph import Node
from minigrad.ops import plain, surrogate
from minigrad.ops.op import Op
from minigrad.ops.outputs import Bundling
from minigrad.randomness import drawing_from


class Arguments:
    """One call's arguments, with floats as float64. The floats at `positions` are differentiated."""

    def __init__(self, declared: list[str], values: Sequence[Any], positions: Sequence[int]) -> None:
        self.names = (declared + [f"args[{i}]" for i in range(len(values))])[: len(values)]
        self.values = [_as_float64(value) for value in values]
        self.moving = [i for i in positions if is_float(self.values[i])]
        self.arrays = {self.names[i]: self.values[i] for i in self.moving}

    def replaced(self, moved: Sequence[Any]) -> list[Any]:
        """All the arguments, with others in place of those that are differentiated."""
        return list((dict(enumerate(map(read_only, self.values))) | dict(zip(self.moving, moved))).values())


def _as_float64(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        argument = argument.numpy()
    if isinstance(argument, float | list | np.ndarray | np.floating) or hasattr(argument, "iloc"):
        argument = to_array(argument)
    return argument.astype(np.float64) if is_float(argument) else argument


def is_float(argument: Any) -> bool:
    return isinstance(argument, np.ndarray | Tensor) and argument.dtype.kind == "f"


def repeatable(call: Function, seed: int) -> Callable[..., Tensor]:
    """Every call sees the same random numbers, unless it asks for others, and several outputs count as one."""
    rng = np.random.default_rng(seed)
    start = rng.bit_generator.state

    def function(*tensors: Tensor, with_other_draws: bool = False) -> Tensor:
        rng.bit_generator.state = start
        with drawing_from(np.random.default_rng([seed, 2]) if with_other_draws else rng):
            out = joined(call(*tensors))
        return out if out.dtype.kind == "f" else Tensor(out.detach(), dtype=float)

    return function


def joined(out: Any) -> Tensor:
    """All the results as one real Tensor."""
    parts: Array = list(map(as_tensor, tree.leaves(out)))
    parts = [np.stack([part.real, part.imag]) if part.dtype.kind == "c" else part for part in parts]
    return as_tensor(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None))


def declared_op(node: Node) -> Op:
    return node.op.several if isinstance(node.op, Bundling) else node.op


def as_real_call(node: Node) -> tuple[Function, list[Array], list[int]]:
    """A node's op as a real function with one result, its arguments, and the places of those that have gradients.

    A complex input becomes its two parts, stacked.
    """
    is_complex = [getattr(x, "dtype", None) in COMPLEX for x in node.inputs]

    def call(*args: Array) -> Tensor:
        inputs = [x[0] + 1j * x[1] if is_split else x for x, is_split in zip(args, is_complex)]
        return joined(declared_op(node)(*inputs, **node.settings))

    args = [np.stack([x.real, x.imag]) if is_split else x for x, is_split in zip(node.inputs, is_complex)]
    return call, args, [position for position, parent in enumerate(node.parents) if parent]


def with_true_slopes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """No finite difference can match a surrogate rule. But all around such an op can be checked, by putting in its
    place a linear function that gives the same result on the first call.
    """
    first_calls: list[tuple[list[Array], Array]] = []

    def patched(*tensors: Tensor) -> Tensor:
        count = 0

        def linear(args: tuple[Any, ...], out: Any) -> Any:
            nonlocal count
            moving = [arg for arg in args if isinstance(arg, Tensor) and is_float(arg)]
            if count == len(first_calls):
                first_calls.append((list(map(plain, moving)), plain(out)))
            (starts, result), count = first_calls[count], count + 1
            for x, start in zip(moving, starts):
                change = x - start
                result = result + (change if x.shape == out.shape else np.sum(change * waves(x.shape)))
            return result if moving else out

        token = surrogate.replacement.set(linear)
        try:
            return function(*tensors)
        finally:
            surrogate.replacement.reset(token)

    return patched


def waves(shape: tuple[int, ...]) -> Array:
    """Fixed weights that all differ, so that errors in several elements do not cancel."""
    return np.cos(2.4 * np.arange(np.prod(shape, dtype=int))).reshape(shape)
