"""Densities, differentiable in the point and in every parameter.

As in SciPy, a density is 0 outside its support, and NaN for a parameter that is out of range. Calling a distribution
fixes its parameters: `norm(mean, spread).logpdf(x)`.
"""

import functools
import math
from typing import Any

import numpy as np
from scipy import special

from minigrad.arrays import Array, F
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops import cast, plain
from minigrad.ops.op import op
from minigrad.ops.operand import as_operand
from minigrad.ops.stand_in import StandIn
from minigrad.scipy.linalg import solve_triangular

__all__ = ["beta", "chi2", "gamma", "multivariate_normal", "norm", "poisson", "t"]

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def _alike(*values: Array) -> list[Array]:
    """In one floating-point dtype. Python's numbers take that of the arrays."""
    operands = list(map(as_operand, values))
    dtype = np.result_type(*[getattr(each, "dtype", each) for each in operands], 1.0)
    if dtype.kind == "c":
        raise UnsupportedError("A density takes real numbers, and these are complex. Pass their real parts.")
    return [cast(each, dtype) for each in operands]


def _in_float64(formula: F) -> F:
    """For a formula whose terms grow with its parameters and then cancel. The result has the arguments' dtype."""

    @functools.wraps(formula)
    def call(self: Any, *args: Array, **options: Array) -> Array:
        given = _alike(*args, *options.values())
        wide = [cast(each, np.dtype(float)) for each in given]
        return cast(formula(self, *wide[: len(args)], **dict(zip(options, wide[len(args) :]))), given[0].dtype)

    return call  # type: ignore[return-value]


def _where(condition: Array, x: Array, otherwise: float) -> Array:
    """As np.where, and no work at all if the condition is one constant that is true."""
    return x if condition is np.True_ else np.where(condition, x, otherwise)


def _inside(z: Array, a: Array, high: float, b: Array) -> tuple[Array, Array]:
    """Whether z ** (a - 1) * (high - z) ** (b - 1) is above 0 or NaN. Elsewhere z is made harmless, with gradient 0."""
    x = plain(z)
    is_inside = ~((x < 0) | (x > high) | ((x == 0) & (plain(a) > 1)) | ((x == high) & (plain(b) > 1)))
    return is_inside, _where(is_inside, z, 0.5)


@op(broadcasts=True)
def undefined(weight: Array, argument: Array, is_nan: Array) -> Array:
    """weight * NaN where `is_nan`, and so are its derivatives. It is 0 elsewhere, and where the weight is 0."""
    return np.where(is_nan & (weight != 0), weight.dtype.type(np.nan), 0)


undefined.defvjp(
    lambda g, out, weight, argument, is_nan: undefined(g, argument, is_nan),
    lambda g, out, weight, argument, is_nan: undefined(g, argument, is_nan & (plain(weight) != 0)),
    None,
)


def _finished(value: Array, arguments: tuple[Array, ...], *positives: Array) -> Array:
    """NaN for a parameter that is not positive. A NaN gets a NaN gradient, as 0 would look like a maximum."""
    for parameter in positives:
        value = _where(np.greater(plain(parameter), 0), value, np.nan)
    if isinstance(is_nan := np.isnan(plain(value)), StandIn) or is_nan.any():
        for argument in arguments:
            if argument is not plain(argument):  # Only a Tensor can have a gradient.
                value = value + undefined(value.dtype.type(1), argument, is_nan)
    return value[()] if type(value) is np.ndarray else value


class _Distribution:
    def __call__(self, *args: Array, **options: Array) -> Any:
        return _Frozen(self, args, options)


class _Frozen:
    def __init__(self, distribution: _Distribution, args: tuple[Array, ...], options: dict[str, Array]) -> None:
        self._distribution, self._args, self._options = distribution, args, options

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._distribution, name)
        return lambda x: method(x, *self._args, **self._options)


class _Continuous(_Distribution):
    logpdf: Any

    def pdf(self, x: Array, *args: Array, **options: Array) -> Array:
        """The density. It takes the same arguments as `logpdf`."""
        return np.exp(self.logpdf(x, *args, **options))


class _Normal(_Continuous):
    """The normal distribution."""

    def logpdf(self, x: Array, loc: Array = 0, scale: Array = 1) -> Array:
        x, loc, scale = _alike(x, loc, scale)
        value = np.square((x - loc) / scale) * -0.5 - (np.log(scale) + _LOG_ROOT_2PI)
        return _finished(value, (x, loc, scale))

    def _tail(self, function: Any, side: int, x: Array, loc: Array = 0, scale: Array = 1) -> Array:
        x, loc, scale = _alike(x, loc, scale)
        is_finite = ~np.isinf(plain(x))  # At an infinite bound every gradient is 0, and not 0 * inf.
        z = np.where(is_finite, (_where(is_finite, x, 0) - loc) / scale, plain(x))
        return _finished(function(z if side > 0 else -z), (x, loc, scale), scale)

    cdf, logcdf = functools.partialmethod(_tail, special.ndtr, 1), functools.partialmethod(_tail, special.log_ndtr, 1)
    sf, logsf = functools.partialmethod(_tail, special.ndtr, -1), functools.partialmethod(_tail, special.log_ndtr, -1)


class _StudentT(_Continuous):
    """Student's t distribution."""

    @_in_float64
    def logpdf(self, x: Array, df: Array, loc: Array = 0, scale: Array = 1) -> Array:
        squares, is_finite = np.square((x - loc) / scale), plain(df) != np.inf
        arguments, df = (x, df, loc, scale), _where(is_finite, df, 1)
        log_of_total = special.betaln(df / 2, 0.5) + np.log(df) / 2
        value = np.log1p(squares / df) * (df + 1) * -0.5 - log_of_total
        if is_finite is not np.True_:
            value = np.where(is_finite, value, squares * -0.5 - _LOG_ROOT_2PI)
        return _finished(value - np.log(scale), arguments, df)


class _Gamma(_Continuous):
    """The gamma distribution, with shape `a`."""

    @_in_float64
    def logpdf(self, x: Array, a: Array, loc: Array = 0, scale: Array = 1) -> Array:
        is_inside, z = _inside((x - loc) / scale, a, np.inf, 2)
        value = special.xlogy(a - 1, z) - z - (special.gammaln(a) + np.log(scale))
        return _finished(_where(is_inside, value, -np.inf), (x, a, loc, scale), a, scale)


class _ChiSquared(_Continuous):
    """The χ² distribution."""

    def logpdf(self, x: Array, df: Array, loc: Array = 0, scale: Array = 1) -> Array:
        x, df, loc, scale = _alike(x, df, loc, scale)
        return gamma.logpdf(x, df / 2, loc, 2 * scale)


class _Beta(_Continuous):
    """The beta distribution."""

    @_in_float64
    def logpdf(self, x: Array, a: Array, b: Array, loc: Array = 0, scale: Array = 1) -> Array:
        is_inside, z = _inside((x - loc) / scale, a, 1, b)
        value = special.xlogy(a - 1, z) + special.xlog1py(b - 1, -z) - (special.betaln(a, b) + np.log(scale))
        return _finished(_where(is_inside, value, -np.inf), (x, a, b, loc, scale), a, b, scale)


class _Poisson(_Distribution):
    """The Poisson distribution, with mean `mu`."""

    @_in_float64
    def logpmf(self, k: Array, mu: Array, loc: Array = 0) -> Array:
        k = plain(k) - plain(loc)  # A count changes only in jumps, so it has no gradient.
        is_a_count = ~((k < 0) | (np.floor(k) < k) | np.isinf(k))
        k = _where(is_a_count, k, 0)
        value = _where(is_a_count, special.xlogy(k, mu) - special.gammaln(k + 1) - mu, -np.inf)
        return _finished(_where(plain(mu) >= 0, value, np.nan), (mu,))

    def pmf(self, k: Array, mu: Array, loc: Array = 0) -> Array:
        return np.exp(self.logpmf(k, mu, loc))


class _MultivariateNormal(_Continuous):
    """The normal distribution of vectors, along the last axis of `x`. Only the lower triangle of `cov` is read."""

    def logpdf(self, x: Array, mean: Array = None, cov: Array = 1, allow_singular: bool = False) -> Array:
        if allow_singular:
            raise UnsupportedError("A singular covariance has no gradient. Add a little to its diagonal.")
        x, center, cov = _alike(x, 0 if mean is None else mean, cov)
        size = center.size if mean is not None else len(cov) if cov.ndim else 1
        x = x.reshape(1) if not x.ndim else x[:, None] if x.ndim == 1 and size == 1 else x
        if center.ndim > 1 or cov.shape not in ((), (size,), (size, size)) or x.shape[-1] != size:
            raise ShapeError(
                f"x, mean and cov have shapes {x.shape}, {center.shape} and {cov.shape}, which do not fit."
            )
        factor = np.linalg.cholesky(cov if cov.ndim == 2 else cov * np.eye(size, dtype=cov.dtype))
        z = solve_triangular(factor, (x - center).reshape(-1, size).T, lower=True, check_finite=False)
        value = np.sum(z * z, 0) * -0.5 - (np.sum(np.log(np.diagonal(factor))) + size * _LOG_ROOT_2PI)
        return _finished(np.squeeze(value.reshape(x.shape[:-1])), ())


norm, t, gamma, chi2, beta = _Normal(), _StudentT(), _Gamma(), _ChiSquared(), _Beta()
poisson, multivariate_normal = _Poisson(), _MultivariateNormal()
