"""Borrowing the Modules and parameters that a function uses: they compute in float64, and are given back as they were.

A copy would not do, since a closure inside it would still reach the original.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import loans
from minigrad.autograd import Tensor
from minigrad.autograd.gradients import graph_of
from minigrad.autograd.leaves import Leaf
from minigrad.errors import ignoring_errors
from minigrad.nn.module import Module
from minigrad.state import Snapshot, Stateful, with_parts


class Borrowed:
    def __init__(self) -> None:
        self._parts: dict[int, Stateful] = {}
        self._starts: list[Snapshot] = []
        self._is_finding = False

    def __enter__(self) -> Borrowed:
        call, thread = Module.__call__, threading.get_ident()

        def watched_call(module: Any, *args: Any, **options: Any) -> Any:
            if id(module) in self._parts:
                loans.refuse_if_borrowed(module)  # Its settings are varied too.
            elif self._is_finding and threading.get_ident() == thread:
                self.add(module)
            return call(module, *args, **options)

        with contextlib.ExitStack() as stack:
            loan = stack.enter_context(loans.borrowed([Module]))
            loan.undo.append(lambda: setattr(Module, "__call__", call))
            Module.__call__ = watched_call  # type: ignore[method-assign, assignment]
            self._loans = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loans.close()

    def add(self, owner: Stateful) -> None:
        """Borrow whatever of it is new."""
        if not (parts := [part for part in with_parts([owner]) if id(part) not in self._parts]):
            return
        loan = self._loans.enter_context(loans.borrowed(parts, is_long=True))
        loan.hide(part for part in parts if isinstance(part, Tensor))
        loan.undo.append(Snapshot(parts).restore)
        self._parts |= {id(part): part for part in parts}
        _copy_own_data(parts)
        for part in parts:
            if isinstance(part, Tensor) and part.dtype.kind == "f":
                part.astype_(np.float64)
        self._starts.append(Snapshot(parts))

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
        self._is_finding = True
        with ignoring_errors():
            for node in graph_of(run()):
                tensor = node.tensor() if type(node) is Leaf and node.tensor else None
                if tensor is not None and tensor.dtype == np.float32:
                    self.add(tensor)
        self._is_finding = False


def _copy_own_data(owners: list[Stateful]) -> None:
    """Give each object copies of its lists, arrays and generators, so that a Snapshot can undo changes to those too."""
    memo: dict[int, Any] = {id(owner): owner for owner in owners}
    for attributes in (vars(owner) for owner in owners if hasattr(owner, "__dict__")):
        for name, value in attributes.items():
            with contextlib.suppress(TypeError):  # An open file or a lock cannot be copied, and is shared.
                attributes[name] = copy.deepcopy(value, memo)
