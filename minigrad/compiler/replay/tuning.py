"""Swapping the NumPy calls of a replay for quicker ones with the same result."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.arrays import FLOATS, Array
from minigrad.compiler.program import Instruction
from minigrad.ops import linalg, shape, sums


def tuned(instruction: Instruction) -> Instruction:
    function, args, options, out = instruction.function, instruction.args, instruction.options, instruction.out
    if function == np.add.reduce and options.keys() - {"keepdims"} == {"axis"} and hasattr(args[0], "dtype"):
        return _total(instruction)
    if len(args) == 2 and not options:
        if function is np.broadcast_to:
            ours = shape.broadcast_to.forward
            return replace(instruction, function=ours, args=args[:1], options={"shape": out.shape})
        if function in (operator.matmul, np.matmul):
            are_small = all(_is_small_matrix(arg) for arg in args)
            return replace(instruction, function=np.ndarray.dot if are_small else linalg.product)
    if not out.shape or instruction.ufunc in (None, np.power):
        return instruction
    # NumPy spends as long converting a Python number as multiplying a small array, so convert it now.
    pairs = zip(args, instruction.loop_dtypes())
    typed = [np.array(arg, dtype) if np.isscalar(arg) and dtype.kind == "f" else arg for arg, dtype in pairs]
    return replace(instruction, args=tuple(typed))


def _is_small_matrix(x: Any) -> bool:
    """For these, choosing a route at run time would take longer than the product that it comes to."""
    sizes = getattr(x, "shape", ())
    return len(sizes) == 2 and 1 < min(sizes) <= max(sizes) <= 256 and x.dtype in FLOATS


def _total(instruction: Instruction) -> Instruction:
    x, axis = instruction.args[0], instruction.options["axis"]
    axis = axis[0] if type(axis) is tuple and len(axis) == 1 else axis
    if axis is None and x.dtype == bool and not instruction.out.shape:
        return replace(instruction, function=count, args=(x,), options={})
    if type(axis) is not int or not _is_small_matrix(x):
        return replace(instruction, function=sums.total) if x.size > sums.LONG_SUM else instruction
    ones = np.ones((x.shape[axis], 1) if instruction.options.get("keepdims") else x.shape[axis], x.dtype)
    return replace(instruction, function=np.ndarray.dot, args=(x, ones) if axis % 2 else (ones.T, x), options={})


def count(mask: Array) -> Array:
    return np.intp(np.count_nonzero(mask))
