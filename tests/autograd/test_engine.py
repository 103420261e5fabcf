"""The graph, the backward pass and the promises that Tensor makes."""

import copy
import gc
import math
import pickle
import threading
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
from checking import gradient, leaf

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import GraphError, ShapeError, UnsupportedError
from minigrad.ops import plain


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.sweep
def test_a_deep_graph_is_differentiated_and_freed_without_recursion():
    x = y = leaf(1)
    for _ in range(100_000):
        y = y * 1.0001
    y.backward()
    del y
    assert x.grad.item() == pytest.approx(22015.456, rel=1e-7)


def test_a_shared_node_is_visited_once():
    calls = []
    traced = mg.op(lambda x: x + 0)
    traced.defvjp(lambda g, out, x: calls.append(g) or g)
    x = leaf(1)
    y = traced(x)
    for _ in range(40):
        y = y + y
    y.backward()
    assert x.grad.item() == 2**40 and len(calls) == 1


def test_a_second_backward_needs_retain_graph():
    x = leaf(2)
    y = 3 * x**2
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(GraphError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 24


def test_leaves_do_not_share_a_gradient_buffer():
    a, b = leaf([1, 2]), leaf([1, 2])
    for _ in range(2):
        ((a.reshape(2, 1) + b.reshape(2, 1)) * [[3], [4]]).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [6, 8]
    a.grad = b.grad = None
    (a + b).backward([1, 1])
    assert not np.shares_memory(a.grad.numpy(), b.grad.numpy())


@pytest.mark.parametrize("holder", [np.array, list, pd.Series, Tensor])
def test_data_changed_before_backward(holder):
    x, buffer = leaf([1, 1]), holder([2.0, 3.0])
    y = x * buffer
    buffer[:] = [9, 9]
    y.sum().backward()
    assert x.grad.tolist() == [2, 3]


@pytest.mark.parametrize("holder", [np.array, list, pd.Series, Tensor])
def test_an_index_changed_before_backward(holder):
    x, index = leaf([1, 1]), holder([0, 0])
    y = x[index]
    index[:] = [1, 1]
    y.sum().backward()
    assert x.grad.tolist() == [2, 0]


def test_a_weight_updated_before_backward_is_differentiated_at_its_old_value():
    w = leaf(3)
    y = w**3
    with mg.no_grad():
        w -= 1
    (slope,) = mg.autograd.grad(y, w, create_graph=True)
    assert (w.item(), slope.item(), mg.autograd.grad(slope, w)[0].item()) == (2, 27, 18)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: (x[[2, 0, 2, 2]] * [1, 2, 3, 4]).sum(), [1, 1, 1], [2, 0, 8]),
        (lambda x: (x.reshape(2, 1) + np.zeros((2, 0))).sum(), [1, 1], [0, 0]),
        (lambda x: x.sum() * x.mean() * x.max(), 2, 12),
        (lambda x: (np.array([2.0, 3]) * x + (np.array([1.0, 1]) - x)).sum(), [5, 5], [1, 2]),
        (lambda x: (pd.Series([2.0, 3]) * x + (pd.Series([1.0, 1]) - x)).sum(), [5, 5], [1, 2]),
        (lambda x: (pd.DataFrame([[1.0, 2], [3, 4]]) * x).sum(), [5, 5], [4, 6]),
        (lambda x: ([2, 3] * x + 2 / x + 2**x * 0).sum(), [1, 1], [0, 1]),
        (lambda x: F.sigmoid(x).sum(), [-800, 800], [0, 0]),
    ],
    ids=[
        "repeats",
        "broadcast to nothing",
        "0-d",
        "array left",
        "Series left",
        "DataFrame left",
        "reflected",
        "saturation",
    ],
)
def test_awkward_gradients(f, x, expected):
    assert gradient(f, x) == expected


def test_float32_is_kept():
    x = leaf([1, 2], np.float32)
    y = x.max() * 0.5 + x.mean()
    y.backward()
    assert y.dtype == x.grad.dtype == np.float32 and x.grad.tolist() == [0.5, 1]


def test_intermediates_are_freed_without_the_collector(no_collector):
    x = leaf(np.ones(100))
    middle = x.exp()
    saved, y = weakref.ref(plain(middle)), middle**2
    del middle
    assert saved() is not None
    del y
    assert saved() is None


def test_backward_frees_saved_arrays_while_the_loss_is_still_held():
    middle = leaf(np.ones(100)).exp()
    saved, loss = weakref.ref(plain(middle)), (middle**2).sum()
    del middle
    loss.backward()
    assert saved() is None


@pytest.mark.sweep
def test_training_leaves_nothing_behind_with_the_collector_off(no_collector):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    optimizer, x, y = optim.Adam(model.parameters()), np.ones((5, 3)), np.zeros(5, int)

    def memory_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = memory_after(600), memory_after(2000)
    tracemalloc.stop()
    assert late - early < 8000 and gc.collect() == 0  # A single leaked pointer per step would be 16,000 bytes.


def test_grad_mode_is_per_thread():
    x, seen = leaf(1), []
    with mg.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
    assert seen == [True, False]


def test_no_grad_decorates_and_ends_with_an_error():
    x = leaf(1)
    assert not mg.no_grad()(lambda: x * 2)().requires_grad
    with pytest.raises(ZeroDivisionError), mg.no_grad():
        raise ZeroDivisionError
    assert (x * 2).requires_grad


def test_derivatives_of_any_order():
    x = leaf(2)
    y, found = x**4, []
    for _ in range(6):
        (y,) = mg.autograd.grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [32, 48, 48, 24, 0, 0] and x.grad is None
    (slope,) = mg.autograd.grad(3 * x, x, create_graph=True)
    assert mg.autograd.grad(slope, x)[0].item() == 0


def test_grad_takes_several_outputs_and_intermediate_inputs():
    x = leaf([1, 2])
    h = x * 3
    for_h, for_x = mg.autograd.grad([h * h, x.sum()], [h, x], [[1, 10], None])
    assert for_h.tolist() == [6, 120] and for_x.tolist() == [19, 361]
    with pytest.raises(GraphError, match="not computed from input 1"):
        mg.autograd.grad((x * 2).sum(), [x, leaf(1)])


def test_only_leaves_and_retained_results_keep_grad():
    h = leaf(1) * 2
    (h * 5).backward()
    with pytest.warns(UserWarning, match="retain_grad"):
        assert h.grad is None


def assign_into_an_array(t):
    np.zeros(1)[:] = t


def add_into_an_array(t):
    total = np.zeros(())
    total += t


@pytest.mark.parametrize(
    "drop",
    [
        np.asarray,
        float,
        int,
        math.exp,
        Tensor,
        lambda t: np.mean([t, t]),
        lambda t: np.array([t, t]),
        lambda t: t * [t],
        assign_into_an_array,
        add_into_an_array,
        np.ptp,
        np.cbrt,
    ],
)
def test_the_graph_is_never_dropped_silently(drop):
    t = leaf(2)
    with pytest.raises((GraphError, UnsupportedError), match="np.stack|@mg.op|a = a \\+ t"):
        drop(t)
    drop(t.detach())
    with mg.no_grad():
        drop(t)


def test_a_function_or_keyword_without_a_rule_is_named():
    x = leaf([1, 2])
    with pytest.raises(UnsupportedError, match="np.linalg.eig"):
        np.linalg.eig(np.diag(x))
    with pytest.raises(UnsupportedError, match="np.sum.*where"):
        np.sum(x, where=[True, False])
    with pytest.raises(UnsupportedError, match="axis="):
        x.sum(dim=0)
    assert np.sum(x.detach(), where=[True, False]) == 1


def test_the_explicit_ways_out():
    t = leaf(1.23456)
    assert (t.item(), t.numpy(), t.tolist(), f"{t:.3f}") == (1.23456, 1.23456, 1.23456, "1.235")
    with pytest.raises(ValueError, match="read-only"):
        leaf([1]).numpy()[0] = 2


def test_the_usual_manual_updates_work_and_leave_snapshots_alone():
    p = leaf([1, 2])
    seen = [p.numpy(), p.detach()]
    (p * p).sum().backward()
    seen.append(p.grad)
    with mg.no_grad():
        p -= 0.25 * p.grad
    p.data -= np.float64(0.25)
    p.data[0] = 7
    p.grad.zero_()
    assert (p.tolist(), p.grad.tolist(), p.requires_grad) == ([7, 0.75], [0, 0], True)
    assert [each.tolist() for each in seen] == [[1, 2], [1, 2], [2, 4]]
    with pytest.raises(GraphError, match="no_grad"):
        p -= 1
    with pytest.raises(ShapeError):
        p.data = [1, 2, 3]


def test_in_place_operators_follow_numpy():
    def run(x):
        array, number = x * 1, x.sum()
        same_array, same_number = array, number
        array *= x
        number += 1
        return same_array.sum() + same_number

    assert run(leaf([2, 3])).item() == run(np.array([2.0, 3])) and gradient(run, [2, 3]) == [5, 7]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copied_leaf_is_a_separate_leaf(clone):
    x = nn.Parameter([1.0])
    (x * 2).backward()
    twin = clone(x)
    (twin * 3).backward()
    assert type(twin) is nn.Parameter and (x.grad.item(), twin.grad.item()) == (2, 5)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_copying_a_result_keeps_its_graph(clone):
    assert mg.grad(lambda x: clone(x) * 3)(1.0) == 3


def test_freezing_for_a_while_keeps_an_earlier_graph_connected():
    w = leaf(2)
    y = w * 3
    w.requires_grad = False
    w.requires_grad = True
    y.backward()
    assert w.grad.item() == 3


def test_numpy_writes_into_a_tensor_that_is_not_recorded():
    w = leaf(np.full((2, 2), 5))
    with mg.no_grad():
        np.clip(w, 0, 2, out=w)
        np.fill_diagonal(w, 0)
    assert w.tolist() == [[0, 2], [2, 0]] and w.requires_grad


def test_repr():
    x = leaf([1, 2.5], np.float32)
    assert repr(x) == "Tensor([1. , 2.5], dtype=float32, requires_grad=True)"
    assert repr(x.astype(float).sum()) == "Tensor(3.5, op=sum)"


def test_manual_seed_repeats_the_weights():
    def weights(seed):
        mg.manual_seed(seed)
        return nn.Linear(3, 2).weight.tolist()

    assert weights(1) == weights(1) != weights(2)
