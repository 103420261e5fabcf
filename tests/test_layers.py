"""Every layer, loss and op goes through the checker, and a new one fails here until it does."""

import copy
import pickle
import pkgutil
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, ops, optim
from minigrad.autograd.graph import Node
from minigrad.errors import DataError, ShapeError, StateError
from minigrad.ops.op import NUMPY_FUNCTIONS, Op
from minigrad.ops.queries import COMPARISONS, QUERIES
from minigrad.testing import check_gradients, check_module
from minigrad.testing import strategies as S

f32 = np.float32
unit = lambda *shape: S.arrays(shape, low=0.05, high=0.95)


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.2)


class Unrolled(nn.Module):
    def __init__(self, cell):
        self.cell = cell

    def forward(self, x):
        return self.cell(x, self.cell(-x))


ACTIVATIONS = [
    nn.Sigmoid,
    nn.Tanh,
    nn.ReLU,
    nn.LeakyReLU,
    nn.ELU,
    nn.SiLU,
    nn.GELU,
    nn.Softplus,
    nn.Softmax,
    nn.LogSoftmax,
]
LAYERS = [
    *((activation(), (3,)) for activation in ACTIVATIONS),
    (nn.GELU("tanh"), (3,)),
    (nn.Softplus(2, 3), (3,)),
    (nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.3), nn.Flatten()), (2, 3)),
    (nn.Embedding(4, 2), S.labels((2, 3), 4)),
    (nn.Conv1d(2, 2, 2, padding="same", dilation=3), (2, 3)),
    (nn.Conv2d(2, 4, (2, 3), stride=2, padding=1, groups=2), (2, 3, 2)),
    (nn.MaxPool2d(2, stride=1, padding=1), (1, 2, 3)),
    (nn.AvgPool2d(2, padding=1, count_include_pad=False), (1, 2, 3)),
    (nn.LayerNorm(3), (2, 3)),
    (nn.BatchNorm1d(2, momentum=None), (2, 3)),
    (nn.BatchNorm2d(2), (2, 2, 1)),
    (Unrolled(nn.GRUCell(2, 2)), (2,)),
    (Unrolled(nn.LSTMCell(2, 2)), (2,)),
    (Attention(), (2, 3), (3, 3), (3, 1)),
    (nn.MSELoss(), (3,), (3,)),
    (nn.L1Loss(reduction="sum"), (3,), (3,)),
    (nn.HuberLoss(reduction="none", delta=0.7), (3,), (3,)),
    (nn.BCELoss([1, 2, 3]), unit(2, 3), unit(2, 3)),
    (nn.BCEWithLogitsLoss(pos_weight=[1, 2, 3]), S.arrays((2, 3)), unit(2, 3)),
    (nn.NLLLoss([1, 2, 3], ignore_index=1), S.arrays((4, 3)), S.labels(4, 3)),
    (nn.CrossEntropyLoss(), S.arrays((2, 3)), S.labels(2, 3)),
    (nn.CrossEntropyLoss(label_smoothing=0.1), S.arrays((2, 3, 2)), S.labels((2, 2), 3)),
    (nn.CrossEntropyLoss([1, 2, 3]), S.arrays((2, 3)), unit(2, 3)),
]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: type(case[0]).__name__)
def test_a_layer_has_right_first_and_second_derivatives(case, seed):
    check_module(*case, order=2, seed=seed, examples=20)


def test_every_public_layer_is_checked():
    checked = {type(module) for layer, *_ in LAYERS for module in layer.modules()}
    public = {kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)}
    assert public - checked == {nn.Module}


def test_every_op_with_a_rule_and_every_numpy_function_is_checked(monkeypatch):
    recorded, called, make_node = set(), set(), Node.__init__
    monkeypatch.setattr(Node, "__init__", lambda node, op, *rest: recorded.add(op) or make_node(node, op, *rest))
    dispatch = Tensor.__array_function__
    monkeypatch.setattr(Tensor, "__array_function__", lambda t, f, *rest: called.add(f) or dispatch(t, f, *rest))
    for function, strategy in CASES.values():
        check_gradients(function, strategy, order=2, examples=8)
    for case in LAYERS:
        check_module(*case, order=2, examples=5)

    modules = [import_module(f"minigrad.ops.{module.name}") for module in pkgutil.iter_modules(ops.__path__)]
    declared = {op for module in modules for op in vars(module).values() if isinstance(op, Op)}
    assert {op for op in declared if op.rules or op.joint_rule} - recorded == set()
    functions = {f for f in NUMPY_FUNCTIONS if not isinstance(f, np.ufunc) and f.__module__.startswith("numpy")}
    assert functions - called - {*QUERIES, *COMPARISONS} == set()


@pytest.mark.parametrize(("dtype", "reach", "rtol"), [(f32, 5, 4e-6), (np.float64, 8, 1e-12)])
@pytest.mark.parametrize("size", [101, 1001, 100_001])
def test_exact_gelu_is_accurate_in_the_tail_too(dtype, reach, rtol, size):
    x = np.linspace(-reach, reach, size, dtype=dtype)
    assert_allclose(F.gelu(x).numpy(), x * scipy.special.ndtr(x.astype(float)), rtol=rtol)


def gradient(f, values):
    x = Tensor(values, requires_grad=True)
    f(x).backward()
    return x.grad.numpy()


def test_huge_logits():
    assert F.cross_entropy(f32([3e8, 3e8, 3e8]), 0).item() == pytest.approx(1.0986123)


def test_a_fully_masked_row():
    mask = np.array([[0, 0, -np.inf], [-np.inf] * 3])
    assert_array_equal(gradient(lambda x: F.softmax(x + mask)[0, 0], np.zeros((2, 3))), [[0.25, -0.25, 0], [0, 0, 0]])


def test_confident_and_wrong():
    assert gradient(lambda z: F.binary_cross_entropy_with_logits(z, 0), f32(20)) == 1
    with pytest.raises(DataError, match="BCEWithLogitsLoss"):
        F.binary_cross_entropy(F.sigmoid(f32(20)), 0)
    assert F.binary_cross_entropy([1.0, 0.0], [1, 0]).item() == 0


def test_clipping_does_not_overflow():
    w = nn.Parameter(f32([0, 0]))
    w.grad = [3e20, 4e20]
    assert nn.utils.clip_grad_norm_([w, w], 1).item() == pytest.approx(5e20)
    assert_allclose(w.grad.numpy(), f32([0.6, 0.8]), rtol=2e-7, strict=True)
    w.grad = [1.5e38, 2e38]
    nn.utils.clip_grad_norm_(w, 1e-7)
    assert_allclose(w.grad.numpy(), f32([0.6e-7, 0.8e-7]), rtol=2e-7, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, mg.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("order", "norm"), [(2, 13), (1, 19), (np.inf, 12)])
def test_clipping_at_every_scale(wrap, order, norm):
    a, b = nn.Parameter(f32([[0, 0]])), nn.Parameter(f32(0))
    clip = wrap(lambda: nn.utils.clip_grad_norm_([a, b], 2, order))
    for scale in (1, 1e-3, 0, 1e-30, 1e30, 1):
        a.grad, b.grad = [[3 * scale, -4 * scale]], 12 * scale
        assert_allclose(clip().item(), norm * scale, rtol=2e-7)
        assert_allclose(b.grad.numpy(), f32(12 * min(scale, 2 / norm)), rtol=1e-6, strict=True)


def test_batch_norm_refuses_one_sample_in_training_and_changes_nothing():
    layer = nn.BatchNorm1d(2)
    with pytest.raises(ShapeError, match="more than one value"):
        layer([[1, 5]])
    assert layer.num_batches_tracked.item() == 0 and layer.eval()([[1, 5]]).shape == (1, 2)


def test_a_step_leaves_grad_alone():
    w = nn.Parameter([1.0])
    w.grad = [2]
    optimizer = optim.SGD([w], lr=0.1, momentum=0.9, weight_decay=0.5, nesterov=True)
    optimizer.step()
    optimizer.step()
    assert w.grad.item() == 2


def test_a_loaded_optimizer_shares_nothing():
    w = nn.Parameter([1.0])
    w.grad = [2]
    a, b = optim.Adam([w]), optim.Adam([w])
    a.step()
    saved = a.state_dict()
    b.load_state_dict(saved)
    before = copy.deepcopy(saved)
    a.step()
    saved["state"][0]["exp_avg"][:] = 9
    np.testing.assert_equal(b.state_dict(), before)
    for other in (optim.SGD([w]), optim.Adam([nn.Parameter([1.0, 2])])):
        with pytest.raises(StateError):
            other.load_state_dict(before)


@pytest.mark.parametrize("wrap", [lambda step: step, mg.compile], ids=["eager", "compiled"])
def test_the_moments_of_dead_units_do_not_stay_subnormal(wrap):
    w = nn.Parameter(f32([1]))
    optimizer = optim.Adam([w])
    step = wrap(optimizer.step)
    for count in range(1100):
        w.grad = [count == 0]
        step()
    assert optimizer.state[0]["exp_avg"] == 0 < optimizer.state[0]["exp_avg_sq"]


@pytest.mark.parametrize(
    "make",
    [optim.AdamW, partial(optim.SGD, momentum=0.9), partial(optim.RMSprop, centered=True, momentum=0.5)],
    ids=["AdamW", "SGD", "RMSprop"],
)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["", "", "weights", "state", "skip", "copy"])), max_size=8)
)
def test_parameters_stepped_together_move_as_each_would_alone(make, changes):
    def trained(groups):
        params = [nn.Parameter(np.full(shape, 0.5, f32)) for shape in [(2, 3), (), (0, 2), (3,)]]
        optimizers = [make(params[group], lr=0.1) for group in groups]
        for step, (position, change) in enumerate([(0, ""), (0, ""), *changes, (0, "")]):
            if change == "copy":
                params, optimizers = pickle.loads(pickle.dumps((params, optimizers)))
            for i, param in enumerate(params):
                param.grad = np.cos(step + i + np.arange(param.size).reshape(param.shape)) * param.numpy()
            state = [state for optimizer in optimizers for state in optimizer.state][position]
            if change == "weights":
                params[position].data *= 0.5
            elif change == "state":
                state.update({name: value * 2 for name, value in state.items()})
            params[position].requires_grad = change != "skip"
            for optimizer in optimizers:
                optimizer.step()
            params[position].requires_grad = True
        return [param.numpy() for param in params], [state for each in optimizers for state in each.state]

    np.testing.assert_equal(trained([slice(4)]), trained([slice(i, i + 1) for i in range(4)]))


@pytest.mark.parametrize("dtype", [f32, np.float64])
@pytest.mark.parametrize("layer", [*(kind() for kind in ACTIVATIONS), nn.LeakyReLU(-2), nn.ELU(0.5)], ids=repr)
def test_a_large_batch_is_activated_like_its_rows(layer, dtype):
    x = (np.sin(np.arange(70_000.0) ** 2) * 6).astype(dtype).reshape(-1, 10)
    x[0, :4] = 0, 200, -200, 1e-20
    weights = np.cos(np.arange(10, dtype=dtype))
    both = lambda x: (layer(x).numpy(), gradient(lambda x: (layer(x) * weights).sum(), x))
    for whole, start, end in zip(both(x), both(x[:3]), both(x[-3:])):
        precision = 30 * np.finfo(dtype).eps
        assert_allclose(whole[[0, 1, 2, -3, -2, -1]], np.vstack([start, end]), precision, precision, strict=True)


def test_the_labels_of_a_large_batch_are_picked_and_checked():
    scores, labels = np.sin(np.arange(6000.0)).reshape(-1, 3), np.arange(2000) % 3
    labels[5] = -100
    expected = -np.delete(scores[np.arange(2000), labels % 3], 5).mean()
    assert F.nll_loss(scores, labels).item() == pytest.approx(expected, abs=1e-15)
    for labels[7] in (-1, 3, np.iinfo(np.int64).max):
        with pytest.raises(DataError, match=f"label {labels[7]} "):
            F.nll_loss(scores, labels)


@pytest.mark.parametrize("make", [optim.Adam, partial(optim.SGD, momentum=0.9), partial(optim.RMSprop, momentum=0.5)])
def test_a_step_keeps_the_dtype_that_the_model_was_converted_to(make):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = make(model.parameters())
    for dtype in (f32, f32, np.float64, np.float64, f32, f32, f32):
        model.astype(dtype).zero_grad()
        model([1, 2]).backward()
        optimizer.step()
        assert {param.dtype for param in model.parameters()} == {np.dtype(dtype)}


def test_an_update_that_writes_in_place_is_stopped_before_anything_changes():
    def update(param, grad, state, *, lr):
        if param.size == 2:
            param -= lr * grad
        return param - lr * grad, state

    a, b = nn.Parameter([1.0]), nn.Parameter([1.0, 1])
    (a + b).sum().backward()
    with pytest.raises(ValueError, match="read-only"):
        optim.Optimizer([a, b], update, lr=1).step()
    assert (a.tolist(), b.tolist()) == ([1], [1, 1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_that_keeps_its_last_activation_is_copied_with_its_optimizer(clone):
    model = nn.Sequential(nn.Linear(2, 1))
    model.last = model([1, 2])
    twin, optimizer = clone((model, optim.SGD(model.parameters(), lr=1)))
    twin([1, 2]).backward()
    optimizer.step()
    assert_allclose(model[0].weight.numpy() - twin[0].weight.numpy(), [[1, 2]])


def test_a_failed_load_lists_every_problem_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    before = model.state_dict()
    with pytest.raises(StateError, match=r"(?s)missing: 1.bias.*surplus: 2.bias.*misshapen: 0.bias.*1.weight holds"):
        model.load_state_dict({"0.weight": np.ones((2, 2)), "0.bias": [1], "1.weight": "text", "2.bias": [0]})
    np.testing.assert_equal(model.state_dict(), before)


def test_sequential_is_indexed_sliced_and_named():
    model = nn.Sequential({"first": nn.Linear(2, 3), "act": np.tanh, "last": nn.Linear(3, 1)})
    model.last = nn.Linear(3, 4)
    assert model[-1] is model.last is model["last"] and model([1, 2]).shape == (4,) and model[:2]([1, 2]).shape == (3,)
    assert str(model).endswith("(last): Linear(3, 4)  # 16 parameters\n)\n25 parameters")


def test_apply_reaches_every_module_once_and_inner_ones_first():
    shared, seen = nn.Linear(2, 2), []
    model = nn.Sequential(shared, nn.Sequential(nn.ReLU(), shared))
    model.apply(lambda module: seen.append(module) or (module is shared and nn.init.ones_(module.weight)))
    assert [name for name, _ in model.named_modules()] == ["", "0", "1", "1.0"]
    assert len(seen) == 4 and seen[-1] is model and shared.weight.tolist() == [[1, 1], [1, 1]]


def test_assigning_to_a_buffer_keeps_it_saved_and_keeps_the_graph():
    module, w = nn.Module(), nn.Parameter(0.5)
    module.register_buffer("h", 0)
    old = module.h
    module.h = module.h + 3 * w
    (module.h * w).backward()
    assert (old.item(), module.state_dict()["h"], w.grad.item()) == (0, 1.5, 3)


@pytest.mark.parametrize(
    ("scheme", "std", "bound"),
    [
        (lambda w: nn.init.uniform_(w, -1, 1), 3**-0.5, 1),
        (nn.init.fan_in_uniform_, 1200**-0.5, 0.05),
        (nn.init.fan_in_normal_, 0.05, np.inf),
        (nn.init.xavier_uniform_, (2 / 500) ** 0.5, (6 / 500) ** 0.5),
        (nn.init.xavier_normal_, (2 / 500) ** 0.5, np.inf),
        (nn.init.kaiming_uniform_, (2 / 400) ** 0.5, (6 / 400) ** 0.5),
        (lambda w: nn.init.kaiming_normal_(w, mode="fan_out", nonlinearity="tanh"), 1 / 6, np.inf),
    ],
)
def test_starting_weights_have_their_spread(scheme, std, bound):
    weights = scheme(nn.Linear(400, 100).weight).numpy()
    assert weights.std() == pytest.approx(std, rel=0.015) and abs(weights).max() <= f32(bound)


def test_dropout_keeps_the_mean():
    out = nn.Dropout(0.25)(np.ones(100_000, f32)).numpy()
    assert set(out) == {0, f32(4 / 3)} and out.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.Conv2d(1, 1, 3, padding_mode="reflect"),
        lambda: nn.MaxPool2d(2, ceil_mode=True),
        lambda: optim.Adam([nn.Parameter(1.0)], amsgrad=True),
        lambda: optim.SGD([{"params": []}]),
        lambda: nn.Embedding(3, 2)([-1]),
        lambda: nn.Conv2d(3, 1, 3)(np.ones((1, 8, 8, 3))),
        lambda: nn.Conv2d(1, 1, 5)(np.ones((1, 1, 3, 3))),
        lambda: nn.LSTMCell(2, 2)(np.ones((2, 2)), np.ones((2, 2))),
        lambda: F.scaled_dot_product_attention(*np.ones((3, 2, 2)), attn_mask=np.ones((2, 2), int)),
    ],
)
def test_an_option_or_input_that_we_lack_raises(call):
    with pytest.raises((TypeError, ValueError)):
        call()
