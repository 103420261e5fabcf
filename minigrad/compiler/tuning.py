"""Swapping the NumPy calls of a replay for quicker ones with the same result."""

import operator
from dataclasses import replace

import numpy as np

from minigrad.arrays import Array
from minigrad.compiler.program import Instruction
from minigrad.ops import quick


def tuned(instruction: Instruction) -> Instruction:
    function, args, options, out = instruction.function, instruction.args, instruction.options, instruction.out
    if len(args) == 2 and function == np.add.reduce and args[1] is None and not options and args[0].dtype == bool:
        return replace(instruction, function=count, args=args[:1])
    if len(args) == 1 and options.get("axis") is not None:
        if function == np.add.reduce and options.keys() <= {"axis", "keepdims"}:
            return replace(instruction, function=quick.total)
        if (
            function == np.maximum.reduce
            and options.keys() <= {"axis", "keepdims", "initial"}
            and args[0].size > quick.LONG
        ):
            return replace(instruction, function=quick.greatest)
    if len(args) == 2 and not options:
        if function is np.broadcast_to:
            return replace(instruction, function=quick.broadcast_to, args=(args[0], out.shape))
        if function in (operator.matmul, np.matmul):
            return replace(instruction, function=quick.product)
        if function in (np.maximum, np.minimum) and out.size > quick.LONG:
            return replace(instruction, function=getattr(quick, function.__name__))
    if out.shape and instruction.ufunc not in (None, np.power):
        # NumPy spends as long converting a Python number as multiplying a small array, so convert it now.
        pairs = zip(args, instruction.loop_dtypes())
        return replace(
            instruction, args=tuple(np.array(a, t) if np.isscalar(a) and t.kind == "f" else a for a, t in pairs)
        )
    return instruction


def count(mask: Array) -> Array:
    return np.intp(np.count_nonzero(mask))
