"""Swapping the NumPy calls of a replay for quicker ones with the same result."""

import operator
from dataclasses import replace

import numpy as np

from minigrad.arrays import Array
from minigrad.compiler.program import Instruction
from minigrad.ops import quick


def tuned(instruction: Instruction) -> Instruction:
    function, args, options, out = instruction.function, instruction.args, instruction.options, instruction.out
    is_long = any(variable.size > quick.LONG for variable in instruction.variables)
    if len(args) == 1 and options.get("axis") is not None:
        if function == np.add.reduce and options.keys() <= {"axis", "keepdims"}:
            return replace(instruction, function=quick.total)
        if function == np.maximum.reduce and options.keys() <= {"axis", "keepdims", "initial"} and is_long:
            return replace(instruction, function=quick.greatest)
    if len(args) == 2 and not options:
        if function == np.add.reduce and args[1] is None and args[0].dtype == bool:
            return replace(instruction, function=count, args=args[:1])
        if function is np.broadcast_to:
            return replace(instruction, function=quick.broadcast_to, args=(args[0], out.shape))
        if function in (operator.matmul, np.matmul):
            return replace(instruction, function=quick.product)
        if function in (np.maximum, np.minimum) and is_long:
            return replace(instruction, function=quick.maximum if function is np.maximum else quick.minimum)
    if not out.shape or instruction.ufunc in (None, np.power):
        return instruction
    # NumPy spends as long converting a Python number as multiplying a small array, so convert it now.
    pairs = zip(args, instruction.loop_dtypes())
    typed = [np.array(arg, dtype) if np.isscalar(arg) and dtype.kind == "f" else arg for arg, dtype in pairs]
    return replace(instruction, args=tuple(typed))


def count(mask: Array) -> Array:
    return np.intp(np.count_nonzero(mask))
