"""Every NumPy function with a rule gives NumPy's value, and right derivatives to second order."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES

import minigrad as mg
from minigrad.testing import check_gradients


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::minigrad.errors.BroadcastWarning")
@given(st.data())
def test_the_value_shape_and_dtype_are_numpys(name, data):
    function, strategy = CASES[name]
    dtype = data.draw(st.sampled_from([np.float64, np.float32]))
    is_float = lambda x: isinstance(x, np.ndarray) and x.dtype.kind == "f"
    arrays = [x.astype(dtype) if is_float(x) else x for x in data.draw(strategy)]
    tensors = [mg.Tensor(x, requires_grad=True) if is_float(x) else x for x in arrays]
    try:
        expected = np.asarray(function(*arrays))
    except ValueError:
        with pytest.raises((ValueError, IndexError)):
            function(*tensors)
        return
    found = function(*tensors)
    precision = 100 * np.finfo(dtype).eps
    scale = np.max(abs(expected), initial=1, where=np.isfinite(expected))
    assert_allclose(found.numpy(), expected, rtol=precision, atol=precision * scale, strict=True)
    if found.size == 0:
        found.sum().backward()
        assert all(t.grad is None or not t.grad.any() for t in tensors if isinstance(t, mg.Tensor))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("order", "examples"), [(1, 12), pytest.param(2, 30, marks=pytest.mark.sweep)])
def test_derivatives(name, order, examples, seed):
    check_gradients(*CASES[name], order=order, seed=seed, examples=examples)


@pytest.mark.parametrize("size", [300, 5000])
def test_the_paths_for_large_arrays_agree_with_numpy(size):
    rng = np.random.default_rng(0)
    a, b, index = rng.standard_normal((3, size)), rng.standard_normal((size, 5)), rng.integers(size, size=size)
    assert_allclose((mg.Tensor(a) @ b).numpy(), np.einsum("ij,jk", a, b))
    for axis in (0, 1, (0, 1), -1):
        cube = b.reshape(-1, 10, 5)
        assert_allclose(
            mg.Tensor(cube).sum(axis, keepdims=True), cube.sum(axis, keepdims=True), atol=1e-12, strict=True
        )
    expected = np.bincount(index, minlength=size)[:, None] * (b > 0)
    assert_allclose(mg.grad(lambda b: np.maximum(b, 0)[index].sum())(b), expected)


def awkward(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape).astype(dtype)
    x.flat[rng.integers(x.size, size=9)] = [np.nan, np.inf, -np.inf, 0, 800, -800, np.inf, -np.inf, 1e30]
    return x


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.permutations([1, 7, 30, 50]), st.sampled_from([0, 1, -1, (0, 1), (0, 3), (0, 2, 3), (2, 3), (1, 2), None]))
def test_the_quick_routes_give_numpys_results(dtype, shape, axis):
    x, y = awkward(shape, dtype, 0), awkward(shape, dtype, 1)
    y[..., 0] = x[..., 0]
    exact = x.astype(float)
    for keepdims in (False, True):
        assert_array_equal(mg.Tensor(x).max(axis, keepdims=keepdims), x.max(axis, keepdims=keepdims), strict=True)
        for found, expected in [
            (mg.Tensor(x).sum(axis, keepdims=keepdims), exact.sum(axis, keepdims=keepdims)),
            (mg.logsumexp(x, axis, keepdims), scipy.special.logsumexp(exact, axis, keepdims=keepdims)),
        ]:
            precision = 1000 * np.finfo(dtype).eps
            assert_allclose(found, expected.astype(dtype), precision, precision, strict=True)
    for other in (y, 0, 0.5, np.nan, -np.inf, np.float64(0.1)):
        for function, rtol in ((np.maximum, 0), (np.minimum, 0), (np.logaddexp, 4 * np.finfo(dtype).eps)):
            assert_allclose(function(mg.Tensor(x), other), function(x, other), rtol, rtol, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_sum_is_numpys_to_the_last_digit(axis):
    x = np.sin(np.arange(600.0)).reshape(30, 20)
    assert_array_equal(mg.Tensor(x).sum(axis), x.sum(axis))


def test_a_long_column_keeps_as_many_digits_as_in_numpy():
    column = np.full((2_000_000, 1), 0.1, np.float32)
    assert_array_equal(mg.Tensor(column).sum(0), column.sum(0))


def test_a_triangles_offset_may_be_an_unsigned_numpy_integer():
    assert_array_equal(np.triu(mg.Tensor(np.ones((300, 2))), np.uint8(0)), np.triu(np.ones((300, 2))))
