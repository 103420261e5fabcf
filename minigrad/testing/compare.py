"""The verdict at one point: confirmed, undecidable, or a mismatch that no kink or rounding explains."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.graph import Node
from minigrad.autograd.tensor import Tensor
from minigrad.ops.outputs import Outputs
from minigrad.testing.calls import as_real_call, waves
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
    is_from_oracle: bool = False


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
                if defined(neighbour):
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
        allowed = point.rtol * max(abs(found), np.max(abs(self.found[position])))
        for step in (1e-6 * size, 1e-3 * size):
            gap = abs(point.slope(position, direction, step) - found)
            if gap <= 2e-5 * abs(found) + allowed:
                self.confirmed.add(position)
                return
            if not gap <= point.noise / step and not (point.rtol and step < 1e-3 * size):
                break
        else:  # Both are lost in rounding. If that is tiny, the gradient is confirmed to be 0.
            self.confirmed |= {position} if point.noise / step < 1e-8 else set()
            return

        if self.is_kink:
            self.at_kink = True
            return
        estimate = point.careful_slope(position, direction, (float(np.min(sizes[sizes > 0], initial=1)), size))
        if estimate is None:
            return
        slope, error = estimate
        start = sum(g.size for g in self.found[:position])
        if abs(slope - found) <= error + allowed + 10 * self._spread[start + group].sum():
            self.confirmed |= {position} if error < 1e-4 * abs(slope) + allowed else set()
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
    def is_kink(self) -> bool:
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
    direction[group] = waves((len(group),))
    return direction.reshape(like.shape)


def defined(point: Point) -> bool:
    try:
        return bool(np.isfinite(point.centre).all()) and point.centre.shape == point.upstream.shape
    except Exception:
        return False


def _has_bounded_slopes(point: Point) -> bool:
    def steepest(distance: float) -> float:
        rises = [np.max(abs(p.centre - point.centre)) if defined(p) else np.inf for p in point.neighbours(distance, 12)]
        return float(np.max(rises)) / distance

    far, near = steepest(1e-5), steepest(1e-7)
    return near <= 1.2 * far + 1e-6 < 1e100


def _gradients_around(point: Point, distance: float, pairs: int = 3) -> Array:
    """One row for each neighbour, and NaN for one outside the domain."""
    undefined = np.full(sum(x.size for x in point.inputs), np.nan)
    neighbours = point.neighbours(distance, pairs)
    return np.array([np.concatenate(p.dense_autograd(), None) if defined(p) else undefined for p in neighbours])


def _op_has_kink(node: Node) -> bool:
    call, args, moving = as_real_call(node)

    def op_alone(*tensors: Tensor) -> Tensor:
        return call(*(dict(enumerate(args)) | dict(zip(moving, tensors))).values())  # type: ignore[no-any-return]

    is_plain = type(node.out) is not Outputs and node.out.dtype.kind == "f"
    upstream = np.random.default_rng(0).uniform(1, 2, (node.out if is_plain else call(*args)).shape)
    around = _gradients_around(Point(op_alone, [args[i] for i in moving], upstream, 0), 1e-9, pairs=1)
    return not np.max(np.ptp(around, axis=0), initial=0) <= 1e-3 * np.max(abs(around), initial=1e-2)


def compare_with_oracle(point: Point, expected: list[Array]) -> set[int]:
    """Compare with a formula for the gradient of the output's sum. Returns the inputs that were confirmed."""
    scale = -1.5  # Not 1, so that a rule that ignores its upstream gradient shows.
    uniform = replace(point, upstream=np.full(point.upstream.shape, scale))
    for position, wanted in enumerate(expected):
        _require(uniform, position, scale * wanted)

    # A formula for the sum cannot see a rule that mixes up the elements of its upstream gradient.
    elementwise = [position for position in range(len(expected)) if _is_elementwise(point, position)]
    for position in elementwise:
        _require(point, position, point.upstream * expected[position])
    if len(elementwise) < len(expected) and any(map(np.any, expected)) and _is_the_slope(uniform):
        Comparison(point).run(look_beside=False)  # Beside this point, the formula may not be the slope.
    return {position for position, wanted in enumerate(expected) if np.isfinite(wanted).any()}


def _is_the_slope(point: Point) -> bool:
    """A straight-through gradient is not the slope, on purpose, though it can equal the slope in some places."""
    try:
        comparison = Comparison(point).run(look_beside=False)
    except Mismatch:
        return False
    return not comparison.at_kink and len(comparison.confirmed) == len(point.inputs)


def _require(point: Point, position: int, wanted: Array) -> None:
    found, known = point.dense_autograd()[position], np.isfinite(wanted)
    floor = (1e-12 + point.rtol) * np.max(abs(wanted), initial=1e-2 * np.max(abs(point.upstream)), where=known)
    wrong = known & ~(abs(found - wanted) <= 1e-6 * abs(wanted) + floor)
    if wrong.any():
        element = tuple(np.argwhere(wrong)[0].tolist())
        raise Mismatch(point, position, element, float(wanted[element]), float(found[element]), is_from_oracle=True)


def _is_elementwise(point: Point, position: int) -> bool:
    """Whether moving any one element, however far, moves the same element of the output and no other."""
    x, moves_itself = point.inputs[position], False
    if x.shape != point.centre.shape or x.size < 2:
        return False
    reach = 3 * np.max(abs(x)) + 1
    for index in point.random().permutation(x.size)[:_PROBES]:
        for distance in (reach, -reach, 0.3, -0.3):
            inputs = [*point.inputs[:position], x + distance * _direction(x, [index]), *point.inputs[position + 1 :]]
            if defined(moved := replace(point, inputs=inputs)):
                changed = np.flatnonzero(moved.centre != point.centre).tolist()
                if changed not in ([], [index]):
                    return False
                moves_itself |= bool(changed)
    return moves_itself


def numeric_gradient(point: Point, position: int) -> Array:
    """Plain central differences for one whole input, to look for a pattern in."""
    x = point.inputs[position]
    steps = 1e-6 * np.maximum(abs(x), 1).reshape(-1)
    slopes = [point.slope(position, _direction(x, [i]), step) if i < 500 else math.nan for i, step in enumerate(steps)]
    return np.reshape(slopes, x.shape)
