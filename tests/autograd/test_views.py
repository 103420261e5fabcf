"""A write gives NumPy's result, or raises."""

import copy
import operator
import random
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.errors import GraphError
from minigrad.ops import index

ASSIGNMENTS = [
    "z[0][1] = v",
    "z.T[1] = v",
    "z.reshape(-1)[3] = v",
    "z[:, ::-1][0][0] = v",
    "row = z[1]; row += v; row *= v",
    "z[0] += v",
    "z[0], z[1] = z[1] * v, z[0] * v",
    "z[z > 2.5] = v",
    "z[[0, 1]][0] = v",
    "z.flatten()[0] = v",
    "for row in z: row *= v",
    "np.multiply(z, v, out=z)",
    "z *= -v; z.sort()",
    "row = z[0]; z[0, 1] = v; z[1] = row",
    "top, bottom = z; top += v; bottom *= top",
    "column = z.T[0]; z *= v; z[1] = column",
    "flat = z.T.ravel(); flat *= v",
    "z[0], z[1] = z[1], z[0]",
    "np.einsum('ii->i', z)[:] = v",
    "np.clip(z, 1.5, v - 1.5, out=z)",
]


@pytest.mark.parametrize("statement", ASSIGNMENTS)
def test_assignment_changes_what_it_changes_in_numpy(statement):
    def f(x):
        z = x[:4].reshape(2, 2) * 1
        exec(statement, {"z": z, "v": x[4], "np": np})
        return z

    x = np.array([1.0, 2, 3, 4, 5])
    assert_array_equal(f(Tensor(x, requires_grad=True)).numpy(), f(x))
    slopes = np.stack([(f(x + 1e-4 * unit) - f(x - 1e-4 * unit)) / 2e-4 for unit in np.eye(5)], -1)
    assert_allclose(mg.jacobian(f)(x), slopes, atol=1e-8)


def test_an_assignment_that_cannot_reach_its_target_raises():
    z, w = Tensor([[0.0, 0], [1, 1]]), nn.Parameter(np.ones((2, 2)))
    row = w.data[0]
    w.data = np.zeros((2, 2))
    for target in (row, w[0], np.broadcast_to(z, (3, 2, 2))):
        with pytest.raises(GraphError):
            target[0] = 5
    w.data[0][1] = 1
    assert z.tolist() == [[0, 0], [1, 1]] and w.tolist() == [[0, 1], [0, 0]]


def test_a_second_write_through_a_view_of_a_view_arrives():
    u = Tensor(np.zeros((3, 2)))
    v = u[:, 0][1:]
    v += 1
    v += 1
    assert u[:, 0].tolist() == [0, 2, 2]


def test_ravel_copies_where_numpys_does_and_reshape_does_not():
    m = Tensor([[1.0, 2], [3, 4]])
    c = m[:, 0].ravel()
    c -= c.mean()
    assert m.tolist() == [[1, 2], [3, 4]]
    m[:, 0].reshape(-1)[:] = 0
    large = Tensor(np.zeros((30, 2)))
    large[0].ravel()[0] = 1
    assert large[0, 0] == 1
    assert m.tolist() == [[0, 2], [0, 4]]


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_aliasing_is_the_same_compiled_whatever_the_memory_order(backend):
    def through_a_copy(x):
        y = Tensor(x).T.copy()
        y.ravel()[::3] = 0
        return y

    def directly(x):
        y = Tensor(x) * 1
        y.ravel()[::3] = 0
        return y

    x, compiled = np.arange(1.0, 7).reshape(2, 3), mg.compile(through_a_copy, backend=backend)
    for data in (x, np.asfortranarray(x), x):
        assert compiled(data).tolist() == [[0, 4], [2, 0], [3, 6]]
    compiled = mg.compile(directly, backend=backend)
    assert compiled(x).tolist() == directly(x).tolist() == [[0, 2, 3], [0, 5, 6]]
    for function in (compiled, directly):
        with pytest.raises(GraphError, match="not in C order"):
            function(np.asfortranarray(x))


def test_a_reshape_of_a_result_that_nobody_else_holds_may_be_written():
    h = (Tensor(np.ones((2, 3))).T * 2).reshape(-1)
    h += 1
    assert h.tolist() == [3] * 6


@pytest.mark.parametrize("update", [operator.iand, operator.ior, operator.ixor])
def test_logical_updates_reach_the_base(update):
    expected, other = np.array([True, False, True]), np.array([False, True])
    mask = Tensor(expected)
    update(mask[:2], other), update(expected[:2], other)
    assert mask.tolist() == expected.tolist() != [True, False, True]


def test_a_0d_tensor_is_changed_in_place_every_time():
    same = total = Tensor(0.0)
    total += 1
    total += 1
    assert same.item() == 2


def test_a_write_that_pytorch_would_send_to_a_parameter_arrives_or_raises():
    w = nn.Parameter([[1.0, 2], [3, 4]])
    w.grad = np.ones((2, 2))
    for write in (
        lambda: w.detach().zero_(),
        lambda: w.detach()[0].zero_(),
        lambda: w[0].detach().zero_(),
        lambda: w.grad.detach().zero_(),
        lambda: nn.init.constant_(w[0, 0], 0),
    ):
        with pytest.raises(GraphError, match=r"t\.data"):
            write()
    nn.init.constant_(w[0], 0)
    assert w.tolist() == [[0, 0], [3, 4]] and w.grad.tolist() == [[1, 1], [1, 1]]


def test_a_detached_tensor_may_be_written_once_it_stands_alone():
    x = Tensor([1.0], requires_grad=True)
    x = x.detach()
    x -= 0.5
    w = nn.Parameter([1.0])
    twin = w.detach()
    twin.requires_grad = True
    with mg.no_grad():
        twin -= 1
    assert (x.item(), w.item(), twin.item()) == (0.5, 1, 0)


def test_a_piece_of_a_parameter_cannot_be_trained_on_after_an_update():
    w = nn.Parameter([0.0, 0])
    (a, b), optimizer = w, optim.SGD([w], lr=0.1)
    with pytest.raises(GraphError, match="Take it again"):
        for _ in range(50):
            optimizer.zero_grad()
            ((a - 3) ** 2 + (b - 3) ** 2).backward(retain_graph=True)
            optimizer.step()
    assert w.tolist() == pytest.approx([0.6, 0.6]) and (a.item(), np.stack([a, b]).tolist()) == (0, [0, 0])


@pytest.mark.parametrize("use", [lambda t: t, lambda t: t[:], lambda t: t.copy(), lambda t: np.concatenate([t, t], 1)])
def test_a_transpose_kept_across_a_load_is_refused_also_when_predicting(use):
    encoder = nn.Linear(3, 2)
    tied, before = encoder.weight.T, encoder.weight.numpy().T
    encoder.load_state_dict(nn.Linear(3, 2).state_dict())
    with pytest.raises(GraphError, match="Take it again"), mg.no_grad():
        np.ones(3) @ use(tied)
    assert_array_equal(tied.numpy(), before)


@pytest.mark.parametrize("shuffle", [np.random.default_rng(0).shuffle, np.random.shuffle, random.Random(0).shuffle])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_shuffle_of_rows_is_refused_before_it_loses_one(shuffle):
    matrix, vector = Tensor(np.arange(16.0).reshape(8, 2)), Tensor(np.arange(8.0))
    with pytest.raises(GraphError, match="permutation"):
        shuffle(matrix)
    shuffle(vector)
    assert matrix.ravel().tolist() == list(range(16)) and sorted(vector.tolist()) == list(range(8))


@pytest.mark.sweep
@pytest.mark.parametrize("row", [(), (3,)])
def test_a_recurrence_by_assignment_takes_memory_in_proportion(row):
    def last(p, steps):
        y = np.ones_like(p, shape=(steps, *row))
        for i in range(1, steps):
            y[i] = y[i - 1] * p
        return y[-1].sum()

    def peak(steps):
        tracemalloc.start()
        assert mg.grad(last)(1.0, steps) == (steps - 1) * np.prod(row)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1600) < 5 * peak(400)


def test_a_write_does_no_work_for_other_views_and_a_long_chain_is_no_recursion(monkeypatch):
    table, calls, forward = Tensor(np.zeros((1000, 2))), [], index.getitem.forward
    rows = list(table)
    monkeypatch.setattr(index.getitem, "forward", lambda x, index: calls.append(1) or forward(x, index=index))
    for row in rows:
        row += 1
    assert len(calls) <= 1000 and (table.numpy() == 1).all()
    view = line = Tensor(np.zeros(3002))
    for _ in range(3000):
        view = view[1:]
    view += 1
    assert line.numpy().nonzero()[0].tolist() == [3000, 3001] and view.tolist() == [1, 1]


def test_a_view_taken_under_no_grad_cannot_be_written_while_recording():
    h = Tensor([1.0, 2], requires_grad=True) * 2
    with mg.no_grad():
        first = h[:1]
    with pytest.raises(GraphError, match="Take the view again"):
        first *= 3


def test_an_index_that_changes_later_does_not_move_a_view():
    z, end = Tensor([1.0, 2, 3]), np.array(1)
    head = z[:end]
    end += 1
    z *= 2
    assert head.tolist() == [2]


def test_a_view_of_plain_data_joins_the_graph_when_its_base_does():
    with mg.no_grad():
        state = Tensor(np.zeros((3, 2)))
        previous = state[0]
    p = nn.Parameter(2.0)
    state[0] = p * np.ones(2)
    state[1] = previous * p
    state.sum().backward()
    assert p.grad.item() == 10


@pytest.mark.parametrize("make", [nn.Buffer, partial(nn.Parameter, requires_grad=False)])
def test_what_is_read_from_a_buffer_or_a_frozen_parameter_stays_as_it_was(make):
    held = make([1.0, 2])
    head = held[:1]
    held.data = [3, 4]
    assert head.tolist() == [1]
    with pytest.raises(GraphError, match="Take it again"):
        head * 2
    held[:1][0] = 5
    assert held.tolist() == [5, 4]


@pytest.mark.parametrize("cut", [lambda t: t[0], lambda t: t.detach()[0], lambda t: np.broadcast_to(t[0, :1], 2)])
def test_a_view_that_becomes_a_leaf_has_values_of_its_own(cut):
    data = nn.Buffer(np.ones((3, 2)))
    x = cut(data)
    x.requires_grad = True
    (x * x).sum().backward()
    optim.SGD([x], lr=0.25).step()
    assert x.tolist() == [0.5, 0.5] and (data.numpy() == 1).all()


def test_a_0d_parameter_is_still_an_array_after_a_step():
    w = nn.Parameter(1.0)
    w.backward()
    optim.SGD([w], lr=0.5).step()
    w.data.reshape(-1)[0] = 5
    w.grad.ravel()[0] = 0
    assert (w.item(), w.grad.item()) == (5, 0)


def test_astype_without_a_copy_is_the_same_tensor():
    t = Tensor([1.0])
    assert t.astype(float, copy=False) is t and t.astype(float) is not t


def test_a_copied_model_has_a_view_of_its_own_parameter():
    model = nn.Linear(2, 1)
    model.tied = model.weight.T
    twin = copy.deepcopy(model)
    twin.tied.sum().backward()
    assert model.weight.grad is None and twin.weight.grad.tolist() == [[1, 1]]


def test_a_slice_of_a_parameter_that_was_taken_under_no_grad_goes_out_of_date_too():
    w = mg.nn.Parameter([1.0, 2.0])
    with mg.no_grad():
        part = w[:1]
    w.data = [3.0, 4.0]
    with pytest.raises(GraphError, match="old values"):
        part * 2
    assert part.detach().tolist() == [1]
