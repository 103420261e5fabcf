"""Kernels hold raw pointers. This surrounds every buffer that they are given with bytes that must stay as they are."""

import contextlib
import math

import numpy as np
import pytest

from minigrad.compiler.compiled import has_kernels

GUARD, FILLER = 64, 0xFF  # As a float that is NaN, so a read from there shows too.


@contextlib.contextmanager
def guard_bytes(in_registers=True):
    """Without `in_registers`, small arrays have guards too."""
    if not has_kernels():
        yield
        return
    from minigrad.compiler.native import kernels, memory

    buffers, plans, plan = [], [], memory.Memory.__init__

    def allocate(shape, dtype):
        size = math.prod(np.atleast_1d(shape).astype(int).tolist()) * np.dtype(dtype).itemsize
        buffers.append(bytearray([FILLER]) * (size + 2 * GUARD))
        return np.ndarray(shape, dtype, buffers[-1], GUARD)

    def contiguous(array):
        copy = allocate(np.shape(array), array.dtype)
        copy[...] = array
        return copy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "allocate", allocate)
        patch.setattr(memory, "contiguous", contiguous)
        patch.setattr(memory, "room", lambda variable: variable.size * variable.dtype.itemsize + GUARD)
        patch.setattr(memory.Memory, "__init__", lambda self, *args: plans.append(self) or plan(self, *args))
        if not in_registers:
            patch.setattr(kernels, "SMALL", 0)
        yield
    assert all(set(buffer[:GUARD] + buffer[-GUARD:]) == {FILLER} for buffer in buffers)
    for each in plans:
        between = each.arena.copy()
        for variable, offset in each.offsets.items():
            between[offset : offset + variable.size * variable.dtype.itemsize] = FILLER
        assert (between == FILLER).all()
