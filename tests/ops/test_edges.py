"""Derivatives at ties, corners, zeros and the ends of the floats' range."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import Tensor, nn, ops
from minigrad.errors import DataError, KinkError, NonFiniteError
from minigrad.ops import sums

f32 = np.float32


def assigned(v):
    z = np.zeros_like(v, shape=2)
    z[[1, 1, 0]] = v
    return z.sum()


def nth(f, order):
    return f if order == 0 else nth(mg.grad(f), order - 1)


EDGES = {
    "broadcast in where": (lambda x: np.where([[True, False], [True, True]], x, 0).sum(), [1, 1], [2, 1]),
    "broadcast in einsum": (lambda x: np.einsum("i,i", x, [5]), [1, 2, 3], [5, 5, 5]),
    "negative axes": (
        lambda x: (np.transpose(x, (-1, 0, 1)) * np.arange(8).reshape(2, 2, 2)).sum(),
        np.ones((2, 2, 2)),
        [[[0, 4], [1, 5]], [[2, 6], [3, 7]]],
    ),
    "ties in max": (np.max, [4, 1, 4, 4], [1 / 3, 0, 1 / 3, 1 / 3]),
    "ties in maximum": (lambda x: np.maximum(x, x), 2, 1),
    "power at 0": (lambda x: (x ** [0, 1, 2]).sum(), 0, 1),
    "0 to a power": (lambda b: 0**b, 3, 0),
    "fourth derivative": (nth(lambda x: np.cos(x**2), 3), 0, -12),
    "mixed derivative at exponent 0": (lambda y: mg.grad(lambda x: x**y)(2.0), 0, 0.5),
    "norm at 0": (lambda x: np.linalg.norm(x) ** 2, [0, 0], [0, 0]),
    "p-norm at 0": (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "std at 0": (lambda x: np.std(x) ** 2, [2, 2, 2], [0, 0, 0]),
    "std of equal values that round": (lambda c: np.std(c * np.ones(3)), 0.1, 0),
    "std whose squares underflow": (np.std, f32([1e-30, 3e-30]), [-0.5, 0.5]),
    "norm whose squares overflow": (np.linalg.norm, f32([3e19, 4e19]), [0.6, 0.8]),
    "norm whose squares underflow": (np.linalg.norm, f32([3e-30, 4e-30]), [0.6, 0.8]),
    "p-norm whose powers overflow": (lambda x: np.linalg.norm(x, 3), f32([1e19, 0]), [1, 0]),
    "product with a 0": (np.prod, [3, 0, 5], [0, 15, 0]),
    "product that underflows": (np.prod, f32([1e-30, 1e-30]), f32([1e-30, 1e-30])),
    "tiny divisor": (lambda y: 1e-25 / y, f32(1e-25), -1e25),
    "logaddexp": (lambda x: np.logaddexp(x, 0).sum(), [-800, 0, 800], [0, 0.5, 1]),
    "logaddexp, second": (nth(lambda x: np.logaddexp(x, 0), 1), -800, 0),
    "logsumexp": (mg.logsumexp, [800, 800, -np.inf], [0.5, 0.5, 0]),
    "inner where": (lambda x: np.where(x > 0, x * np.log(np.where(x > 0, x, 1)), 0).sum(), [-1, 1], [0, 1]),
    "root of a clipped value": (lambda x: np.sqrt(np.maximum(x, 0)).sum(), [-1, 4], [0, 0.25]),
    "assignment, repeated index": (assigned, [1, 2, 3], [0, 1, 1]),
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_gradient_at_an_edge(name):
    f, x, expected = EDGES[name]
    assert_allclose(mg.grad(f)(x), expected, rtol=2e-7 if np.asarray(x).dtype == f32 else 1e-14)


def test_an_empty_axis_tuple_reduces_nothing():
    assert Tensor([1.0, 2, 3], requires_grad=True).sum(axis=()).tolist() == [1, 2, 3]


def overwritten(x):
    y = x * np.log(x)
    y[x < 0] = 0
    return y.sum()


@pytest.mark.parametrize(
    "f", [lambda x: np.where(x > 0, x * np.log(x), 0).sum(), lambda x: (x * np.log(x))[x > 0].sum(), overwritten]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_from_an_unselected_branch_shows_the_rewrite(f):
    x = Tensor([-1.0, 1.0], requires_grad=True)
    with pytest.raises(NonFiniteError, match="inner where"):
        f(x).backward()
    assert x.grad is None
    with pytest.raises(NonFiniteError, match="inner where"):
        mg.grad(f)([-1.0, 1.0])


@pytest.mark.parametrize("create_graph", [False, True])
def test_many_slices_share_one_gradient_buffer(monkeypatch, create_graph):
    x = Tensor(np.ones((300, 200)), requires_grad=True)
    loss = sum(row.sum() for row in x)
    sizes, zeros = [], np.zeros
    monkeypatch.setattr(np, "zeros", lambda shape, *rest: sizes.append(shape) or zeros(shape, *rest))
    tracemalloc.start()
    (g,) = mg.autograd.grad(loss, x, create_graph=create_graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (g.numpy() == 1).all() and sizes == [x.shape] and peak < 5 * x.numpy().nbytes


def test_questions_get_plain_answers():
    x = Tensor([1.0, 3, 2], requires_grad=True)
    answers = [np.argmax(x), x.argsort(), np.isfinite(x), np.shape(x), np.allclose(x, x), np.where(x > 1)[0]]
    assert [np.asarray(each).tolist() for each in answers] == [1, [0, 2, 1], [True] * 3, [3], True, [1, 2]]
    assert not any(isinstance(each, Tensor) for each in answers)


def test_interp_refuses_points_out_of_order_or_not_finite():
    with pytest.raises(DataError, match="increasing"):
        mg.grad(lambda x: np.interp(x, [2, 1], [0, 1]))(1.5)
    with pytest.raises(DataError, match="finite"):
        np.interp(Tensor(1.0), [1, 2], [0, np.inf])


A = np.array([[1.0, 2], [3, 5], [0, 1]])


@pytest.mark.parametrize(
    "size", [np.linalg.norm, lambda r: np.linalg.norm(r, 3), lambda r: abs(r[0]), np.std, lambda r: np.hypot(*r[:2])]
)
def test_no_second_derivative_is_made_up_at_a_corner(size):
    f = lambda x: size(A @ x - A @ [1, 2]) ** 2
    assert mg.grad(f)([1, 2]).tolist() == [0, 0]
    with pytest.raises(KinkError, match="write the square directly"):
        mg.hessian(f)([1, 2])


def test_beside_the_corner_the_hessian_is_right_also_where_one_element_is_zero():
    assert_allclose(mg.hessian(lambda x: np.linalg.norm(A @ x) ** 2)([1, 0]), 2 * A.T @ A)
    assert_allclose(mg.hessian(lambda x: np.linalg.norm(x, 4) ** 4)([1, 0]), [[12, 0], [0, 0]], atol=1e-14)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_slope_spoils_no_other_row_of_a_jacobian_silently():
    with pytest.raises(NonFiniteError, match="sqrt"):
        mg.jacobian(np.sqrt)([0, 1, 4])
    with pytest.raises(NonFiniteError, match="sqrt"):
        mg.grad(lambda x: np.sqrt(x) ** 2)(0.0)
    assert mg.grad(np.sqrt)(0.0) == np.inf


@pytest.mark.parametrize("size", [3, 399, 400, 5000])
@pytest.mark.parametrize("dtype", [f32, np.float64])
def test_what_is_left_out_gets_exactly_zero_at_every_size(size, dtype):
    x = np.resize(np.array([np.inf, np.nan, -1], dtype), size)
    assert_array_equal(ops.keep(x, x < 0), np.where(x < 0, x, 0), strict=True)


@pytest.mark.parametrize("rows", [3, 300])
def test_an_index_that_repeats_adds_up_however_few_rows_it_names(rows):
    expected = np.zeros((rows, 4))
    expected[[1, 2]] = [[2], [1]]
    assert_array_equal(mg.grad(lambda x: x[[1, 2, 1]].sum())(np.ones((rows, 4))), expected)


@pytest.mark.parametrize("rows", [3, 256, 257, 1024, 1025, 200_000])
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (0, 2), (1, 2), (2,), None])
def test_float32_sums_keep_their_dtype_and_their_digits_at_every_length(axes, rows):
    whole = (100 + np.random.default_rng(0).random((rows, 2, 3))).astype(f32)
    for x in (whole, whole[:, :, :2], whole.T, whole.T.copy()):
        for keepdims in (False, True):
            assert_allclose(
                sums.total(x, axes, keepdims), x.sum(axes, float, keepdims=keepdims).astype(f32), 3e-6, strict=True
            )


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_row_that_is_all_minus_infinity_gives_zeros_at_every_size(rows):
    x = np.zeros((rows, 4))
    x[1] = -np.inf
    assert nn.functional.softmax(x)[:2].tolist() == [[0.25] * 4, [0] * 4]
