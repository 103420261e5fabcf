"""Sliding windows, for convolution and pooling. Unfolding and folding are each other's gradient.

The batch axis comes last here. Every copy then moves long unbroken runs of memory, however small the images.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.ops.elementwise import keep
from minigrad.ops.op import op, plain


class Window(NamedTuple):
    """A kernel's size and its steps, with one number for each spatial axis."""

    size: Shape
    stride: Shape
    dilation: Shape

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def positions(self, lengths: Shape) -> Shape:
        """How many places the window fits in along each axis."""
        return tuple((n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(lengths, *self))

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def taps(self, lengths: Shape) -> list[tuple[slice, ...]]:
        """For each element of the kernel, the index of the input elements that it meets."""
        per_axis = [
            [slice(tap * d, tap * d + (n - 1) * s + 1, s) for tap in range(k)]
            for n, k, s, d in zip(self.positions(lengths), *self)
        ]
        return list(itertools.product([slice(None)], *per_axis))


@op
def unfold(x: Array, *, window: Window) -> Array:
    """From (channels, *lengths, batch) to (channels, taps, *positions, batch)."""
    lengths = x.shape[1:-1]
    x, taps = np.ascontiguousarray(x), window.taps(lengths)
    patches = np.empty((len(x), len(taps), *window.positions(lengths), x.shape[-1]), x.dtype)
    for tap, index in enumerate(taps):
        patches[:, tap] = x[index]
    return patches


@op
def fold(patches: Array, *, window: Window, lengths: Shape) -> Array:
    """Add every patch back onto the place that `unfold` took it from."""
    total = np.zeros((len(patches), *lengths, patches.shape[-1]), patches.dtype)
    for tap, index in enumerate(window.taps(lengths)):
        total[index] += patches[:, tap]
    return total


unfold.defvjp(lambda g, out, x, *, window: fold(g, window=window, lengths=x.shape[1:-1]))
fold.defvjp(lambda g, out, patches, *, window, lengths: unfold(g, window=window))


@op
def best_tap(patches: Array) -> Array:
    """The maximum of each patch. As in PyTorch, the first of several equal maxima gets the gradient."""
    return np.maximum.reduce(patches, 1)


def _first_only(hits: Array) -> Array:
    firsts, seen = [hits[:, :1]], hits[:, :1]
    for tap in range(1, hits.shape[1]):
        firsts.append(hits[:, tap : tap + 1] > seen)
        seen = seen | firsts[-1]
    return np.concatenate(firsts, 1)


best_tap.defvjp(lambda g, out, patches: keep(g[:, None], _first_only(plain(patches) == plain(out)[:, None])))
