"""np.add.at and sparse products, against the same sums written with dense matrices."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import Tensor
from minigrad.compiler.compiled import has_kernels
from minigrad.errors import CompileError, GraphError, ShapeError, UnsupportedError

X = np.sin(np.arange(1.0, 13).reshape(3, 4) ** 2)
DENSE = np.array([[0, 2.0, 0], [1, 0, 0], [0, 0, 0], [3, -1, 0]])
TARGETS = np.array([2, 0, 2])
BACKENDS = ["numpy", "llvm"][: 1 + has_kernels()]


def gathered(x):
    total = np.zeros_like(x) + 1
    np.add.at(total, TARGETS, x)
    np.subtract.at(total, (TARGETS, -1), x[0, 0])
    return total


def gathered_densely(x):
    counts = np.eye(3)[TARGETS].T
    return 1 + counts @ x - np.outer(counts.sum(1), [0, 0, 0, 1]) * x[0, 0]


def times(matrix):
    return lambda x: x @ matrix


PAIRS = {"add.at": (gathered, gathered_densely)}
for kind in (scipy.sparse.csr_array, scipy.sparse.coo_array, scipy.sparse.csc_matrix):
    PAIRS[kind.__name__] = times(kind(DENSE)), times(DENSE)
WAYS = {
    "grad": mg.grad,
    "hessian": mg.hessian,
    "third": lambda f: mg.grad(lambda x: np.sum(mg.hessian(f)(x) ** 2)),
    "vmap": lambda f: lambda x: mg.vmap(mg.grad(f))(np.stack([x, 2 * x])),
    **{backend: lambda f, backend=backend: mg.compile(mg.grad(f), backend=backend) for backend in BACKENDS},
    "compiled vmap": lambda f: mg.compile(lambda x: mg.vmap(mg.grad(f))(np.stack([x, 2 * x]))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PAIRS)
def test_it_equals_the_dense_sum(name, way):
    ours, dense = (WAYS[way](lambda x, f=f: np.sum(np.sin(f(x)) ** 2)) for f in PAIRS[name])
    assert_allclose(ours(X), dense(X), 1e-11, 1e-12)
    assert getattr(ours, "eager_calls", 0) == 0


@pytest.mark.parametrize("key", [1, [0, 0, -1], np.s_[:, [1, 1]], X > 0, (Tensor([0, 0]), 2), []])
@pytest.mark.parametrize("dtype", [np.float32, int])
def test_add_at_takes_any_index_and_keeps_the_dtype(key, dtype):
    total, expected = Tensor(np.ones((3, 4), dtype)), np.ones((3, 4), dtype)
    np.add.at(total, key, 2)
    np.add.at(expected, mg.tree.mapped(mg.ops.plain, key), 2)
    assert_array_equal(total.numpy(), expected, strict=True)


def test_add_at_takes_indices_that_are_data():
    def received(values, receivers):
        total = np.zeros_like(values)
        np.add.at(total, receivers, values)
        return total

    compiled, values = mg.compile(received), Tensor([1.0, 2, 4])
    assert [compiled(values, each).tolist() for each in (TARGETS, 2 - TARGETS)] == [[2, 0, 5], [5, 0, 2]]
    assert mg.vmap(received, (None, 0))(values, np.stack([TARGETS, 2 - TARGETS])).tolist() == [[2, 0, 5], [5, 0, 2]]


@pytest.mark.parametrize("shape", [(4,), (2, 1, 4), (0, 4)])
def test_a_sparse_product_takes_any_leading_axes_and_keeps_float32(shape):
    x, matrix = np.ones(shape, np.float32), DENSE.astype(np.float32)
    assert_array_equal((Tensor(x) @ scipy.sparse.lil_array(matrix)).numpy(), x @ matrix, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrap", [Tensor, np.asarray])
def test_a_change_to_the_matrix_is_seen_by_later_calls_only(backend, wrap):
    matrix, x = scipy.sparse.csr_array(DENSE), Tensor(X, requires_grad=True)
    compiled, before = mg.compile(times(matrix), backend=backend), (x @ matrix).sum()
    compiled(wrap(X))
    matrix.data *= 2
    before.backward()
    assert_allclose(x.grad.numpy(), np.ones((3, 3)) @ DENSE.T)
    assert_allclose(np.asarray(compiled(wrap(X))), X @ (2 * DENSE))


def test_memory_follows_the_number_of_entries():
    size = 200_000
    matrix, edges = scipy.sparse.eye_array(size, format="csr"), np.arange(size)[::-1]

    def loss(x):
        total = np.zeros_like(x)
        np.add.at(total, edges, x @ matrix)
        return np.sum(total**2)

    tracemalloc.start()
    try:
        slope, peak = mg.grad(loss)(np.ones(size)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (slope == 2).all() and peak < 30 * 8 * size


def test_mistakes_get_their_remedy():
    matrix, x = scipy.sparse.csr_array(DENSE), Tensor(X, requires_grad=True)
    with pytest.raises(GraphError, match=r"\(t\.T @ a\.T\)\.T") as caught:
        matrix @ x
    assert "np.dot" not in str(caught.value)
    assert_allclose((x.T @ matrix.T).T.numpy(), DENSE @ X)
    with pytest.raises(ShapeError, match="a row for each column"):
        x.T @ matrix
    with pytest.raises(UnsupportedError, match=r"Start from mg\.Tensor"):
        np.add.at(np.zeros((3, 4)), TARGETS, x)
    with pytest.raises(CompileError, match="tocsr"):
        mg.compile(times(matrix.tolil()))(x)
