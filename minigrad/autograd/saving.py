"""What a graph holds on to: copies of what could change, no values that go unread, and little once it is used."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from minigrad import tree
from minigrad.arrays import Array, Settings, read_only
from minigrad.autograd import diagnose
from minigrad.autograd.graph import Node, Rejoin, backpropagate
from minigrad.ops.operand import Operand, Unsaved, owned, plain
from minigrad.ops.outputs import Outputs
from minigrad.ops.stand_in import StandIn

# Types whose values cannot change, and so need no copy. A stand-in gives the type it stands for as its __class__.
UNCHANGING = frozenset([float, int, bool, np.float32, np.float64, str, slice, type(None), type(Ellipsis)])

# Arrays of this size cost less than the node that holds them, so they stay. A graph can then be read after backward.
SMALL = 16
_FREED = (ndarray, Outputs)
# Up to this size, letting go of an array early takes more time than its memory is worth.
_WORTH_DROPPING = 1024


def constant(value: Any, args: Sequence[Any]) -> Array:
    """A copy of an argument that is no Tensor. As in NumPy, a Python complex takes the precision of the others."""
    if type(value) is not complex:
        return owned(value)
    return np.result_type(value, *[arg.dtype for arg in args if hasattr(arg, "dtype")]).type(value)


def keep_only_shapes(node: Node) -> None:
    """Without this, a loop that assigns into an array n times would keep all n versions of it."""
    if type(node.out) is ndarray and node.out.size > _WORTH_DROPPING:
        node.out = Unsaved(node.out)
    for position, value in enumerate(node.inputs):
        if type(value) is ndarray and value.size > _WORTH_DROPPING and _is_a_result(node.parents[position]):
            node.inputs[position] = Unsaved(value)


def _is_a_result(parent: Node | None) -> bool:
    return parent is not None and bool(parent.parents)


def backward_pass(
    seeds: Sequence[tuple[Node, Array]],
    retain: bool,
    wanted: Collection[Node] | None = None,
    within: set[Node] | None = None,
    rejoin: Rejoin | None = None,
) -> tuple[dict[Node, Array], list[tuple[Node, Array]]]:
    """The gradients of the wanted nodes, or else of those that keep a `.grad`. And what to `free` if all goes well."""
    found, passed = {}, []
    for node, g in backpropagate(seeds, within, rejoin):
        if node.keeps_grad if wanted is None else node in wanted:
            found[node] = g
        if node.parents and not (retain or node.is_freed) and (within is None or not within.isdisjoint(node.parents)):
            passed.append((node, (g if rejoin is None else plain(g)) if node.out.size <= SMALL else None))
    return found, passed


def free(passed: Iterable[tuple[Node, Array]]) -> None:
    """Replace each large array of these nodes by its shape. A node comes with its gradient if that is small."""
    for node, g in passed:
        node.is_freed, node.settings = True, {}
        if g is None:
            node.out = node.out.shape
        elif not node.keeps_grad:
            node.grad = g
        inputs = node.inputs
        for position, value in enumerate(inputs):
            if type(value) in _FREED and value.size > SMALL:
                inputs[position] = value.shape


def copied(settings: Settings) -> Settings:
    """Settings are saved for backward too, so index arrays and lists among them are copied like any other input."""
    for value in settings.values():
        if type(value) not in UNCHANGING and not _is_unchanging_tuple(value):
            return tree.mapped(_copied_setting, settings)  # type: ignore[no-any-return]
    return settings


def _is_unchanging_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and (
        UNCHANGING.issuperset(map(type, value)) or all(map(_is_unchanging_tuple, value))
    )


def _copied_setting(setting: Any) -> Any:
    if type(setting) in UNCHANGING:
        return setting
    if isinstance(setting, Operand):
        if setting._is_recorded():  # type: ignore[attr-defined]
            raise diagnose.dropped_graph("Passing it to an op by keyword, as a setting,")
        return read_only(plain(setting))
    if isinstance(setting, StandIn):
        return setting.snapshot() if isinstance(setting, ndarray) else setting
    return setting.copy() if isinstance(setting, ndarray | dict) or hasattr(type(setting), "iloc") else setting
