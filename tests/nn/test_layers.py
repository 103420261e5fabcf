"""Every layer, loss and op goes through the checker, and a new one fails here until it does."""

import pkgutil
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, ops, optim
from minigrad.autograd.graph import Node
from minigrad.errors import ShapeError
from minigrad.ops.op import Op
from minigrad.ops.queries import COMPARISONS, QUERIES
from minigrad.ops.registry import NUMPY_FUNCTIONS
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


class Branches(nn.Module):
    def __init__(self):
        self.parts = nn.ModuleDict({"first": nn.ModuleList([nn.Identity()])})
        self.attention = nn.MultiheadAttention(2, 2, add_bias_kv=True, batch_first=True)

    def forward(self, x):
        return self.attention(self.parts["first"][0](x), x, x, is_causal=True)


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
    (nn.Embedding(4, 2, padding_idx=0), S.labels((2, 3), 4)),
    (nn.Conv1d(2, 2, 2, padding="same", dilation=3), (2, 3)),
    (nn.Conv2d(2, 4, (2, 3), stride=2, padding=1, groups=2), (2, 3, 2)),
    (nn.MaxPool2d(2, stride=1, padding=1), (1, 2, 3)),
    (nn.AvgPool2d(2, padding=1, count_include_pad=False), (1, 2, 3)),
    (nn.LayerNorm(3), (2, 3)),
    (nn.BatchNorm1d(2, momentum=None), (2, 3)),
    (nn.BatchNorm2d(2), (2, 2, 1)),
    (Unrolled(nn.GRUCell(2, 2)), (2,)),
    (Unrolled(nn.LSTMCell(2, 2)), (2,)),
    (nn.RNN(2, 2, nonlinearity="relu", batch_first=True), (2, 2)),
    (nn.GRU(1, 2, bidirectional=True, batch_first=True), (2, 1)),
    (nn.LSTM(1, 2, proj_size=1, batch_first=True), (2, 1)),
    (nn.LSTM(1, 2, batch_first=True), (3, 1)),
    (nn.Sequential(lambda x: x @ scipy.sparse.eye_array(3, 2, k=-1, dtype=np.float32)), (2, 3)),
    (Branches(), (2, 2)),
    (Attention(), (2, 3), (3, 3), (3, 1)),
    (nn.MSELoss(), (3,), (3,)),
    (nn.L1Loss(reduction="sum"), (3,), (3,)),
    (nn.HuberLoss(reduction="none", delta=0.7), (3,), (3,)),
    (nn.BCELoss([1, 2, 3]), unit(2, 3), unit(2, 3)),
    (nn.BCEWithLogitsLoss(pos_weight=[1, 2, 3]), S.arrays((2, 3)), unit(2, 3)),
    (nn.NLLLoss([1, 2, 3], ignore_index=1), S.arrays((4, 3)), S.labels(4, 3)),
    (nn.NLLLoss(), S.arrays((4, 3)), S.labels(4, 3)),
    (nn.CrossEntropyLoss(), S.arrays((2, 3)), S.labels(2, 3)),
    (nn.CrossEntropyLoss(label_smoothing=0.1), S.arrays((2, 3, 2)), S.labels((2, 2), 3)),
    (nn.CrossEntropyLoss([1, 2, 3]), S.arrays((2, 3)), unit(2, 3)),
]


@pytest.mark.sweep
@pytest.mark.parametrize("case", LAYERS, ids=lambda case: type(case[0]).__name__)
def test_a_layer_has_right_first_and_second_derivatives(case, seed):
    check_module(*case, order=2, seed=seed, examples=20)


def test_every_public_layer_is_checked():
    checked = {type(module) for layer, *_ in LAYERS for module in layer.modules()}
    public = {kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)}
    assert public - checked == {nn.Module}


@pytest.mark.sweep
def test_every_op_with_a_rule_and_every_numpy_function_is_checked(monkeypatch):
    recorded, called, make_node = set(), set(), Node.__init__
    monkeypatch.setattr(
        Node, "__init__", lambda node, op, *rest: recorded.add(getattr(op, "several", op)) or make_node(node, op, *rest)
    )
    dispatch = Tensor.__array_function__
    monkeypatch.setattr(Tensor, "__array_function__", lambda t, f, *rest: called.add(f) or dispatch(t, f, *rest))
    for function, strategy in CASES.values():
        check_gradients(function, strategy, order=2, examples=14)
    for case in LAYERS:
        check_module(*case, order=2, examples=5)

    modules = [import_module(module.name) for module in pkgutil.walk_packages(ops.__path__, "minigrad.ops.")]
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


def test_a_fully_masked_row():
    mask = np.array([[0, 0, -np.inf], [-np.inf] * 3])
    assert_array_equal(gradient(lambda x: F.softmax(x + mask)[0, 0], np.zeros((2, 3))), [[0.25, -0.25, 0], [0, 0, 0]])


def test_batch_norm_refuses_one_sample_in_training_and_changes_nothing():
    layer = nn.BatchNorm1d(2)
    with pytest.raises(ShapeError, match="more than one value"):
        layer([[1, 5]])
    assert layer.num_batches_tracked.item() == 0 and layer.eval()([[1, 5]]).shape == (1, 2)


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


@pytest.mark.parametrize("wrap", [lambda f: f, *[partial(mg.compile, backend=b) for b in ("numpy", "llvm")]])
def test_batch_norm_keeps_its_digits_in_float32(wrap):
    assert not wrap(nn.BatchNorm1d(2))(np.full((1000, 2), 101325.3, f32)).numpy().any()
    x = (48.85 + 0.02 * np.random.default_rng(0).standard_normal((200_000, 2))).astype(f32)
    exact = (x - x.mean(0, float)) / np.sqrt(x.var(0, float) + 1e-5)
    assert_allclose(wrap(nn.BatchNorm1d(2))(x).numpy(), exact, atol=1e-3)


def test_padding_never_gets_the_gradient_of_a_maximum():
    pooled = lambda x: np.exp(F.max_pool2d(x, (1, 2), padding=(0, 1))).sum()
    assert mg.jacobian(lambda x: F.max_pool2d(x, (1, 2), padding=(0, 1)).sum())([[[-np.inf, -7]]]).tolist() == [
        [[1, 1]]
    ]
    assert_allclose(gradient(pooled, [[[-np.inf, -7]]]), [[[0, np.exp(-7)]]])


@pytest.mark.parametrize("mask", [np.array([True, True, False]), np.array([0, 0, -np.inf])])
def test_what_attention_masks_has_no_effect(mask):
    q, k, v = np.sin(np.arange(18.0)).reshape(3, 3, 2)
    both = mg.value_and_grad(lambda q, k, v: (F.scaled_dot_product_attention(q, k, v, mask) ** 2).sum(), (0, 1, 2))
    expected = both(q, k, v)
    k[2] = v[2] = np.nan
    np.testing.assert_equal(both(q, k, v), expected)


def test_batch_norm_can_be_told_to_stop_tracking():
    layer, x = nn.BatchNorm1d(1), np.array([[1.0], [5]])
    layer.track_running_stats = False
    assert_allclose(layer(x).numpy(), [[-1], [1]], rtol=1e-5)
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (0, 0)
    assert_allclose(layer.eval()(x).numpy(), x, rtol=1e-5)
    with pytest.raises(ValueError, match="no running statistics"):
        nn.BatchNorm1d(1, track_running_stats=False).track_running_stats = True


def test_elu_with_another_alpha():
    assert_allclose(gradient(lambda x: F.elu(x, 0.3).sum(), [-1.0, 2]), [0.3 * np.exp(-1), 1])


@pytest.mark.parametrize(("stride", "dilation"), [(2, 2), (1, 3), (2, 1)])
def test_a_dilated_convolution_sends_each_gradient_to_its_own_input(stride, dilation):
    weight, length = np.array([[[1.0, 10]]]), 8
    expected = np.zeros(length)
    for start in range(0, length - dilation, stride):
        expected[[start, start + dilation]] += [1, 10]
    found = gradient(lambda x: F.conv1d(x, weight, stride=stride, dilation=dilation).sum(), np.ones((1, length)))
    assert_array_equal(found[0], expected)
