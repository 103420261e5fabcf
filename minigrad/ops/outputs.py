"""Ops with several outputs. A node has one, so they pass through the graph as a bundle, and are picked from that."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minigrad.arrays import Array, Function
from minigrad.ops.op import Op, op
from minigrad.ops.operand import plain
from minigrad.ops.stand_in import StandIn


class Outputs(StandIn):
    """An op's results by position, or the gradients of those that have one."""

    shape, ndim = (), 0

    def __init__(self, parts: dict[int, Array], dtype: Any = None) -> None:
        self.parts, self.size = parts, max([part.size for part in parts.values()], default=0)
        inexact = [part.dtype for part in parts.values() if part.dtype.kind in "fc"]
        self.dtype = dtype or np.result_type(*inexact or [float])

    def __add__(self, other: Outputs) -> Outputs:
        both = {key: self.parts[key] + other.parts[key] for key in self.parts.keys() & other.parts.keys()}
        return Outputs(self.parts | other.parts | both, self.dtype)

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


output.defvjp(lambda g, out, outputs, *, position: Outputs({position: g}, outputs.dtype))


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
    """For an output that no gradient has reached, a user's rule gets zeros. Ours get None, as some must know."""
    out = unbundled(bundle)
    missing = [None if is_ours else np.zeros(part.shape, part.dtype) for part in out]
    return rule(tuple([g.parts.get(i, each) for i, each in enumerate(missing)]), out, *inputs, **settings)
