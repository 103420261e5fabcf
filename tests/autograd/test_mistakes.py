"""Mistakes with Tensors end in the right result, or in a message that says what to do."""

import contextlib
import operator
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import (
    BroadcastWarning,
    DataError,
    DTypeError,
    GraphError,
    NonFiniteError,
    ShapeError,
    UnsupportedError,
)


@pytest.mark.parametrize("combine", [lambda a, b: a - b, lambda a, b: b - a, np.subtract, lambda a, b: b * a])
def test_a_column_against_a_vector_by_hand_warns_at_the_users_line(combine):
    column, vector = Tensor(np.ones((3, 1)), requires_grad=True), np.ones(3)
    with pytest.warns(BroadcastWarning, match=r"\[:, 0\].*\[None, :\]") as caught:
        assert combine(column, vector).shape == (3, 3)
    assert caught[0].filename == __file__
    combine(column, vector[None, :]), combine(column[:, 0], vector)
    combine(column[:1], vector[:1])


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda w: (np.log(w - 5) * 2).sum(), "NaN.*first op to go non-finite was log"),
        (lambda w: np.exp(w * 1000).sum(), "infinite.*was exp.*learning rate"),
        (lambda w: (w * [1, np.nan]).sum(), r"input 1 of multiply, data .* nan at index \(1,\).*missing values"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_loss_is_traced_to_its_origin(loss_of, words):
    w = Tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(NonFiniteError, match=words):
        loss_of(w).backward()
    assert w.grad is None
    assert not np.isfinite(mg.value_and_grad(loss_of)([1.0, 2.0])[0])


def test_a_missing_value_is_not_hidden_by_a_weight_of_zero():
    for shape in [(1, 1), (3, 1), (3, 2)]:
        assert np.isnan(F.linear(np.full(shape, np.nan), np.zeros((1, shape[1]))).numpy()).all()


@pytest.mark.parametrize("data", [[1, 2], [True], [1j], np.ones(2, np.float16)])
def test_only_float32_and_float64_can_require_gradients(data):
    with pytest.raises(DTypeError, match="dtype=np.float32|real and imaginary"):
        Tensor(data, requires_grad=True)


def test_a_recorded_value_cannot_become_float16_or_go_into_integers():
    x = Tensor([1.5], requires_grad=True)
    for lose in (lambda: x.astype(np.float16), lambda: Tensor([0]).__setitem__(0, x[0])):
        with pytest.raises(DTypeError):
            lose()


def test_the_wrong_feature_count_names_the_layer_and_the_shape():
    with pytest.raises(ShapeError, match=r"Linear\(4, 8\) expects 4 .* \(4, 150\).*x\.T"):
        nn.Linear(4, 8)(np.ones((4, 150)))
    with pytest.raises(ShapeError, match=r"x\[:, None\]"):
        nn.Linear(1, 1)(np.ones(5))


def test_pytorch_spellings_point_to_ours():
    for mistake, words in [
        (lambda: Tensor(1).view, "reshape"),
        (lambda: nn.ParameterList, "list"),
    ]:
        with pytest.raises(AttributeError, match=words):
            mistake()


def test_a_masked_array_keeps_the_gradient_or_is_refused():
    observed = np.ma.array([2.0, 6])
    assert mg.grad(lambda a: np.sum((a * [1, 3] - observed) ** 2))(1.0) == -20
    with pytest.raises(GraphError, match="filled"):
        mg.grad(lambda a: np.sum((observed - a * [1, 3]) ** 2))(1.0)
    observed[0] = np.ma.masked
    with pytest.raises(DataError, match="masked"):
        mg.grad(lambda a: np.sum((a * [1, 3] - observed) ** 2))(1.0)
    with pytest.raises(DataError, match="masked"):
        Tensor([np.ma.array([1.0, 2]), observed])


@pytest.mark.parametrize(
    "library",
    [
        np.ma.getdata,
        np.ma.array,
        np.ma.sqrt,
        np.ma.masked_invalid,
        lambda t: np.ma.dot(np.ma.array([1.0, 2]), t),
        lambda t: operator.iadd(np.ma.array([1.0, 2]), t),
        lambda t: operator.setitem(np.ma.array([1.0, 2]), ..., t),
        lambda t: scipy.sparse.eye_array(2) @ t,
        lambda t: pd.Series([1.0, 2]).dot(t),
        lambda t: pd.DataFrame(np.eye(2)) @ t,
        pd.Series,
        scipy.stats.norm.logpdf,
        np.vectorize(abs),
        np.polynomial.Polynomial,
    ],
)
def test_no_library_gets_at_the_values_behind_the_graphs_back(library):
    t = Tensor([1.0, 2], requires_grad=True)
    with pytest.raises((GraphError, UnsupportedError, ValueError)):
        library(t)
    assert t.tolist() == [1, 2]


def test_no_library_writes_into_a_tensors_storage():
    t = Tensor([1.0, 2])
    before = t.numpy()
    with contextlib.suppress(ValueError):
        np.ma.getdata(t)[0] = 5
    np.add.at(t, [0, 0], 1)
    assert before.tolist() == [1, 2] and t.tolist() == [3, 2]


def test_ufunc_keywords_act_as_in_numpy():
    t, flags, whole = Tensor([1.5, -2, 3]), Tensor([True] * 3), Tensor([4, 5])
    assert np.greater(t, 1.2, dtype=bool).tolist() == [True, False, True]
    assert np.add(t, 1, dtype=np.float32).dtype == np.float32 and np.isnan(t, out=flags) is flags and not flags.any()
    for lossy in (lambda: np.sqrt(whole, out=whole), lambda: np.add(t, 1, dtype=int)):
        with pytest.raises(TypeError):
            lossy()
    np.negative(t, out=t, where=[True, False, False])
    assert whole.tolist() == [4, 5] and t.tolist() == [-1.5, -2, 3]


@pytest.mark.parametrize("axes", [(-2, -1), (0, 1)])
def test_pytorchs_swap_of_two_axes_is_not_taken_for_an_order(axes):
    q = Tensor([[1.0, 2], [3, 4]])
    with pytest.raises(ShapeError, match="swapaxes"):
        q.transpose(*axes)
    assert q.transpose(axes).tolist() == q.tolist() == q.transpose(*axes[::-1]).T.tolist()


@pytest.mark.parametrize("combine", [lambda p, y: (p - y) ** 2, lambda p, y: (p > 0.5) == y, np.maximum])
def test_a_column_against_a_vector_warns_also_when_nothing_is_recorded(combine):
    with pytest.warns(BroadcastWarning), mg.no_grad():
        combine(nn.Linear(2, 1)(np.ones((3, 2))), np.ones(3))


@pytest.mark.parametrize("wrap", [lambda step: step, *[partial(mg.compile, backend=b) for b in ("numpy", "llvm")]])
@pytest.mark.parametrize("loss_of", [lambda d2, w: np.sqrt(d2 / w).sum(), lambda d2, w: np.sqrt(d2 + w - 2).sum()])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(loss_of, wrap):
    scale = nn.Parameter(2.0)
    optimizer = optim.SGD([scale], lr=0)

    @wrap
    def step(d2):
        optimizer.zero_grad()
        loss_of(d2, scale).backward()
        optimizer.step()

    step(np.array([1.0, 4]))
    with pytest.raises(NonFiniteError, match="sqrt"):
        step(np.array([0.0, 4]))
    assert scale.item() == 2


def test_a_gradient_set_by_hand_is_checked_too():
    w = nn.Parameter(1.0)
    w.grad = np.nan
    with pytest.raises(NonFiniteError, match="No weight was changed"):
        optim.SGD([w]).step()


def test_the_origin_of_a_nan_is_found_through_ops_that_save_no_values():
    w = Tensor(np.ones(100), requires_grad=True)
    with pytest.raises(NonFiniteError, match="non-finite was log"), np.errstate(all="ignore"):
        np.log(-w).reshape(10, 10).T.sum(0).mean().backward()
    y = w * 1
    with pytest.raises(NonFiniteError, match="non-finite was log"), np.errstate(all="ignore"):
        y[0] = np.log(-y[0])
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gradients_that_overflow_as_they_add_up_stop_the_step():
    w = nn.Parameter(np.zeros(2, np.float32))
    for _ in range(2):
        (w * 3e38).sum().backward()
    with pytest.raises(NonFiniteError, match="added up"):
        optim.Adam([w]).step()
