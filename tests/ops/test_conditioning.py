"""Factorisations and solvers on scaled and shifted input, against differences that mpmath takes with 110 digits.

A stable algorithm gives the exact answer for an input that differs in its last few digits. So the tolerance is
measured: the oracle's input is disturbed in its last digit, and we may be off by a fixed multiple of what that does.
"""

from collections import namedtuple

import mpmath
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad.scipy import linalg

mp = mpmath.mp.clone()
mp.dps = 110
STEP = mp.mpf(10) ** -35
# About 10 roundings reach each element of so small a matrix. Random disturbances may miss the worst by as much again.
MARGIN = 100

# Inputs. `a` is random, and has been shifted. `units` has a factor for each column.


def in_units(a, units):
    return a * units


def symmetric(a, units):
    return (a + a.T) * np.sqrt(np.outer(units, units))


def positive_definite(a, units):
    return (a @ a.T / abs(a).max() + np.eye(len(a))) * np.sqrt(np.outer(units, units))


def of_rank_two(a, units):
    return a[:, :2] @ a[:2] / abs(a).max() * units


def rates(a, units):
    """Small enough that the exponential is finite, and with its variables in different units."""
    return a / abs(a).max() * np.log(2 + abs(a).max()) * np.sqrt(np.outer(units, 1 / units))


# The size beside which an algorithm rounds each element. An SVD is accurate only beside the largest of them all.


def whole(a):
    return np.full(a.shape, abs(a).max())


def columns(a):
    return np.ones(a.shape) * abs(a).max(0)


def diagonal(a):
    return np.outer(np.sqrt(a.diagonal()), np.sqrt(a.diagonal()))


# Oracles, on mpmath's matrices.


def lower(a):
    return mp.matrix([[a[i, j] if j <= i else 0 for j in range(a.cols)] for i in range(a.rows)])


def mirrored(a):
    return mp.matrix([[a[max(i, j), min(i, j)] for j in range(a.cols)] for i in range(a.rows)])


def squared(a):
    """Vectors are unique only up to their signs."""
    return a.apply(lambda x: x * x)


def pseudo_inverse(a):
    return (a.T * a) ** -1 * a.T if a.rows >= a.cols else pseudo_inverse(a.T).T


def thin_svd(a):
    if a.rows >= a.cols:
        return mp.svd_r(a)
    v, sizes, uh = mp.svd_r(a.T)
    return uh.T, sizes, v.T


def rank_two_inverse(a):
    u, sizes, vh = mp.svd_r(a)
    return vh[:2, :].T * mp.diag([1 / sizes[0], 1 / sizes[1]]) * u[:, :2].T


def residuals(a, b):
    return mp.ones(1, a.rows) * squared(b - a * pseudo_inverse(a) * b)


def triangle_of_qr(a):
    count = min(a.rows, a.cols)
    return mp.cholesky(a[:, :count].T * a[:, :count], tol=0).T


def orthonormal(a):
    return a[:, : min(a.rows, a.cols)] * triangle_of_qr(a) ** -1


SQUARE, TALL, ANY = [(3, 3), (2, 2)], [(4, 3), (5, 2)], [(4, 3), (3, 3), (2, 4)]
Case = namedtuple("Case", "ours oracle shapes size make orders", defaults=[in_units, 2])
la = np.linalg
CASES = {
    "solve": Case(la.solve, lambda a, b: a**-1 * b, SQUARE, columns),
    "inv": Case(lambda a, b: la.inv(a), lambda a, b: a**-1, SQUARE, columns),
    "det": Case(lambda a, b: la.det(a), lambda a, b: mp.matrix([mp.det(a)]), SQUARE, columns),
    "slogdet": Case(lambda a, b: la.slogdet(a)[1], lambda a, b: mp.matrix([mp.log(abs(mp.det(a)))]), SQUARE, columns),
    "cholesky": Case(
        lambda a, b: la.cholesky(a), lambda a, b: mp.cholesky(mirrored(a)), SQUARE, diagonal, positive_definite
    ),
    "eigh": Case(
        lambda a, b: la.eigh(a)[1] ** 2, lambda a, b: squared(mp.eigsy(mirrored(a))[1]), SQUARE, whole, symmetric
    ),
    "eigvalsh": Case(lambda a, b: la.eigvalsh(a), lambda a, b: mp.eigsy(mirrored(a), True), SQUARE, whole, symmetric),
    "svd U": Case(lambda a, b: la.svd(a, False).U ** 2, lambda a, b: squared(thin_svd(a)[0]), ANY, whole),
    "svd Vh": Case(lambda a, b: la.svd(a, False).Vh ** 2, lambda a, b: squared(thin_svd(a)[2]), ANY, whole),
    "svdvals": Case(lambda a, b: la.svdvals(a), lambda a, b: thin_svd(a)[1], ANY, whole),
    "qr Q": Case(lambda a, b: la.qr(a).Q ** 2, lambda a, b: squared(orthonormal(a)), ANY, columns),
    "qr R": Case(lambda a, b: la.qr(a).R ** 2, lambda a, b: squared(orthonormal(a).T * a), ANY, columns),
    "pinv": Case(lambda a, b: la.pinv(a), lambda a, b: pseudo_inverse(a), ANY, whole),
    # A straight line leaves the matrices of rank 2, so only the first derivative along it is defined.
    "pinv of rank 2": Case(
        lambda a, b: la.pinv(a, rtol=None), lambda a, b: rank_two_inverse(a), [(4, 3), (3, 3)], whole, of_rank_two, 1
    ),
    "lstsq": Case(lambda a, b: la.lstsq(a, b)[0], lambda a, b: pseudo_inverse(a) * b, ANY, whole),
    "lstsq residuals": Case(lambda a, b: la.lstsq(a, b)[1], residuals, TALL, whole),
    "solve_triangular": Case(
        lambda a, b: linalg.solve_triangular(a, b, lower=True), lambda a, b: lower(a) ** -1 * b, SQUARE, abs
    ),
    "cho_solve": Case(
        lambda a, b: linalg.cho_solve((a, True), b), lambda a, b: (lower(a) * lower(a).T) ** -1 * b, SQUARE, abs
    ),
    "expm": Case(lambda a, b: linalg.expm(a), lambda a, b: mp.expm(a), SQUARE, whole, rates),
}


@st.composite
def problems(draw, case):
    """A matrix and a right-hand side. Shifts and units can cost up to half of the digits."""
    dtype, shape = draw(st.sampled_from([np.float64, np.float32])), draw(st.sampled_from(case.shapes))
    rng, digits = np.random.default_rng(draw(st.integers(0, 2**32))), np.finfo(dtype).precision
    # The simplest example, which Hypothesis tries first, has the largest shift and the widest range of units.
    shift, spread, scale = (10 ** (digits * (1 - draw(st.integers(0, n)) / 4) / 4) for n in (4, 4, 8))
    shifted = rng.normal(size=shape) + shift * draw(st.sampled_from([np.ones(shape), np.eye(*shape)]))
    a = case.make(shifted, scale * spread ** rng.permutation(np.linspace(-0.5, 0.5, shape[1])))
    # A right-hand side that the matrix nearly fits makes the solution small, beside the errors of an inverse.
    b = rng.normal(size=(shape[0], 2)) + draw(st.sampled_from([1, 0])) * shift * a[:, :1] / abs(a[:, :1]).max()
    return a.astype(dtype), b.astype(dtype), rng


def exact_derivatives(oracle, inputs, direction):
    """The first and the second derivative of each element of the result, along a direction."""
    at = lambda step: np.array(oracle(*[x + step * d for x, d in zip(inputs, direction)]).tolist()).ravel()
    before, here, after = at(-STEP), at(0), at(STEP)
    return np.array([(after - before) / (2 * STEP), (after - 2 * here + before) / STEP**2])


def check(name, data):
    case = CASES[name]
    a, b, rng = data.draw(problems(case))
    eps, sizes = float(np.finfo(a.dtype).eps), [case.size(a), columns(b)]
    if name.startswith(("eig", "svd")):  # Near a tie, the right result is a KinkError.
        values = la.eigvalsh(a) if name.startswith("eig") else np.pad(la.svdvals(a), (0, 1))
        assume(abs(np.diff(values)).min() > 1000 * eps * abs(values).max())
    if name == "expm":  # Its value is SciPy's, and in SciPy 1.17 that alone is off by up to 1,000 eps times the norm.
        eps = max(eps, 1000 * float(np.finfo(float).eps))
    random = lambda: [(size * rng.normal(size=size.shape)).astype(a.dtype) for size in sizes]
    exactly = lambda arrays: [mp.matrix(x.tolist()) for x in arrays]
    inputs, direction = exactly([a, b]), random()
    exact = exact_derivatives(case.oracle, inputs, exactly(direction))
    disturbed = [[x + eps * d for x, d in zip(inputs, exactly(random()))] for _ in range(3)]
    changes = [abs(exact_derivatives(case.oracle, each, exactly(direction)) - exact) for each in disturbed]
    weights = rng.normal(size=exact.shape[1]).astype(a.dtype)

    def terms_of_slope(f):
        return lambda *xs: np.concatenate([np.ravel(g * d) for g, d in zip(mg.grad(f, (0, 1))(*xs), direction)])

    first = terms_of_slope(lambda a, b: np.ravel(case.ours(a, b)) @ weights)
    second = terms_of_slope(lambda a, b: first(a, b).sum())
    for order, derivative in enumerate([first, second][: case.orders]):
        terms = derivative(a, b)
        assert terms.dtype == a.dtype
        from_input = np.max(changes, 0)[order] @ abs(weights)
        from_sums = eps * (abs(exact[order]) @ abs(weights) + abs(terms).sum(dtype=float))
        error = abs(terms.sum(dtype=float) - exact[order] @ weights)
        assert float(error / (from_input + from_sums)) < MARGIN, f"derivative {order + 1}"


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=settings().max_examples // 8)
@given(st.data())
def test_derivatives_are_as_accurate_as_the_problem_allows(name, data):
    check(name, data)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=settings().max_examples * 3 // 2)
@given(st.data())
def test_that_on_many_more_problems(name, data):
    check(name, data)
