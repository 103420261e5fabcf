"""Factorisations where they are hardest: singular matrices, repeated values, and sizes past the blocked solve's."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.linalg
from checking import leaf
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.errors import KinkError, NonFiniteError, UnsupportedError

RNG = np.random.default_rng(0)
TURN = np.linalg.qr(RNG.normal(size=(3, 3)))[0]
REPEATED = TURN @ np.diag([2.0, 2.0, 5.0]) @ TURN.T
EVERY_WAY = pytest.mark.parametrize(
    "wrap",
    [lambda f: f, mg.compile, lambda f: lambda a: mg.vmap(f)(np.stack([a + np.diag([1, 2, 4]).astype(a.dtype), a]))[1]],
    ids=["eager", "compiled", "vmap"],
)


def by_sarrus(a):
    return sum(a[0, i] * (a[1, i - 2] * a[2, i - 1] - a[1, i - 1] * a[2, i - 2]) for i in range(3))


@pytest.mark.sweep
@EVERY_WAY
@pytest.mark.parametrize(
    "a",
    [np.arange(9.0).reshape(3, 3), np.outer([1.0, 2, 3], [1, 0, 2]), np.zeros((3, 3)), np.diag([1e-200, 1e-200, 1])],
)
def test_det_is_right_to_third_order_at_singular_matrices(wrap, a):
    for derivative in (mg.grad, mg.hessian, lambda f: mg.jacobian(mg.hessian(f))):
        assert_allclose(wrap(derivative(np.linalg.det))(a), derivative(by_sarrus)(a), atol=1e-12)


@EVERY_WAY
def test_symmetric_functions_of_repeated_values_have_right_gradients(wrap):
    symmetric = lambda a: (a + a.T) / 2
    for values in (np.linalg.eigvalsh, lambda a: np.linalg.eigh(a)[0], np.linalg.svdvals, lambda a: np.linalg.svd(a).S):
        log_det = mg.grad(lambda a, values=values: np.log(values(symmetric(a))).sum())
        assert_allclose(wrap(log_det)(REPEATED), np.linalg.inv(REPEATED), atol=1e-14)
    assert_allclose(wrap(mg.grad(lambda a: np.linalg.norm(a, "nuc")))(np.eye(3)), np.eye(3))


@EVERY_WAY
@pytest.mark.parametrize("a", [REPEATED, np.eye(3), REPEATED.astype(np.float32), 1e-30 * REPEATED])
@pytest.mark.parametrize("vectors", [lambda a: np.linalg.eigh(a)[1], lambda a: np.linalg.svd(a).Vh])
def test_even_a_zero_gradient_may_not_reach_ambiguous_vectors(wrap, a, vectors):
    with pytest.raises(KinkError, match="not unique"):
        wrap(mg.grad(lambda a: np.sum(0 * vectors(a))))(a)


@pytest.mark.parametrize(
    ("f", "a", "words"),
    [
        (mg.hessian(lambda a: np.sum(np.linalg.eigvalsh(a) ** 2)), REPEATED, "second derivative"),
        (mg.grad(lambda a: np.linalg.svd(a).U.sum()), RNG.normal(size=(4, 2)), "full_matrices=False"),
        (mg.grad(lambda a: np.linalg.svd(a, False).U.sum()), np.outer([1.0, 2, 3], [1, 2]), "is 0"),
        (mg.grad(lambda a: np.linalg.qr(a, "complete").Q.sum()), RNG.normal(size=(4, 2)), "reduced"),
        (mg.grad(lambda a: np.linalg.qr(a).R.sum()), np.outer([1.0, 2, 3], [1, 2]), "not independent"),
        (mg.grad(lambda a: np.linalg.pinv(a, 0.5).sum()), REPEATED, "rcond"),
    ],
)
def test_what_has_no_derivative_raises(f, a, words):
    with pytest.raises((KinkError, UnsupportedError), match=words):
        f(a)


def test_lstsq_takes_stacks_and_deficient_ranks():
    a, b = RNG.normal(size=(2, 5, 3)), RNG.normal(size=(2, 5, 2))
    for found, *each in zip(np.linalg.lstsq(leaf(a), b), *map(np.linalg.lstsq, a, b)):
        assert_allclose(mg.ops.plain(found), np.stack(each), strict=True)
    a[0, :, 2] = a[0, :, 1]
    for found, expected in zip(np.linalg.lstsq(leaf(a[0]), b[0]), np.linalg.lstsq(a[0], b[0])):
        assert_allclose(mg.ops.plain(found), expected, atol=1e-14, strict=True)


@pytest.mark.parametrize("size", [31, 32, 261])
def test_the_rules_of_large_factorisations(size):
    b = RNG.normal(size=(2, size, size))
    a = b @ b.mT + size * np.eye(size)
    by_cholesky = lambda a: 2 * np.log(np.diagonal(np.linalg.cholesky((a + a.mT) / 2), 0, -1, -2)).sum()
    assert_allclose(mg.grad(by_cholesky)(a), np.linalg.inv(a), atol=1e-15)
    assert_allclose(mg.grad(lambda a: np.sum(np.matmul(*np.linalg.qr(a)) * b))(a), b, atol=1e-12)


def test_a_nan_is_traced_through_several_outputs():
    a = leaf(np.diag([0.0, 1.0]))
    with np.errstate(all="ignore"), pytest.raises(NonFiniteError, match="sqrt"):
        np.sqrt(np.linalg.eigvalsh(a)).sum().backward()
    with np.errstate(all="ignore"), pytest.raises(NonFiniteError, match="first op to go non-finite was log"):
        np.linalg.eigvalsh(np.log(a - 2)).sum().backward()


@pytest.mark.parametrize("scales", [[1e-6, 1, 1e6], [1e-20] * 3, [1e20] * 3])
def test_det_keeps_its_digits_in_mixed_units_and_beside_singular_neighbours(scales):
    units = np.outer(scales, scales)
    in_units = lambda det: lambda c: det(c * units) / np.prod(scales) ** 2
    for derivative in (mg.grad, mg.hessian):
        found = mg.vmap(derivative(in_units(np.linalg.det)))(np.stack([REPEATED, np.ones((3, 3))]))
        assert_allclose(found, [derivative(by_sarrus)(c) for c in (REPEATED, np.ones((3, 3)))], atol=1e-12)


def test_qr_judges_dependence_by_each_columns_own_size():
    column, slope = RNG.normal(size=4), mg.grad(lambda a: np.linalg.qr(a).Q.sum())
    with pytest.raises(KinkError, match="not independent"):
        slope(np.column_stack([column, 1e4 * column]))
    a = RNG.normal(size=(4, 2))
    assert_allclose(slope(a * [1, 1e-20]) * [1, 1e-20], slope(a))


def test_lstsq_is_as_accurate_as_numpys():
    years = np.arange(2000, 2025, dtype=np.float32)
    a, b = np.column_stack([years, years**0]), 2 * years - 3999
    for found, expected in zip(np.linalg.lstsq(a, mg.Tensor(b, True)), np.linalg.lstsq(a, b)):
        assert_allclose(mg.ops.plain(found), expected, 1e-6, 1e-12, strict=True)
    powers = np.vander(np.linspace(0, 1, 50), 16)
    assert_allclose(powers @ np.linalg.lstsq(leaf(powers), powers.sum(1))[0].numpy(), powers.sum(1), 1e-13)


def test_one_deficient_example_does_not_take_away_the_others_residuals():
    a, b = np.stack([RNG.normal(size=(3, 2)), np.ones((3, 2))]), np.array([1.0, 2, 6])
    found = mg.vmap(lambda a: np.linalg.lstsq(a, b)[1].sum())(a)
    assert_allclose(found, [np.linalg.lstsq(a[0], b)[1][0], 3 * b.var()])


@pytest.mark.parametrize("order", ["fro", "nuc", 2, -2, 1])
def test_a_matrix_norm_has_no_slope_at_zero(order):
    assert not mg.grad(lambda a: np.linalg.norm(a, order))(np.zeros((2, 2))).any()


def test_eigh_reads_the_triangle_that_it_is_told_to():
    a = RNG.normal(size=(3, 3))
    assert_allclose(np.linalg.eigvalsh(leaf(a), "U").numpy(), np.linalg.eigvalsh(a, "U"))
    assert not np.tril(mg.grad(lambda a: np.linalg.eigvalsh(a, "U")[0])(a), -1).any()


@pytest.mark.parametrize("shape", [(5, 2), (2, 5)])
def test_the_factors_of_an_oblong_svd_multiply_back_to_the_matrix(shape):
    a, weights = RNG.normal(size=(2, *shape))
    rebuilt = lambda u, sizes, vh: np.sum((u * sizes) @ vh * weights)
    assert_allclose(mg.grad(lambda a: rebuilt(*np.linalg.svd(a, False)))(a), weights)


@pytest.mark.parametrize("upper", ["U", "u"])
def test_eigenvectors_of_the_upper_triangle_have_numpys_signs(upper):
    a, weights = np.sin(np.arange(96.0) ** 2).reshape(6, 4, 4), RNG.normal(size=4)
    assert_allclose(np.linalg.eigh(leaf(a), upper)[1].numpy(), np.linalg.eigh(a, upper)[1])
    slope = lambda triangle: mg.grad(lambda a: np.sum(np.linalg.eigh(a, triangle)[1] ** 2 @ weights * weights))
    assert_allclose(slope(upper)(a), slope("L")(a.mT).mT, atol=1e-10)


YEARS, READINGS = np.arange(2000.0, 2005), np.array([1.0, 3, 2, 5, 4])


def powers(t, *more):
    return np.stack([t**0, t, t**2, *more], 1)


def exact_fit(*t):
    """The coefficient of t², and the sum of squared errors."""
    a, b = mpmath.matrix([[1, x, x * x] for x in t]), mpmath.matrix(READINGS.tolist())
    x = mpmath.lu_solve(a.T * a, a.T * b)
    return x[2], mpmath.norm(a * x - b) ** 2


@pytest.mark.parametrize(
    ("f", "which"),
    [
        (lambda t: np.linalg.lstsq(powers(t), READINGS)[0][2], 0),
        (lambda t: np.linalg.pinv(powers(t))[2] @ READINGS, 0),
        (lambda t: np.linalg.pinv(powers(t).T)[:, 2] @ READINGS, 0),
        (lambda t: np.linalg.lstsq(powers(t).T, [0, 0, 1])[0] @ READINGS, 0),
        (lambda t: np.linalg.lstsq(powers(t, 0 * t), READINGS)[0][2], 0),
        (lambda t: np.linalg.lstsq(powers(t, t**0), READINGS)[0][2], 0),
        (lambda t: np.linalg.lstsq(powers(t), READINGS)[1][0], 1),
    ],
    ids=["lstsq", "pinv", "wide pinv", "wide lstsq", "a column of zeros", "a repeated column", "residuals"],
)
def test_a_quadratic_in_years(f, which):
    """With its columns scaled, the matrix has a condition of 1e7. The chain rule through t² costs 4,000 more."""
    with mpmath.workdps(60):
        exact = lambda orders: float(mpmath.diff(lambda *t: exact_fit(*t)[which], YEARS.tolist(), orders.tolist()))
        slope = [exact(row) for row in np.eye(5, dtype=int)]
        bend = [exact(row + np.eye(5, dtype=int)[0]) for row in np.eye(5, dtype=int)]
    compiled, tolerance = mg.compile(mg.grad(f), backend="numpy"), 1e7 * 4000 * np.finfo(float).eps
    for found in (mg.grad(f)(YEARS), compiled(YEARS), compiled(YEARS), mg.vmap(mg.grad(f))(YEARS - [[0], [2000]])[0]):
        assert_allclose(found, slope, atol=tolerance * np.max(np.abs(slope)))
    assert_allclose(mg.hessian(f)(YEARS)[0], bend, atol=tolerance * np.max(np.abs(bend)))


def matrix_function(f, a):
    values, vectors = np.linalg.eigh(a)
    return (vectors * f(values)) @ vectors.T


def test_a_square_root_near_a_tie_has_two_digits_or_is_refused():
    rng, refused = np.random.default_rng(0), []
    for size in np.geomspace(3e-6, 3e-3, 40):
        noise, weights = rng.normal(size=(2, 3, 3)).astype(np.float32)
        a = (np.eye(3) + size * (noise + noise.T)).astype(np.float32)
        # From X X = A, the gradient G by A solves X G + G X = weights.
        root = scipy.linalg.sqrtm(a.astype(float))
        exact = scipy.linalg.solve_sylvester(root, root, weights + weights.T) * (np.tri(3) - np.eye(3) / 2)
        try:
            found = mg.grad(lambda a, weights=weights: np.sum(matrix_function(np.sqrt, a) * weights))(a)
        except KinkError:
            refused.append(size)
        else:
            assert_allclose(found, exact, atol=0.01 * abs(exact).max())
    assert max(refused) < 1e-3


SAMPLE = np.sin(np.arange(15.0) ** 2).reshape(3, 5)


def by_power_iteration(a):
    """The top eigenvector."""
    for _ in range(10):
        a = a @ a / np.sum(a * a)
    return a[0] / np.linalg.norm(a[0])


@pytest.mark.parametrize(
    "top",
    [
        lambda x: np.linalg.eigh(x.T @ x)[1][:, -1],
        lambda x: np.linalg.eigh(x.T @ x)[1][..., 3:][:, 1],
        lambda x: (lambda values, vectors: vectors[:, np.argmax(values)])(*np.linalg.eigh(x.T @ x)),
        lambda x: np.linalg.eigh(np.stack([x.T @ x, np.eye(5)]))[1][0, :, -1],
        lambda x: np.linalg.svd(x.T)[0][:, 0],
        lambda x: np.linalg.svd(x).Vh[0],
        lambda x: np.linalg.svd(x.T @ x).U[:, 0],
        lambda x: np.linalg.svd(np.concatenate([x, np.zeros((3, 5))])).Vh[0],
    ],
)
def test_vectors_that_are_never_indexed_may_be_ambiguous(top):
    slope = mg.grad(lambda x: top(x) ** 2 @ np.arange(5.0))
    exact = mg.grad(lambda x: by_power_iteration(x.T @ x) ** 2 @ np.arange(5.0))
    compiled, both = mg.compile(slope), np.stack([SAMPLE, np.cos(SAMPLE)])
    of_sum = mg.grad(lambda xs: np.sum(mg.vmap(top)(xs) ** 2 @ np.arange(5.0)))
    for found in (list(map(slope, both)), list(map(compiled, both)), mg.vmap(slope)(both), of_sum(both)):
        assert_allclose(found, list(map(exact, both)), atol=1e-10)
    assert not compiled.eager_calls


def test_second_derivatives_of_indexed_vectors_are_right_or_refused():
    bend = lambda top: mg.hessian(lambda x: top(x) ** 2 @ np.arange(5.0))(SAMPLE)
    assert_allclose(bend(lambda x: np.linalg.svd(x.T).U[:, 0]), bend(lambda x: by_power_iteration(x.T @ x)), atol=1e-10)
    assert_allclose(bend(lambda x: np.linalg.qr(x.T, "complete").Q[:, 2]), bend(lambda x: np.linalg.qr(x.T).Q[:, 2]))
    with pytest.raises(KinkError, match="second derivative"):
        bend(lambda x: np.linalg.eigh(x.T @ x)[1][:, -1])


@EVERY_WAY
@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: matrix_function(np.log, a), np.eye(3)),  # The gradient that reaches its vectors is 0.
        (lambda a: 0 * np.linalg.eigh(a)[1][:, 1], REPEATED),
        (lambda a: np.linalg.eigh(a)[1][2], REPEATED),
        (lambda a: (v := np.linalg.eigh(a)[1])[:, 2] + v[:, 0], REPEATED),
        (lambda a: (v := np.linalg.eigh(a)[1])[:, 2] + 0 * v, REPEATED),
        (lambda a: (s := np.linalg.svd(a)).U[:, 0] + s.Vh[1], REPEATED),
        (lambda a: 0 * np.linalg.svd(a[:, :2]).U[:, 2], REPEATED),
    ],
)
def test_an_ambiguous_vector_that_is_used_is_refused(wrap, f, a):
    with pytest.raises(KinkError, match="not unique"):
        wrap(mg.grad(lambda a: f(a).sum()))(a)


def test_the_units_of_a_matrixs_columns_cost_its_gradients_no_digits():
    a, weights = RNG.normal(size=(3, 3)) + 1e6 * np.eye(3), RNG.normal(size=(3, 3))
    for units in itertools.permutations([2.0**-30, 1, 2.0**30]):
        found = mg.grad(lambda b, units=units: np.sum(np.linalg.solve(a * units, b).T * units * weights))(weights)
        assert_allclose(found, np.linalg.solve(a.T, weights.T), atol=1e-20)


def test_a_square_q_does_not_feel_that_its_last_column_is_nearly_dependent():
    """In two dimensions the first column decides Q."""
    slope = mg.grad(lambda a: np.sum(np.linalg.qr(a).Q ** 2 * [[1, 2], [5, 3]]))
    assert_allclose(slope(np.array([[3, 3, 1], [4, 4 + 1e-12, 0]])), slope(np.array([[3.0, 0, 1], [4, 1, 0]])))
