"""A function at one input, with one upstream gradient: its slopes by autograd and by finite differences."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.gradients import gradients, gradients_or_zeros, graph_of
from minigrad.autograd.graph import Node, backpropagate
from minigrad.autograd.mode import grad_mode, grad_on
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.errors import NonFiniteError
from minigrad.ops import plain
from minigrad.ops.operand import Unsaved
from minigrad.ops.outputs import Outputs

TensorFunction: TypeAlias = Callable[..., Tensor]

_ROUNDING = 8 * float(np.finfo(float).eps)


@dataclass(frozen=True)
class Point:
    function: TensorFunction
    inputs: Sequence[Array]
    upstream: Array
    seed: int
    rtol: float = 0.0

    def value(self) -> Array:
        with grad_mode(False):
            return plain(self.function(*map(wrap, self.inputs)))

    def recorded(self) -> tuple[Tensor, list[Tensor]]:
        leaves = [Tensor(wrap(x), requires_grad=True) for x in self.inputs]
        with grad_mode(True):
            return self.function(*leaves), leaves

    def autograd(self, before_backward: Callable[[], None] = lambda: None) -> list[Array | None]:
        """The gradient for each input, or None where none arrives."""
        out, leaves = self.recorded()
        before_backward()
        if not out.requires_grad:
            return [None] * len(leaves)
        try:
            found = gradients([out], leaves, [self.upstream], retain=False, create_graph=False)
        except NonFiniteError:
            return [np.full(x.shape, np.nan) for x in self.inputs]
        return [None if g is None else g.numpy() for g in found]

    def dense_autograd(self, before_backward: Callable[[], None] = lambda: None) -> list[Array]:
        return [np.zeros(x.shape) if g is None else g for g, x in zip(self.autograd(before_backward), self.inputs)]

    def nodes(self) -> list[Node]:
        """The recorded ops, ending with the output's."""
        return [node for node in graph_of(self.recorded()[0]) if node.parents]

    def differentiated(self) -> Point:
        """The point for the next order. Its function is this gradient, of the inputs and the upstream."""

        def gradient(*arguments: Tensor) -> Tensor:
            *inputs, upstream = arguments
            create_graph = grad_on.get()
            with grad_mode(True):
                variables = [x.copy() if x.requires_grad else Tensor(x, requires_grad=True) for x in inputs]
                out = self.function(*variables)
            parts: Array = gradients_or_zeros([out], variables, [upstream], create_graph)
            return np.concatenate(parts, axis=None)  # type: ignore[return-value]

        upstream = self.random().standard_normal(sum(x.size for x in self.inputs))
        return Point(gradient, [*self.inputs, self.upstream], upstream, self.seed + 1, self.rtol)

    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1])

    def neighbours(self, distance: float, pairs: int) -> list[Point]:
        """Points on opposite sides of this one, in directions that depend only on the seed."""
        rng, found = self.random(), []
        for _ in range(pairs):
            sizes = [abs(x) + (x == 0) for x in self.inputs]
            moves = [size * rng.uniform(0.2, 1, size.shape) * rng.choice([-1, 1], size.shape) for size in sizes]
            for side in (distance, -distance):
                found.append(replace(self, inputs=[np.asarray(x + side * m) for x, m in zip(self.inputs, moves)]))
        return found

    # Finite differences.

    @functools.cached_property
    def centre(self) -> Array:
        return self.value()

    @functools.cached_property
    def noise(self) -> float:
        """A bound on the rounding error in `rise`, allowing for cancellation inside the function."""
        rng = self.random()
        try:
            ordinary = replace(self, inputs=[np.asarray(rng.uniform(0.3, 0.9, x.shape)) for x in self.inputs])
            typical = np.max(abs(ordinary.value()))
        except Exception:
            typical = 1.0
        # A function that is tiny everywhere is not thereby noisy.
        inside = (typical if 1e-13 < typical < 1 else 1.0) * max(1.0, *(np.max(abs(x), initial=0) for x in self.inputs))
        return float(_ROUNDING * (np.sum(abs(self.upstream) * (abs(self.centre) + inside)) + self._carried_rounding()))

    def _carried_rounding(self) -> float:
        """Every intermediate result is rounded too, and its gradient says how much of that reaches the output."""
        nodes = self.nodes()
        passed = backpropagate([(nodes[-1], self.upstream)], set(nodes)) if nodes else ()
        arrays = [(g, node.out) for node, g in passed if type(node.out) not in (Unsaved, Outputs)]
        return sum(float(np.nansum(abs(g * out))) for g, out in arrays)

    def rise(self, position: int, move: Array) -> float:
        """How much `sum(upstream * function)` changes when one input moves. NaN outside the domain."""
        inputs = list(self.inputs)
        inputs[position] = np.asarray(inputs[position] + move)
        try:
            with grad_mode(False):
                moved = plain(self.function(*map(wrap, inputs)))
        except Exception:
            return math.nan
        return float(np.vdot(self.upstream, moved - self.centre)) if moved.shape == self.centre.shape else math.nan

    def slope(self, position: int, direction: Array, step: float) -> float:
        return (self.rise(position, step * direction) - self.rise(position, -step * direction)) / (2 * step)

    def careful_slope(self, position: int, direction: Array, sizes: tuple[float, float]) -> tuple[float, float] | None:
        """(slope, error bound) from steps of many lengths, or None if they do not tell one story."""
        steps = [2.0 ** round(math.log2(sizes[1] / 64))]
        while steps[-1] > max(sizes[0] * 1e-8, 1e-20):
            steps.append(steps[-1] / 4)
        h = np.array(steps)[:, None]
        sides = np.array([[self.rise(position, side * direction) / side for side in (step, -step)] for step in steps])
        sides = (4 * sides[1:] - sides[:-1]) / 3  # Cancels the curvature's share of each one-sided slope.
        slopes = sides[1:].mean(1)
        doubts = abs(sides[1:] - sides[:-1]).sum(1) + abs(sides[1:, 0] - sides[1:, 1])
        noises = 4 * self.noise / h[2:, 0]
        errors = 10 * doubts + noises + 1e-5 * abs(slopes)
        usable = np.flatnonzero(np.isfinite(errors))
        if len(usable) < 3 or np.max((slopes - errors)[usable]) > np.min((slopes + errors)[usable]):
            return None
        best = usable[np.argmin(errors[usable])]
        converged = doubts[best] <= 1e-3 * abs(slopes[best]) + 10 * noises[best]
        # From afar a staircase looks like a ramp. Only the short steps see its jumps.
        is_rough = (doubts[best:] > 100 * noises[best:] + 0.1 * abs(slopes[best]) + errors[best]).any()
        return (float(slopes[best]), float(errors[best])) if converged and not is_rough else None
