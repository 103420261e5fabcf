"""np.fft. Each transform is linear, so its rule is the transposed transform. The rest are made of the first four."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import Array, Function
from minigrad.errors import SettingError, ShapeError
from minigrad.ops.assemble import pad
from minigrad.ops.op import Op, op
from minigrad.ops.registry import implements, register
from minigrad.ops.shape import along

_INVERSE_NORM = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(g: Array, x: Array, axis: int) -> Array:
    """A transform of another length crops its input or pads it with zeros. This does the opposite to the gradient."""
    axis, missing = normalize_axis_index(axis, x.ndim), x.shape[axis] - g.shape[axis]
    if missing <= 0:
        return g[along(axis, x.ndim, slice(x.shape[axis]))] if missing else g
    return pad(g, widths=tuple((0, missing * (i == axis)) for i in range(x.ndim)), value=0)


def _transform(function: Function, transposed: Function) -> Op:
    def forward(x: Array, *, n: int | None, axis: int, norm: str | None) -> Array:
        return function(x, n, axis, norm)

    def rule(g: Array, out: Array, x: Array, *, n: int | None, axis: int, norm: str | None) -> Array:
        length = out.shape[axis] if function is np.fft.irfft else n or x.shape[axis]
        return _resized(transposed(g, length, axis, norm), x, axis)

    forward.__name__ = function.__name__
    declared = op(complex=True)(forward)
    declared.defvjp(rule)
    register(function, lambda a, n=None, axis=-1, norm=None: declared(a, n=n, axis=axis, norm=norm))
    return declared


def _irfft_transposed(g: Array, n: int, axis: int, norm: Any) -> Array:
    return np.fft.ihfft(g, n, axis, norm) * _copies(g, n, axis)


def _rfft_transposed(g: Array, n: int, axis: int, norm: Any) -> Array:
    return np.fft.hfft(g * (1 / _copies(g, n, axis)), n, axis, norm)


def _copies(g: Array, n: int, axis: int) -> Array:
    """Each frequency stands for its mirror image too, unless it is its own."""
    copies = np.where(2 * np.arange(n // 2 + 1) % n, 2, 1).astype(g.dtype)
    return copies.reshape(-1, *[1] * (g.ndim - 1 - axis % g.ndim))


_transform(np.fft.fft, np.fft.fft)
_transform(np.fft.ifft, np.fft.ifft)
_transform(np.fft.rfft, _rfft_transposed)
_transform(np.fft.irfft, _irfft_transposed)


def _inverse_norm(norm: str | None) -> Any:
    if norm not in _INVERSE_NORM:
        raise SettingError(f'norm must be "backward", "ortho" or "forward", but it is {norm!r}.')
    return _INVERSE_NORM[norm]


@implements(np.fft.hfft)
def _hfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return np.fft.irfft(np.conjugate(a), n, axis, _inverse_norm(norm))


@implements(np.fft.ihfft)
def _ihfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return np.conjugate(np.fft.rfft(a, n, axis, _inverse_norm(norm)))


def _on_several_axes(on_last: Function, on_others: Function, default_axes: Any) -> Function:
    def transform(a: Array, s: Any = None, axes: Any = default_axes, norm: str | None = None) -> Array:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        if s is not None and len(s) != len(axes):
            raise ShapeError(f"s has {len(s)} lengths, but there are {len(axes)} axes. Give one for each.")
        lengths = [None] * len(axes) if s is None else [a.shape[i] if n == -1 else n for n, i in zip(s, axes)]
        steps = list(zip([on_others] * (len(axes) - 1) + [on_last], lengths, axes))
        for function, n, axis in steps if on_last is np.fft.irfft else steps[::-1]:  # Values are real only at one end.
            a = function(a, n, axis, norm)
        return a

    return transform


for _name, _on_others in {"fft": np.fft.fft, "ifft": np.fft.ifft, "rfft": np.fft.fft, "irfft": np.fft.ifft}.items():
    register(getattr(np.fft, f"{_name}2"), _on_several_axes(getattr(np.fft, _name), _on_others, (-2, -1)))
    register(getattr(np.fft, f"{_name}n"), _on_several_axes(getattr(np.fft, _name), _on_others, None))


def _shifted_by_half(direction: int) -> Function:
    def shift(x: Array, axes: Any = None) -> Array:
        axes = tuple(range(x.ndim) if axes is None else np.atleast_1d(axes).tolist())
        return np.roll(x, tuple([direction * (x.shape[axis] // 2) for axis in axes]), axes)

    return shift


register(np.fft.fftshift, _shifted_by_half(1))
register(np.fft.ifftshift, _shifted_by_half(-1))
