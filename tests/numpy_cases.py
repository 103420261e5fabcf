"""One or more calls of every NumPy function with a rule: (function, strategy for its arguments)."""

import numpy as np
import scipy.special
from hypothesis import strategies as st

import minigrad as mg
from minigrad.ops.op import Op
from minigrad.ops.queries import COMPARISONS
from minigrad.ops.registry import NUMPY_FUNCTIONS
from minigrad.scipy import linalg, special, stats
from minigrad.testing import strategies as S

IS_NUMPY_2_0 = np.lib.NumpyVersion(np.__version__) < "2.1.0"


def shapes(min_dims=0, max_dims=3):
    """Empty arrays are among them."""
    return st.lists(st.sampled_from([1, 2, 3, 2, 3, 4, 3, 2, 0]), min_size=min_dims, max_size=max_dims).map(tuple)


def one(min_dims=0, max_dims=3):
    return shapes(min_dims, max_dims).flatmap(S.arrays_like)


def fixed(*each_shape):
    return S.arrays_like(*each_shape)


def broadcast(count):
    return S.broadcastable_shapes(count, shapes()).flatmap(lambda drawn: S.arrays_like(*drawn))


def with_axis(min_dims=1):
    return one(min_dims).flatmap(lambda x: st.tuples(st.just(x[0]), st.integers(-x[0].ndim, x[0].ndim - 1)))


def with_axes():
    return one().flatmap(lambda x: st.tuples(st.just(x[0]), S.axes(x[0].ndim), st.booleans()))


def square(*extra):
    return st.sampled_from([(1, 1), (2, 2), (3, 3), (2, 2, 2)]).flatmap(
        lambda shape: S.arrays_like(shape, *[(shape[-1], *tail) for tail in extra])
    )


def regular(a):
    """Diagonally dominant, so invertible, and positive definite by either triangle."""
    return np.sin(a) + 4 * np.eye(a.shape[-1], dtype=a.dtype)


def rising(x):
    return np.cumsum(1.5 + np.sin(x)) - 3


def graded(a):
    """Of full rank, with singular values that are well apart. If it is square, so are its eigenvalues."""
    rows, columns = a.shape[-2:]
    return np.sin(a) / 3 + np.eye(rows, columns, dtype=a.dtype) * np.arange(2, 2 * columns + 1, 2, dtype=a.dtype)


def matrices():
    return st.sampled_from([(1, 1), (2, 2), (3, 3), (3, 2), (2, 3), (4, 1), (2, 3, 2)]).flatmap(S.arrays_like)


def is_in_numpy_2_0(arguments):
    """That version fails on an empty array with an empty result, so it has nothing to compare with."""
    x, axis, _ = arguments
    return not IS_NUMPY_2_0 or x.sum(axis).size > 0


def together(*results):
    return np.concatenate(results, axis=None)


def parts(z):
    return np.stack([np.real(z), np.imag(z)])


def positive(x):
    return 1.5 + np.sin(x)


def fraction(x):
    return 0.5 + 0.4 * np.sin(x)


def assigning(index):
    def assign(x, value):
        x = x.copy()
        x[index] = value
        return x

    return assign


CASES = {}
for ufunc, ours in NUMPY_FUNCTIONS.items():
    if type(ours) is Op and isinstance(ufunc, np.ufunc) and ufunc not in COMPARISONS and ufunc is not np.matmul:
        CASES[ufunc.__name__] = (ufunc, broadcast(ufunc.nin))
for reduction in (np.sum, np.mean, np.max, np.min, np.amax, np.amin, np.prod, np.var, np.std):
    CASES[reduction.__name__] = (lambda x, axis, keep, f=reduction: f(x, axis, keepdims=keep), with_axes())
for order in (None, 0, 1, 2, 3, np.inf, -np.inf):
    CASES[f"norm {order}"] = (lambda x, axis, order=order: np.linalg.norm(x, order, axis), with_axis())
for order in (None, "fro", 1, -1, np.inf, -np.inf):
    CASES[f"matrix norm {order}"] = (lambda x, order=order: np.linalg.norm(x, order, (2, 0), True), fixed((2, 3, 2)))
for mode in ("constant", "edge", "reflect", "symmetric", "wrap"):
    CASES[f"pad {mode}"] = (lambda x, mode=mode: np.pad(x, (1, 3), mode), one(1, 2))
for subscripts, each_shape in {
    "ij,jk": [(2, 3), (3, 2)],
    "bij,bjk->kbi": [(2, 2, 3), (2, 3, 1)],
    "...ij,...j->...i": [(2, 1, 2, 3), (2, 3)],
    "ii": [(3, 3)],
    "iji->j": [(2, 3, 2)],
    "ba": [(2, 3)],
    "i,j->ij": [(2,), (3,)],
    "ij,ij->i": [(2, 3), (1, 3)],
    "i,ij,j,k->": [(2,), (2, 3), (3,), (2,)],
    ",i": [(), (2,)],
}.items():
    CASES[f"einsum {subscripts}"] = (lambda *xs, subscripts=subscripts: np.einsum(subscripts, *xs), fixed(*each_shape))
for index in [
    1,
    np.int64(-1),
    np.s_[::-1, 1:],
    np.s_[..., None, 0],
    (),
    [2, 0, 2],
    np.s_[[0, 0], :, [1, 1]],
    np.s_[:, [[0], [1]], [0, 0]],
    np.array([True, False, True]),
    np.arange(6).reshape(3, 2) % 4 == 0,
]:
    CASES[f"index {index!r:.30}"] = (lambda x, index=index: x[index], fixed((3, 2, 2)))
    CASES[f"assign {index!r:.30}"] = (assigning(index), fixed((3, 2, 2), np.empty((3, 2, 2))[index].shape[-1:]))

CASES |= {
    "second derivative of tanh": (lambda x: mg.grad(lambda x: mg.grad(lambda x: np.tanh(x).sum())(x).sum())(x), one()),
    "arccosh": (np.arccosh, st.tuples(S.arrays(shapes(), low=1))),
    "round": (lambda x: np.round(x, 1) + np.around(x), one()),
    "clip": (np.clip, broadcast(3)),
    "clip one side": (lambda x, y: np.clip(x, None, y) + np.clip(x, y, None), broadcast(2)),
    "where": (lambda c, x, y: np.where(c > 0, x, y), broadcast(3)),
    "power of numbers": (lambda x: x**3 + x**2 + x**0 + 2.0 ** np.sin(x), one()),
    "astype": (
        lambda x: np.astype(x, np.float64) * x.astype(int).astype(x.dtype),
        one(min_dims=1 if IS_NUMPY_2_0 else 0),  # That version's astype refuses a scalar.
    ),
    "var with ddof": (lambda x: np.var(x, 1, ddof=1) + x.std(-1, ddof=1), fixed((2, 3))),
    "logsumexp": (lambda x, axis: np.logaddexp.reduce(x, axis), with_axis()),
    "mg.logsumexp": (mg.logsumexp, with_axes()),
    "ufunc.reduce": (lambda x: np.add.reduce(x) + np.maximum.reduce(x, 0), fixed((2, 3))),
    "cumsum": (lambda x, axis: np.cumsum(x, axis).ravel() + x.cumsum(), with_axis()),
    "diff": (lambda x, axis: np.diff(x, 1, axis), with_axis()),
    "diff with ends": (lambda x, a: np.diff(x, 2, 0, prepend=a, append=x), fixed((3, 2), ())),
    "sort": (np.sort, with_axis()),
    "trace": (lambda x: np.trace(x, 1, -1, 0), one(2)),
    "norm of everything": (np.linalg.norm, one()),
    "concatenate": (lambda x, axis: np.concatenate([x, 2 * x, np.ones_like(x)], axis), with_axis()),
    "concatenate flat": (lambda a, b: np.concatenate((a, b), axis=None), broadcast(2)),
    "stack": (lambda x, axis: np.stack([x, x * x], axis), with_axis()),
    "hstack": (lambda x: np.hstack([x, -x]), one()),
    "vstack": (lambda x: np.vstack([x, -x]), one()),
    "column_stack": (lambda x: np.column_stack([x, -x]), one(0, 2)),
    "append": (np.append, broadcast(2)),
    "split": (lambda x: np.split(x, 2, 1)[1] * np.split(x, [1, 3], -1)[1], fixed((2, 4))),
    "array_split": (lambda x, axis: np.array_split(x, 3, axis)[0], with_axis()),
    "reshape": (lambda x: np.reshape(x, (3, -1)) * x.reshape(3, 2, order="F"), fixed((2, 3))),
    "ravel": (lambda x: np.ravel(x) * x.flatten("F"), one()),
    "squeeze": (np.squeeze, one()),
    "expand_dims": (lambda x: np.expand_dims(x, (0, -1)), one()),
    "atleast": (lambda x: np.atleast_2d(x) * np.atleast_1d(x, x)[1], one()),
    "transpose": (lambda x: np.transpose(x, (1, -1, 0)).T.mT, one(3)),
    "swapaxes": (lambda x, axis: np.swapaxes(x, axis, 0), with_axis()),
    "moveaxis": (lambda x: np.moveaxis(x, (0, -1), (1, 0)), one(3)),
    "broadcast_to": (lambda x, y: np.broadcast_to(x, np.broadcast_shapes(x.shape, y.shape)), broadcast(2)),
    "flip": (lambda x, axis, _: np.flip(x, axis), with_axes()),
    "roll": (lambda x, axis: np.roll(x, 2, axis) * np.roll(x, -1), with_axis()),
    "tile": (lambda x: np.tile(x, (2, 1)), one()),
    "repeat": (lambda x, axis: np.repeat(x, 2, axis), with_axis()),
    "repeat unevenly": (lambda x: np.repeat(x, [2, 0, 1, 1]), fixed((2, 2))),
    "pad with values": (lambda x: np.pad(x, ((1, 0), (2, 1)), constant_values=((1, 2), (3, 4))), one(2, 2)),
    "diag": (lambda x: np.diag(x, -1), one(1, 2)),
    "diagonal": (lambda x: np.diagonal(x, 1, 1, 0), one(2)),
    "tril": (lambda x: np.tril(x, -1) + 2 * np.triu(x), one(1)),
    "take": (lambda x, i: np.take(x, i, 1) + x.take(i), st.tuples(S.arrays((2, 3)), S.indices(3))),
    "take_along_axis": (lambda x, i: np.take_along_axis(x, i, 1), st.tuples(S.arrays((2, 3)), S.labels((2, 4), 3))),
    "copy": (np.copy, one()),
    "like": (lambda x, v: np.full_like(x, v) * np.ones_like(x) + np.zeros_like(x), fixed((2, 3), ())),
    "empty_like": (lambda x: assigning(...)(np.empty_like(x), x), one()),
    "matmul": (np.matmul, S.matmul_pairs(vectors=True, batches=True)),
    "matmul of nothing": (lambda a, b: a[..., :0] @ b[:0] + a @ b, fixed((2, 2, 3), (3, 2))),
    "dot": (np.dot, S.matmul_pairs(vectors=True, batches=True) | fixed((), (2,))),
    "outer": (np.outer, broadcast(2)),
    "tensordot": (
        lambda a, b: np.tensordot(a, b, ([0, 2], [1, 0])) * np.tensordot(b, b, 3),
        fixed((2, 1, 3), (3, 2, 2)),
    ),
    "einsum with lists": (lambda a, b: np.einsum(a, [..., 1], b, [1, 0], [0, ...]), fixed((2, 3), (3, 2))),
    "solve": (lambda a, b: np.linalg.solve(regular(a), b), square(()) | square((2,))),
    "inv": (lambda a: np.linalg.inv(regular(a)), square()),
    "slogdet": (lambda a: np.multiply(*np.linalg.slogdet(-regular(a))), square()),
    "cholesky": (lambda a: np.linalg.cholesky(regular(a)) + np.linalg.cholesky(regular(a), upper=True), square()),
    "interp": (lambda x, xp, fp: np.interp(x, rising(xp), fp), shapes().flatmap(lambda s: fixed(s, (4,), (4,)))),
    "interp with ends": (lambda x, fp, end: np.interp(x, [-1, 0, 0, 2], fp, end, 5), fixed((3,), (4,), ())),
    "interp with a period": (lambda x, fp: np.interp(x, [0.5, 4.25, 2.5], fp, period=3), fixed((3,), (3,))),
    "polyval": (np.polyval, shapes(0, 2).flatmap(lambda shape: fixed((3,), shape))),
}

# Linear algebra. A vector's sign is arbitrary, so vectors appear only in products where that cancels.
for order in (2, -2, "nuc"):
    CASES[f"matrix norm {order}"] = (
        lambda a, order=order: np.linalg.norm(graded(a), order, (-1, -2), True),
        matrices(),
    )
for power in (0, 1, 5, -2):
    CASES[f"matrix_power {power}"] = (lambda a, power=power: np.linalg.matrix_power(regular(a) / 4, power), square())
CASES |= {
    "det": (lambda a: np.linalg.det(np.sin(a)), square()),
    "det where singular": (
        lambda a, b: np.linalg.det(np.outer(np.sin(a), np.cos(a)) + np.sin(b - b.round())),
        fixed((3,), (3, 3)),
    ),
    "eigvalsh": (lambda a: np.linalg.eigvalsh(graded(a)) * np.linalg.eigvalsh(graded(a), "U"), square()),
    "eigh": (lambda a: (lambda w, v: (v * np.sin(w)[..., None, :]) @ v.mT)(*np.linalg.eigh(graded(a))), square()),
    "svdvals": (lambda a: np.linalg.svdvals(graded(a)) * np.linalg.svd(graded(a), compute_uv=False), matrices()),
    "svd": (
        lambda a: (lambda u, s, vh: together(u**2, s, vh**2, u @ vh))(*np.linalg.svd(graded(a), False)),
        matrices(),
    ),
    "full svd": (lambda a: np.linalg.svd(graded(a)).Vh ** 2, fixed((3, 2))),
    "qr": (lambda a: together(*np.linalg.qr(graded(a)), np.linalg.qr(graded(a), "r")), matrices()),
    "complete qr": (lambda a: np.linalg.qr(graded(a), "complete").R, matrices()),
    "pinv": (lambda a: np.linalg.pinv(graded(a)), matrices()),
    "pinv of rank 1": (lambda a, b: np.linalg.pinv(np.outer(positive(a), positive(b)), 1e-6), fixed((3,), (2,))),
    "lstsq": (
        lambda a, b: (lambda x, errors, rank, s: together(x, errors, s))(*np.linalg.lstsq(graded(a), b)),
        fixed((3, 2), (3,)) | fixed((3, 2), (3, 2)) | fixed((2, 3), (2,)),
    ),
}

# Complex values, between real inputs and real results.
for name in ("fft", "ifft", "irfft", "hfft", "rfft", "ihfft"):
    CASES[name] = (
        lambda x, y, n, axis, norm, name=name: parts(
            getattr(np.fft, name)(x * y if name in ("rfft", "ihfft") else x + 1j * y, n, axis, norm)
        ),
        st.tuples(
            *[S.arrays((3, 4))] * 2,
            *map(st.sampled_from, [(None, 2, 3, 5, 8), (0, -1), (None, "ortho", "forward")]),
        ),
    )
for name in ("fft", "ifft", "rfft", "irfft"):
    CASES[f"{name}2"] = (lambda x, name=name: parts(getattr(np.fft, f"{name}2")(x)), fixed((2, 2, 3)))
    CASES[f"{name}n"] = (
        lambda x, name=name: together(
            *[parts(getattr(np.fft, f"{name}n")(x, *more)) for more in [(), ((3, 2), (2, 0))]]
        ),
        fixed((3, 2, 2)),
    )
CASES |= {
    "fftshift": (lambda x: np.fft.fftshift(x) * np.fft.ifftshift(x, -1), fixed((3, 5))),
    "real and imag": (
        lambda x, y: (z := x + 1j * y).real * (z * z).conj().imag + np.real(x) + np.imag(x),
        broadcast(2),
    ),
    "angle and abs": (lambda x, y: np.angle(positive(x) + 1j * y, True) + abs(positive(x) - y * 1j), broadcast(2)),
    "complex functions": (
        lambda x, y: parts(np.log(z := positive(x) + 1j * y) / np.sqrt(z) * np.exp(1j * x)),
        broadcast(2),
    ),
}

# Everyday functions.
CASES |= {
    "cumprod": (lambda x, axis: np.cumprod(np.sin(x), axis).ravel() + np.cos(x).cumprod(), with_axis()),
    "average": (lambda x, axis, keep: np.average(x, axis, keepdims=keep), with_axes().filter(is_in_numpy_2_0)),
    "weighted average": (
        lambda x, w: together(*np.average(x, (2, 0), positive(w), True), np.average(w, weights=positive(w))),
        fixed((2, 2, 3), (3, 2)),
    ),
    "cov": (lambda x, y: together(np.cov(x), np.cov(y), np.cov(x.T, y, False, True)), fixed((2, 4), (4,))),
    "weighted cov": (lambda x, w: np.cov(x, ddof=2, fweights=[1, 2, 3], aweights=positive(w)), fixed((2, 3), (3,))),
    "cross": (lambda a, b: together(np.cross(a, b), np.cross(b.T, a, 0, -1, 0)), fixed((3,), (2, 3))),
    "kron": (np.kron, st.tuples(S.arrays(shapes(0, 2)), S.arrays(shapes(0, 2)))),
    "inner": (np.inner, fixed((2, 3), (2, 1, 3)) | fixed((3,), (3,)) | fixed((), (2,))),
    "convolve": (
        lambda a, v: together(*[np.convolve(a, v, mode) for mode in ("full", "same", "valid")]),
        fixed((5,), (2,)) | fixed((3,), (4,)) | fixed((3,), (3,)) | fixed((2,), ()),
    ),
    "trapezoid": (
        lambda y, x, dx: together(np.trapezoid(y, x, axis=0), np.trapezoid(y, dx=dx), np.trapezoid(y, y * y)),
        fixed((3, 2), (3,), ()),
    ),
    "gradient": (
        lambda f, x, h, order: together(
            *np.gradient(f), *np.gradient(f, positive(h), rising(x), edge_order=order), np.gradient(f, 2, axis=-1)
        ),
        st.tuples(S.arrays((3, 4)), S.arrays((4,)), S.arrays(()), st.sampled_from([1, 2])),
    ),
    "linspace": (
        lambda a, b: together(np.linspace(a, b, 4, axis=-1), *np.linspace(0, b, 3, False, True), np.linspace(a, b, 1)),
        broadcast(2),
    ),
    "meshgrid": (
        lambda x, y: together(*np.meshgrid(x, y, x), *np.meshgrid(x, y, sparse=True, indexing="ij")),
        fixed((2,), (3,)),
    ),
    "sinc": (np.sinc, one()),
    "select": (lambda x, y, z: np.select([x > 1, y > 0], [y, 2 * x], z), broadcast(3)),
    "nan_to_num": (lambda x: np.nan_to_num(x + np.array([0, np.nan, np.inf], x.dtype), nan=2, posinf=3), fixed((2, 3))),
    "nansum": (lambda x, axis, keep: np.nansum(np.where(x > 1, np.nan, x), axis, keepdims=keep), with_axes()),
    "nanmean": (lambda x: np.nanmean(x + np.array([0, np.nan, 0], x.dtype), 1), fixed((2, 3))),
    "median": (lambda x, axis, keep: np.median(x, axis, keepdims=keep), with_axes().filter(is_in_numpy_2_0)),
    "partition": (
        lambda x: together(np.partition(x, 1), np.partition(x, [0, 2], 0), np.partition(x, 5, None)),
        fixed((3, 4)),
    ),
    "bincount": (lambda i, w: np.bincount(i, w, 4), st.tuples(S.labels((5,), 3), S.arrays((5,)))),
    "ufunc.outer": (lambda a, b: np.subtract.outer(a, b) * np.maximum.outer(a, b), broadcast(2)),
    "flips": (lambda x: together(np.flipud(x), np.fliplr(x), *[np.rot90(x, k, (-1, 0)) for k in range(4)]), one(2)),
    "splits": (lambda x: together(np.hsplit(x, 2)[1], np.vsplit(x, [1])[1], np.dsplit(x, 3)[0]), fixed((2, 2, 3))),
    "dstack": (lambda x: np.dstack([x, -x]) * np.atleast_3d(x)[..., :1], one(0, 2)),
}

# SciPy's ufuncs, each with what keeps its arguments in its domain.
SPECIAL = dict.fromkeys(["erf", "erfc", "ndtr", "log_ndtr", "expit", "j0", "j1", "i0", "i1"], lambda x: x)
SPECIAL |= dict.fromkeys(["gamma", "gammaln", "psi", "beta", "betaln", "xlogy", "xlog1py"], positive)
SPECIAL |= dict.fromkeys(["erfinv", "erfcinv", "logit"], fraction)
for name, within in SPECIAL.items():
    ufunc = getattr(scipy.special, name)
    CASES[name] = (lambda *xs, ufunc=ufunc, within=within: ufunc(*map(within, xs)), broadcast(ufunc.nin))

# On arrays these are our own functions too, so tests/scipy compares their values with SciPy's.
for name, count in {"norm": 0, "t": 1, "gamma": 1, "chi2": 1, "beta": 2}.items():
    distribution = getattr(stats, name)
    CASES[f"stats.{name}"] = (
        lambda x, loc, *rest, of=distribution: together(
            of.logpdf(fraction(x), *map(positive, rest[1:]), np.sin(loc) / 20, 1 + positive(rest[0])),
            of(*map(positive, rest[1:])).pdf(fraction(x)),
        ),
        broadcast(3 + count),
    )
CASES |= {
    "stats.norm tails": (
        lambda x, loc, s: together(
            *[getattr(stats.norm, f)(x, loc, positive(s)) for f in ("cdf", "sf", "logcdf", "logsf")]
        ),
        broadcast(3),
    ),
    "stats.poisson": (lambda mu: stats.poisson.logpmf(3, positive(mu)) + stats.poisson.pmf(0, positive(mu)), one()),
    "stats.multivariate_normal": (
        lambda x, mean, cov: stats.multivariate_normal.logpdf(x, mean, regular(cov)),
        fixed((3,), (3,), (3, 3)) | fixed((3, 2), (2,), (2, 2)),
    ),
    "special.logsumexp": (
        lambda x, b: special.logsumexp(x, 0, positive(b)) + special.logsumexp(x),
        fixed((3, 2), (2,)),
    ),
    "special.polygamma": (
        lambda x: special.polygamma(2, positive(x)) + special.polygamma([0, 1], positive(x)),
        fixed((2,)),
    ),
    "solve_triangular": (
        lambda a, b: together(
            linalg.solve_triangular(regular(a), b), linalg.solve_triangular(regular(a), b, "T", True, True)
        ),
        square(()) | square((2,)),
    ),
    "cho_solve": (lambda a, b: linalg.cho_solve((regular(a), True), b), square(()) | square((2,))),
    "expm": (lambda a: linalg.expm(np.sin(a)), square()),
}
