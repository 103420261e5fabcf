"""The verdict at one point: confirmed, undecidable, or a mismatch that no kink or rounding explains."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.graph import Node
from minigrad.autograd.tensor import Tensor
from minigrad.testing.point import Point

# Each input is probed along at most this many directions. A larger one's elements share them.
_PROBES = 12


@dataclass
class Mismatch(Exception):
    point: Point
    position: int
    element: tuple[int, ...]
    expected: float
    found: float


class Comparison:
    """Compares autograd with finite differences. Raises Mismatch, or notes which inputs were confirmed."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.found = point.dense_autograd()
        self.confirmed: set[int] = set()
        self.at_kink = False

    def run(self, look_beside: bool = True) -> Comparison:
        if self._all_finite():
            for position, x in enumerate(self.point.inputs):
                elements = self.point.random().permutation(x.size)
                for group in np.array_split(elements, _PROBES):
                    if group.size and not self.at_kink:
                        self._probe(position, group)
        if self.at_kink and look_beside:
            for neighbour in self.point.neighbours(1e-2, pairs=1):
                if _defined(neighbour):
                    self.confirmed |= Comparison(neighbour).run(look_beside=False).confirmed
        return self

    def _all_finite(self) -> bool:
        """A kink too must have a finite gradient. Only a pole or the edge of the domain need not."""
        for position, g in enumerate(self.found):
            if not np.isfinite(g).all():
                if _has_bounded_slopes(self.point):
                    index = int(np.flatnonzero(~np.isfinite(g))[0])
                    slope = self.point.slope(position, _direction(g, [index]), 1e-6)
                    raise self._mismatch(position, index, slope)
                return False
        return True

    def _probe(self, position: int, group: Array) -> None:
        point, x = self.point, self.point.inputs[position]
        direction = _direction(x, group)
        found = float(np.vdot(self.found[position], direction))
        sizes = abs(x.reshape(-1)[group])
        size = max(float(sizes.max()), 1.0)
        for step in (1e-6 * size, 1e-3 * size):
            gap = abs(point.slope(position, direction, step) - found)
            if gap <= 2e-5 * abs(found):
                self.confirmed.add(position)
                return
            if not gap <= point.noise / step:
                break
        else:  # Both are lost in rounding. If that is tiny, the gradient is confirmed to be 0.
            self.confirmed |= {position} if point.noise / step < 1e-8 else set()
            return

        if self._is_kink:
            self.at_kink = True
            return
        estimate = point.careful_slope(position, direction, (float(np.min(sizes[sizes > 0], initial=1)), size))
        if estimate is None:
            return
        slope, error = estimate
        start = sum(g.size for g in self.found[:position])
        if abs(slope - found) <= error + 10 * self._spread[start + group].sum():
            self.confirmed |= {position} if error < 1e-4 * abs(slope) else set()
        elif self._jumps(np.ptp(_gradients_around(point, 1e-9, pairs=16), axis=0)):
            self.at_kink = True  # Where many values tie, a few neighbours can all fall on the same piece.
        elif len(group) == 1:
            raise self._mismatch(position, int(group[0]), slope)
        else:
            for half in np.array_split(group, 2):
                self._probe(position, half)

    @functools.cached_property
    def _spread(self) -> Array:
        """How much each element of autograd's gradient varies right around the point."""
        return np.ptp(_gradients_around(self.point, 1e-9), axis=0)

    @functools.cached_property
    def _is_kink(self) -> bool:
        """Whether the gradient jumps here, or that of any one op does: kinks can cancel each other out."""
        return self._jumps(self._spread) or any(_op_has_kink(node) for node in self.point.nodes() if node.op.saves)

    def _jumps(self, spread: Array) -> bool:
        return not np.max(spread) <= 1e-4 * max(np.max(abs(g), initial=0) for g in self.found) + 1e-7

    def _mismatch(self, position: int, index: int, expected: float) -> Mismatch:
        g = self.found[position]
        element = tuple(map(int, np.unravel_index(index, g.shape)))
        return Mismatch(self.point, position, element, expected, float(g[element]))


def _direction(like: Array, group: Any) -> Array:
    """1 at a single element. Several get unequal weights, so that their errors do not cancel."""
    direction = np.zeros(like.size)
    direction[group] = np.cos(2.4 * np.arange(len(group))) if len(group) > 1 else 1
    return direction.reshape(like.shape)


def _defined(point: Point) -> bool:
    try:
        return bool(np.isfinite(point.centre).all()) and point.centre.shape == point.upstream.shape
    except Exception:
        return False


def _has_bounded_slopes(point: Point) -> bool:
    def steepest(distance: float) -> float:
        rises = [
            np.max(abs(p.centre - point.centre)) if _defined(p) else np.inf for p in point.neighbours(distance, 12)
        ]
        return float(np.max(rises)) / distance

    far, near = steepest(1e-5), steepest(1e-7)
    return near <= 1.2 * far + 1e-6 < 1e100


def _gradients_around(point: Point, distance: float, pairs: int = 3) -> Array:
    """One row for each neighbour, and NaN for one outside the domain."""
    undefined = np.full(sum(x.size for x in point.inputs), np.nan)
    neighbours = point.neighbours(distance, pairs)
    return np.array([np.concatenate(p.dense_autograd(), None) if _defined(p) else undefined for p in neighbours])


def _op_has_kink(node: Node) -> bool:
    moving = [i for i, parent in enumerate(node.parents) if parent is not None]

    def op_alone(*tensors: Tensor) -> Tensor:
        arguments = dict(enumerate(node.inputs)) | dict(zip(moving, tensors))
        return node.op(*arguments.values(), **node.settings)  # type: ignore[no-any-return]

    upstream = np.random.default_rng(0).uniform(1, 2, node.out.shape)
    around = _gradients_around(Point(op_alone, [node.inputs[i] for i in moving], upstream, 0), 1e-9, pairs=1)
    return not np.max(np.ptp(around, axis=0), initial=0) <= 1e-3 * np.max(abs(around), initial=1e-2)


def compare_with_oracle(point: Point, expected: list[Array]) -> set[int]:
    """Compare with a formula for the gradient of the output's sum. Returns the inputs that were confirmed."""
    scale = -1.5  # Not 1, so that a rule that ignores its upstream gradient shows.
    original, point = point, replace(point, upstream=np.full(point.upstream.shape, scale))
    confirmed = set()
    for position, (found, wanted) in enumerate(zip(point.dense_autograd(), expected)):
        found, known = found / scale, np.isfinite(wanted)
        tolerance = 1e-6 * abs(wanted) + 1e-12 * np.max(abs(wanted), initial=1e-2, where=known)
        wrong = known & ~(abs(found - wanted) <= tolerance)
        if wrong.any():
            element = tuple(np.argwhere(wrong)[0].tolist())
            raise Mismatch(point, position, element, float(wanted[element] * scale), float(found[element] * scale))
        confirmed |= {position} if known.any() else set()
    try:
        Comparison(point).run()
    except Mismatch:  # The formula is not the slope, on purpose: a straight-through gradient, say.
        return confirmed
    Comparison(original).run()  # A formula for the sum cannot see a rule that mixes up its upstream gradient.
    return confirmed


def promotions(point: Point) -> Iterator[str]:
    """Ops that turn float32 into float64. The engine casts gradients back, so this calls the rules itself."""
    try:
        nodes = replace(point, inputs=[x.astype(np.float32) for x in point.inputs]).nodes()
    except Exception:
        return
    for node in nodes:
        op, arrays = node.op, [x for x in node.inputs if hasattr(x, "dtype")]
        if any(x.dtype != np.float32 and x.dtype != np.bool_ for x in arrays) and node.out.dtype != np.float32:
            continue
        if node.out.dtype != np.float32:
            yield from () if op.built_in else [f"{op.name} returns {node.out.dtype} for float32 inputs"]
            continue
        for position, (share, parent) in enumerate(zip(_raw_shares(node), node.parents)):
            dtype = getattr(getattr(share, "values", share), "dtype", None)
            if parent and dtype is not None and dtype == np.float64:
                yield f"the rule for input {position} of {op.name} returns float64 for float32 inputs"


def _raw_shares(node: Node) -> Any:
    arguments = (np.ones(node.out.shape, node.out.dtype), node.out, *node.inputs)
    if node.op.joint_rule:
        return node.op.joint_rule(*arguments, **node.settings)
    return [parent and rule and rule(*arguments, **node.settings) for parent, rule in zip(node.parents, node.op.rules)]


def numeric_gradient(point: Point, position: int) -> Array:
    """Plain central differences for one whole input, to look for a pattern in."""
    x = point.inputs[position]
    steps = 1e-6 * np.maximum(abs(x), 1).reshape(-1)
    slopes = [point.slope(position, _direction(x, [i]), step) if i < 500 else math.nan for i, step in enumerate(steps)]
    return np.reshape(slopes, x.shape)
