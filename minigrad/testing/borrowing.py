"""Borrowing the Modules and parameters that a function uses: they compute in float64, and are given back as they were.

A copy would not do, since a closure inside it would still reach the original.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from minigrad.autograd import Tensor
from minigrad.autograd.gradients import graph_of
from minigrad.autograd.leaves import Leaf
from minigrad.nn.module import Module
from minigrad.state import Snapshot, Stateful, copy_own_data, with_parts


class Borrowed:
    def __init__(self) -> None:
        self._parts: dict[int, Stateful] = {}
        self._as_lent: list[Snapshot] = []
        self._starts: list[Snapshot] = []

    def __enter__(self) -> Borrowed:
        return self

    def __exit__(self, *exception: object) -> None:
        for snapshot in reversed(self._as_lent):
            snapshot.restore()

    def add(self, owner: Stateful) -> bool:
        """Returns whether any of it was new."""
        parts = [part for part in with_parts([owner]) if id(part) not in self._parts]
        self._as_lent += [Snapshot(parts)] if parts else []
        self._parts |= {id(part): part for part in parts}
        copy_own_data(parts)
        for part in parts:
            if isinstance(part, Tensor) and part.dtype.kind == "f":
                part.astype_(np.float64)
        self._starts += [Snapshot(parts)] if parts else []
        return bool(parts)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._parts.values())

    def reset(self, dtype: Any, then: Snapshot | None = None) -> None:
        """Put everything as it was at the start, or at a later snapshot, and in this dtype."""
        for snapshot in self._starts + ([then] if then else []):
            snapshot.restore()
        for part in self._parts.values() if dtype != np.float64 else ():
            if isinstance(part, Tensor) and part.dtype.kind == "f":
                part.astype_(dtype)

    def find_what_is_used_by(self, run: Callable[[], Tensor]) -> None:
        """The Modules that it calls, and the float32 parameters in its graph."""
        with contextlib.suppress(Exception), self._adding_called_modules():
            for node in graph_of(run()):
                tensor = node.tensor() if type(node) is Leaf and node.tensor else None
                if tensor is not None and tensor.dtype == np.float32:
                    self.add(tensor)

    @contextlib.contextmanager
    def _adding_called_modules(self) -> Iterator[None]:
        call: Any = Module.__call__

        def adding(module: Module, *args: Any, **options: Any) -> Any:
            if id(module) not in self._parts:
                self.add(module)
            return call(module, *args, **options)

        with mock.patch.object(Module, "__call__", adding):
            yield
