"""Ops with several outputs. A node has one, so they pass through the graph as a bundle, and are picked from that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, Function
from minigrad.ops.index import Index, SparseGradientSum, setitem
from minigrad.ops.op import Op, op
from minigrad.ops.operand import plain
from minigrad.ops.stand_in import StandIn


class Outputs(StandIn):
    """An op's results by position, or the gradients of those that have one."""

    shape, ndim = (), 0

    def __init__(self, parts: dict[int, Array], dtype: Any = None, reads: Sequence[tuple[int, Index]] = ()) -> None:
        self.reads = reads  # For gradients: each output's position, with an index at which it was read.
        self.parts, self.size = parts, max([part.size for part in parts.values()], default=0)
        inexact = [part.dtype for part in parts.values() if part.dtype.kind in "fc"]
        self.dtype = dtype or np.result_type(*inexact or [float])

    def __add__(self, other: Outputs) -> Outputs:
        both = {key: self.parts[key] + other.parts[key] for key in self.parts.keys() & other.parts.keys()}
        return Outputs(self.parts | other.parts | both, self.dtype, [*self.reads, *other.reads])

    def used(self, position: int, out: Array) -> Array:
        """Which elements of an output were read. A gradient of 0 does not tell, as it may be 0 only at this point."""
        is_used = np.zeros(out.shape, bool)
        for index in [index for each, index in self.reads if each == position]:
            is_used = setitem(is_used, True, index=index)
        return is_used

    def gathered(self, share: Any, value: Array) -> Any:
        for part in self.parts.values():
            share = part.gathered(share, value) if isinstance(part, StandIn) else share
        return share


def parts_of(value: Array) -> list[Array]:
    """The arrays in what a node holds, or in its gradient."""
    return list(map(plain, value.parts.values())) if type(value) is Outputs else [plain(value)]


@op(complex=True, saves=False)
def output(outputs: Outputs, *, position: int) -> Array:
    return outputs.parts[position]


def _output_rule(g: Array, out: Array, outputs: Outputs, *, position: int) -> Outputs:
    indices = [piece.index for piece in g.pieces] if type(g) is SparseGradientSum and g.others is None else [(...,)]
    whole = g.put_together() if type(g) is SparseGradientSum else g
    return Outputs({position: whole}, outputs.dtype, [(position, index) for index in indices])


output.defvjp(_output_rule)


class Bundling(Op):
    """Stands for an op in one call whose results are known, and gives those as a bundle."""

    def __init__(self, several: Op, results: tuple[Array, ...]) -> None:
        unclaimed = [Outputs(dict(enumerate(results)))]  # Not kept, so that a backward pass can free them.
        vars(self).update(vars(several), forward=lambda *args, **settings: unclaimed.pop(), views=False, saves=True)
        self.several = several
        self.rules = tuple(rule and functools.partial(_on_tuples, rule, several.built_in) for rule in several.rules)
        self.joint_rule = several.joint_rule and functools.partial(_on_tuples, several.joint_rule, several.built_in)


def unbundled(bundle: Array) -> tuple[Array, ...]:
    return tuple([output(bundle, position=position) for position in plain(bundle).parts])


def _on_tuples(rule: Function, is_ours: bool, g: Outputs, bundle: Array, /, *inputs: Array, **settings: Any) -> Any:
    """A user's rule gets zeros for an output that no gradient has reached. Ours get the bundle, as some must know."""
    out = unbundled(bundle)
    if is_ours:
        return rule(g, out, *inputs, **settings)
    zeros = [np.zeros(part.shape, part.dtype) for part in out]
    return rule(tuple([g.parts.get(i, each) for i, each in enumerate(zeros)]), out, *inputs, **settings)
