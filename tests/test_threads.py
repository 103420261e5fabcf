"""Modes belong to their thread."""

import contextvars
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.ops.stand_in import uses_stand_ins


def in_a_thread_with_this_context(function):
    """As every new thread is on free-threaded Python, and as `asyncio.to_thread` does on any."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function).result()


def test_a_pool_that_starts_inside_no_grad_records():
    w = Tensor(1.0, requires_grad=True)
    with ThreadPoolExecutor(1) as pool, mg.no_grad():
        assert pool.submit(lambda: w * 2).result().requires_grad
        assert in_a_thread_with_this_context(lambda: w * 2).requires_grad and not (w * 2).requires_grad


def test_a_thread_that_starts_inside_a_trace_or_a_vmap_is_outside_it():
    w, seen = Tensor([1.0]), []

    def look():
        return w.tolist(), type(mg.generator()), uses_stand_ins.get()

    def on_call(frame, event, argument):
        if event == "call" and frame.f_code is doubled.__code__:
            seen.append(in_a_thread_with_this_context(look))

    doubled = lambda x: x * w
    sys.setprofile(on_call)
    try:
        mg.compile(doubled, backend="numpy")(np.ones(1))
        mg.vmap(doubled)(np.ones(2))
    finally:
        sys.setprofile(None)
    assert seen == [([1.0], np.random.Generator, False)] * 2
