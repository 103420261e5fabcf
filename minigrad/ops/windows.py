"""Sliding windows, for convolution and pooling. Unfolding and folding are each other's gradient.

Patches have the batch axis last. Every copy then moves long unbroken runs of memory, however small the images.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.ops.elementwise import keep
from minigrad.ops.linalg import product
from minigrad.ops.op import op
from minigrad.ops.operand import plain
from minigrad.ops.shape import broadcast_to
from minigrad.ops.sums import total


class Window(NamedTuple):
    """A kernel's size and its steps, with one number for each spatial axis."""

    size: Shape
    stride: Shape
    dilation: Shape

    def positions(self, lengths: Shape) -> Shape:
        """How many places the window fits in along each axis."""
        return tuple([(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(lengths, *self)])


def _windows(images: Array, window: Window) -> Array:
    """A view (channels, *kernel, *positions, batch) of C-ordered images (channels, *lengths, batch)."""
    shape, strides = _layout(images.shape, images.strides, window)
    return np.ndarray(shape, images.dtype, images, 0, strides)


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, strides: Shape, window: Window) -> tuple[Shape, Shape]:
    steps = [n * step for n, step in zip(window.dilation + window.stride, strides[1:-1] * 2)]
    return (shape[0], *window.size, *window.positions(shape[1:-1]), shape[-1]), (strides[0], *steps, strides[-1])


def _batch_last(x: Array) -> Array:
    return x.transpose((*range(1, x.ndim), 0))


def _batch_first(x: Array) -> Array:
    return x.transpose((x.ndim - 1, *range(x.ndim - 1)))


@op
def unfold(x: Array, *, window: Window) -> Array:
    """From (batch, channels, *lengths) to (channels, taps, *positions, batch)."""
    view = _windows(np.ascontiguousarray(_batch_last(x)), window)
    return view.copy().reshape(len(view), math.prod(window.size), *view.shape[x.ndim - 1 :])


@op
def fold(patches: Array, *, window: Window, lengths: Shape) -> Array:
    """Add every patch back onto the place that `unfold` took it from."""
    patches, images = np.asarray(patches), np.zeros((len(patches), *lengths, patches.shape[-1]), patches.dtype)
    view = _windows(images, window)
    for tap, index in enumerate(itertools.product(*map(range, window.size))):
        place = view[:, *index]
        place += patches[:, tap]
    return _batch_first(images)


unfold.defvjp(lambda g, out, x, *, window: fold(g, window=window, lengths=x.shape[2:]))
fold.defvjp(lambda g, out, patches, *, window, lengths: unfold(g, window=window))


# The ops below combine each patch into one number, and give (batch, channels, *positions).


def _matrices(x: Array, groups: int, leading: int = 1) -> Array:
    """A matrix for each group of channels, with the first few axes as its rows."""
    shape = math.prod(x.shape[:leading]) // groups, math.prod(x.shape[leading:])
    return x.reshape(shape if groups == 1 else (groups, *shape))


@op
def filtered(patches: Array, weight: Array, bias: Array, *, groups: int) -> Array:
    out = _matrices(product(_matrices(weight, groups), _matrices(patches, groups, 2)), 1, 1 + (groups > 1))
    if bias is not None:
        out = out + bias[:, None]
    return _batch_first(out.reshape((len(weight), *patches.shape[2:])))


def _filtered_patches_rule(g: Array, out: Array, patches: Array, weight: Array, bias: Array, *, groups: int) -> Array:
    return product(_matrices(weight, groups).mT, _matrices(_batch_last(g), groups)).reshape(patches.shape)


def _filtered_weight_rule(g: Array, out: Array, patches: Array, weight: Array, bias: Array, *, groups: int) -> Array:
    return product(_matrices(_batch_last(g), groups), _matrices(patches, groups, 2).mT).reshape(weight.shape)


filtered.defvjp(
    _filtered_patches_rule,
    _filtered_weight_rule,
    lambda g, out, patches, weight, bias, *, groups: total(g, (0, *range(2, g.ndim))),
)


@op
def mean_tap(patches: Array) -> Array:
    return _batch_first(np.add.reduce(patches, 1) / patches.shape[1])


mean_tap.defvjp(lambda g, out, patches: broadcast_to(_batch_last(g / patches.shape[1])[:, None], shape=patches.shape))


@op
def best_tap(patches: Array, is_padding: Array) -> Array:
    """The maximum of each patch. As in PyTorch, the first of several equal maxima gets the gradient."""
    return _batch_first(np.maximum.reduce(patches, 1))


def _best_tap_rule(g: Array, out: Array, patches: Array, is_padding: Array) -> Array:
    taps = patches.shape[1]
    ranks = np.arange(taps, 0, -1, dtype=np.min_scalar_type(taps)).reshape((taps,) + (1,) * (patches.ndim - 2))
    is_best = plain(patches) == _batch_last(plain(out))[:, None]
    if is_padding is not None:  # Padding is -inf, and so can tie with a real -inf.
        is_best = is_best & ~plain(is_padding)
    return keep(_batch_last(g)[:, None], np.maximum.reduce(is_best * ranks, 1, keepdims=True) == ranks)


best_tap.defvjp(_best_tap_rule, None)
