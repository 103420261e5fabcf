"""vmap runs a function once where a loop would run it many times, so that function must not write to shared Tensors."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from minigrad import loans
from minigrad.errors import SharedWriteError
from minigrad.threads import ThreadVar

# For each Tensor that has been written to: a weak reference to it, and its array and node from before.
_journal: ThreadVar[dict[int, tuple[Any, Any, Any]] | None] = ThreadVar(None)


def note_write(tensor: Any) -> None:
    entries = _journal.get()
    if entries is not None and (id(tensor) not in entries or entries[id(tensor)][0]() is not tensor):
        entries[id(tensor)] = weakref.ref(tensor), tensor._storage, tensor._node


def refuse_stored_gradients() -> None:
    if _journal.get() is not None:
        raise SharedWriteError(
            "Under vmap, all the examples would share one .grad. For each one's gradient, write mg.vmap(mg.grad(f)). "
            "For their sum, call backward() and step() outside."
        )


def without_shared_writes(call: Callable[[], Any]) -> Any:
    """A Tensor that outlives the call is shared. If the call changes one, that is undone and is an error."""
    entries: dict[int, tuple[Any, Any, Any]] = {}

    def changed() -> list[tuple[Any, Any, Any]]:
        alive = [(reference(), values, node) for reference, values, node in entries.values()]
        if not (alive := [each for each in alive if each[0] is not None]):
            return []
        with loans.borrowed([tensor for tensor, _, _ in alive], changes=False):  # Another thread may have them by now.
            return [(tensor, values, node) for tensor, values, node in alive if tensor._storage is not values]

    token = _journal.set(entries)
    try:
        result = call()
        if changed():
            gc.collect()  # A cycle of references may be all that holds it.
        if changed():
            raise SharedWriteError(
                "Under vmap, this function writes to a Tensor that all the examples share. Return the new value "
                "instead. For a layer with running statistics, such as batch norm, call model.eval() first."
            )
        return result
    except BaseException:
        for tensor, values, node in changed():
            tensor._storage, tensor._node = values, node
        raise
    finally:
        _journal.reset(token)
