"""Sliding windows, for convolution and pooling. Unfolding and folding are each other's gradient.

Patches have the batch axis last. Every copy then moves long unbroken runs of memory, however small the images.
"""

import functools
import math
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


@functools.lru_cache(maxsize=256)
def positions(window: Window, lengths: Shape) -> Shape:
    """How many places the window fits in along each axis."""
    return tuple((n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(lengths, *window))


def _windows(images: Array, window: Window) -> Array:
    """A view (channels, *kernel, *positions, batch) of C-ordered images (channels, *lengths, batch)."""
    channel, *steps, example = images.strides
    shape = (len(images), *window.size, *positions(window, images.shape[1:-1]), images.shape[-1])
    strides = [n * step for n, step in zip(window.dilation + window.stride, steps * 2)]
    return np.ndarray(shape, images.dtype, images, 0, (channel, *strides, example))


@op
def unfold(x: Array, *, window: Window) -> Array:
    """From (batch, channels, *lengths) to (channels, taps, *positions, batch)."""
    view = _windows(np.ascontiguousarray(x.transpose((*range(1, x.ndim), 0))), window)
    return view.copy().reshape(len(view), math.prod(window.size), *view.shape[x.ndim - 1 :])


@op
def fold(patches: Array, *, window: Window, lengths: Shape) -> Array:
    """Add every patch back onto the place that `unfold` took it from."""
    patches, images = np.asarray(patches), np.zeros((len(patches), *lengths, patches.shape[-1]), patches.dtype)
    view = _windows(images, window)
    if window.size == window.stride and max(window.dilation) == 1:  # The windows do not overlap.
        view[...] = patches.reshape(view.shape)
    else:
        for tap, index in enumerate(np.ndindex(window.size)):
            place = view[:, *index]
            place += patches[:, tap]
    return images.transpose(-1, *range(images.ndim - 1))


unfold.defvjp(lambda g, out, x, *, window: fold(g, window=window, lengths=x.shape[2:]))
fold.defvjp(lambda g, out, patches, *, window, lengths: unfold(g, window=window))


@op
def best_tap(patches: Array) -> Array:
    """The maximum of each patch. As in PyTorch, the first of several equal maxima gets the gradient."""
    return np.maximum.reduce(patches, 1)


def _best_tap_rule(g: Array, out: Array, patches: Array) -> Array:
    taps = patches.shape[1]
    ranks = np.arange(taps, 0, -1, dtype=np.min_scalar_type(taps)).reshape((taps,) + (1,) * (patches.ndim - 2))
    winner = np.maximum.reduce((plain(patches) == plain(out)[:, None]) * ranks, 1, keepdims=True)
    return keep(g[:, None], winner == ranks)


best_tap.defvjp(_best_tap_rule)
