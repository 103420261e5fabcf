"""Swapping the NumPy calls of a replay for quicker ones with the same result."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.arrays import FLOATS, Array
from minigrad.compiler.program import Instruction
from minigrad.ops import quick


def tuned(instruction: Instruction) -> Instruction:
    function, args, options, out = instruction.function, instruction.args, instruction.options, instruction.out
    is_long = any(variable.size > quick.LONG for variable in instruction.variables)
    if len(args) == 1 and options.get("axis") is not None:
        if function == np.add.reduce and options.keys() <= {"axis", "keepdims"}:
            return _total(instruction)
        if function == np.maximum.reduce and options.keys() <= {"axis", "keepdims", "initial"} and is_long:
            return replace(instruction, function=quick.greatest)
    if len(args) == 2 and not options:
        if function == np.add.reduce and args[1] is None and args[0].dtype == bool:
            return replace(instruction, function=count, args=args[:1])
        if function is np.broadcast_to:
            return replace(instruction, function=quick.broadcast_to, args=(args[0], out.shape))
        if function in (operator.matmul, np.matmul):
            are_small = all(_is_small_matrix(arg) for arg in args)
            return replace(instruction, function=np.ndarray.dot if are_small else quick.product)
        if function in (np.maximum, np.minimum) and is_long:
            return replace(instruction, function=quick.maximum if function is np.maximum else quick.minimum)
    if not out.shape or instruction.ufunc in (None, np.power):
        return instruction
    # NumPy spends as long converting a Python number as multiplying a small array, so convert it now.
    pairs = zip(args, instruction.loop_dtypes())
    typed = [np.array(arg, dtype) if np.isscalar(arg) and dtype.kind == "f" else arg for arg, dtype in pairs]
    return replace(instruction, args=tuple(typed))


def _is_small_matrix(x: Any) -> bool:
    """For these, choosing a route in `quick` would take longer than the product that it comes to."""
    shape = getattr(x, "shape", ())
    return len(shape) == 2 and 1 < min(shape) <= max(shape) <= 256 and x.dtype in FLOATS


def _total(instruction: Instruction) -> Instruction:
    (x,), axis = instruction.args, instruction.options["axis"]
    if type(axis) is not int or not _is_small_matrix(x):
        return replace(instruction, function=quick.total)
    ones = np.ones((x.shape[axis], 1) if instruction.options.get("keepdims") else x.shape[axis], x.dtype)
    return replace(instruction, function=np.ndarray.dot, args=(x, ones) if axis % 2 else (ones.T, x), options={})


def count(mask: Array) -> Array:
    return np.intp(np.count_nonzero(mask))
