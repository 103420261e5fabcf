"""The checker, on planted bugs and on correct but awkward functions. `--seeds 30` repeats both tables."""

import re

import numpy as np
import pytest
from checking import make, report_of
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.ops import plain
from minigrad.testing import check_gradients, check_module, strategies


def sine(rule):
    return make(lambda x: np.sin(x), rule)


def scaled_in_place(g, out, x):
    g *= np.cos(x)
    return g


def assigned_not_added(g, out, x, index):
    total = np.zeros_like(x)
    total[index] = g
    return total


def slope_without_a_rule(x):
    return make(lambda x: np.cos(x), None)(x)


product = lambda a, b: a @ b
softplus = lambda x: np.logaddexp(0, x)

# name: (function, inputs and options, what the report must say)
BUGS = {
    "sign": (sine(lambda g, out, x: -g * np.cos(x)), {}, "sign flipped"),
    "factor 0.1% off": (sine(lambda g, out, x: 1.001 * g * np.cos(x)), {}, "constant factor: found is 1.001 times"),
    "upstream forgotten": (sine(lambda g, out, x: np.cos(x)), {}, "upstream ignored"),
    "upstream squared": (sine(lambda g, out, x: g * abs(g) * np.cos(x)), {}, "upstream misused"),
    "upstream averaged": (sine(lambda g, out, x: np.mean(g) * np.cos(x)), {}, "gradient is wrong"),
    "only for negatives": (sine(lambda g, out, x: g * np.cos(x) * np.sign(x + (x == 0))), {}, r"x\S* = -"),
    "only at a smooth 0": (sine(lambda g, out, x: g * np.cos(x) * (x != 0)), {}, r"x\S* = 0\n"),
    "only at a flat 0": (make(lambda x: x * x, lambda g, out, x: g * (2 * x + (x == 0))), {}, r"x\S* = 0\n"),
    "only past a threshold": (make(softplus, lambda g, out, x: g * (x < 20) * -np.expm1(-out)), {}, "is wrong"),
    "only for small values": (sine(lambda g, out, x: g * np.cos(x) * ((abs(x) > 1e-4) | (x == 0))), {}, "is wrong"),
    "only for non-square": (
        make(lambda x: x.mean(-1), lambda g, out, x: g[..., None] * np.ones_like(x) / len(x)),
        {},
        "gradient is wrong",
    ),
    "only for repeated indices": (
        make(lambda x, index: x[index], assigned_not_added, None),
        {"inputs": [(4,), strategies.indices(4)]},
        "gradient is wrong",
    ),
    "only in one input": (
        make(lambda a, b: a * b, lambda g, out, a, b: g * b, lambda g, out, a, b: g * b),
        {},
        "argument: b",
    ),
    "missing sum": (
        make(lambda a, b: a * b, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a),
        {"inputs": [strategies.broadcastable_pairs()]},
        "missing sum over broadcast axes",
    ),
    "mean for a sum over broadcast axes": (
        make(lambda a, b: a + b, lambda g, out, a, b: g, lambda g, out, a, b: g * (b.size / g.size), broadcasts=True),
        {},
        "argument: b",
    ),
    "transposed": (make(lambda x: 2 * x, lambda g, out, x: 2 * g.T), {"inputs": [(3, 3)]}, "transposed"),
    "factor not transposed": (
        make(product, lambda g, out, a, b: g @ b.reshape(b.shape[::-1]), lambda g, out, a, b: a.T @ g),
        {"inputs": [strategies.matmul_pairs()]},
        "argument: a",
    ),
    "NaN at a smooth 0": (make(lambda x: x * x, lambda g, out, x: 2 * g * out / x), {}, "found: +nan"),
    "NaN at a kink": (make(lambda x: abs(x), lambda g, out, x: g * x / out), {}, "found: +nan"),
    "NaN by overflow": (make(softplus, lambda g, out, x: g * np.exp(x) / (1 + np.exp(x))), {}, "found: +nan"),
    "NaN from an unselected branch": (lambda x: np.where(x > 1, np.sqrt(x), 1), {}, "np.where leaves out"),
    "whole path detached": (lambda x: np.sin(x.detach()), {}, "cut by detach"),
    "one path detached": (lambda x: x * x.detach(), {}, "0.5 times"),
    "rule changes its inputs": (sine(scaled_in_place), {}, "changes its inputs"),
    "forward promotes float32": (
        make(lambda x: np.sin(x) * np.float64(1), lambda g, out, x: g * np.cos(x)),
        {},
        "forward pass promotes float32",
    ),
    "forward returns a Python float": (make(lambda x: float(x.sum()), lambda g, out, x: g + 0 * x), {}, "Python float"),
    "second derivative": (sine(lambda g, out, x: g * slope_without_a_rule(x)), {"order": 2}, "second derivative is"),
    "rule cannot run on Tensors": (sine(lambda g, out, x: g * np.cos(np.asarray(x))), {"order": 2}, "raised"),
    "tiny function": (make(lambda x: 1e-10 * np.sin(x), lambda g, out, x: 2e-10 * g * np.cos(x)), {}, "2 times"),
    "steep function": (make(lambda x: np.sin(300 * x), lambda g, out, x: 301 * g * np.cos(300 * x)), {}, "is wrong"),
    "restricted domain": (make(lambda x: np.log(x), lambda g, out, x: g / (x + 1e-3)), {}, "is wrong"),
    "upstream reversed, against a formula": (
        make(lambda x: np.cumsum(x), lambda g, out, x: np.cumsum(g)[::-1]),
        {"inputs": [(4,)], "oracle": lambda x: np.arange(4.0, 0, -1)},
        "is wrong",
    ),
    "upstream clipped": (sine(lambda g, out, x: np.clip(g, -5, 5) * np.cos(x)), {}, "is wrong"),
    "naive softplus": (lambda x: np.log(1 + np.exp(x)), {}, "result is NaN or infinite in float32"),
    "against a formula": (lambda x: np.tanh(x), {"oracle": lambda x: 1 - np.tanh(x)}, "is wrong"),
}

AWKWARD = {
    "relu": lambda x: F.relu(x),
    "kinks that coincide": lambda x: 2 * F.relu(x) - 3 * F.relu(-x),
    "kinks that cancel": lambda x: F.relu(x) - F.relu(-x),
    "kink in a user's op": make(lambda x: np.maximum(x, 0), lambda g, out, x: g * (x > 0)),
    "rule returns float64": sine(lambda g, out, x: g * np.cos(x) * np.float64(1)),
    "mask makes a rule float64": make(lambda x: np.maximum(x, 0), lambda g, out, x: g * ((x > 0) * 1.0)),
    "ties": lambda x, y: np.maximum(x, y).max(),
    "median": lambda x: np.sort(x, axis=None)[x.size // 2],
    "steps": lambda x: np.floor(x) * x + np.sign(x),
    "staircase": lambda x: np.floor(x),
    "flat": lambda x: np.round(x),
    "log": lambda x: np.log(x),
    "sqrt": lambda x: np.sqrt(x),
    "sqrt of a product": lambda x, y: np.sqrt(x * y),
    "two restricted arguments": lambda x, y: np.log(x) * np.arcsin(y),
    "arccosh": lambda x: np.arccosh(x),
    "poles": lambda x, y: np.tan(x) / y,
    "power": lambda x, y: x**y,
    "steep": lambda x: np.tanh(1e4 * x),
    "oscillating": lambda x: np.sin(1000 * x),
    "huge": lambda x: np.exp(x * x),
    "nearly flat": lambda x: 1e-9 * np.sin(x),
    "on a large offset": lambda x: 1e6 + np.sin(x),
    "naive sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "cancellation": lambda x: np.mean(x * x) - np.mean(x) ** 2,
    "one minus cosine": lambda x: 1 - np.cos(x),
    "constant in disguise": lambda x: F.softmax(x.reshape(-1)).sum(),
    "ratio to itself": lambda x: x / x,
    "normalised": lambda x: x / (np.linalg.norm(x) + 1e-12),
    "square of abs": lambda x: abs(x) ** 2,
    "needs a matrix": lambda x: x.sum(axis=1),
    "matrix product with no hints": product,
    "unused argument": lambda x, y: x * 2,
    "two outputs": lambda x: (np.sin(x), x.sum()),
    "dropout": lambda x: F.dropout(x, 0.3),
    "op that does not broadcast": lambda a, b: make(np.multiply, lambda g, o, a, b: g * b, lambda g, o, a, b: g * a)(
        a, b
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_and_its_snippet_reproduces_it(name, seed):
    function, options, words = BUGS[name]
    options = dict(options)
    report = report_of(check_gradients, function, *options.pop("inputs", ()), seed=seed, **options)
    assert re.search(words, report), report
    names = {"check_gradients": check_gradients, "np": np, "f": function, "oracle": options.get("oracle")}
    again = report_of(exec, report.splitlines()[-1].strip(), names)
    assert again.splitlines()[0] == report.splitlines()[0]


@pytest.mark.sweep
@pytest.mark.parametrize("name", AWKWARD)
def test_a_correct_function_raises_no_alarm(name, seed):
    check_gradients(AWKWARD[name], order=2, seed=seed)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "vectors",
    [lambda a: np.linalg.eigh(a + a.T)[1], lambda a: np.linalg.svd(a)[0], lambda a: np.linalg.qr(a)[0]],
    ids=["eigh", "svd", "qr"],
)
def test_a_matrix_whose_vectors_are_not_unique_is_discarded(vectors, seed):
    function = lambda a: vectors(a) ** 2
    check_gradients(function, (2, 2), seed=seed)
    check_gradients(function, np.array([[1, 1e-9], [1e-9, 1]]), seed=seed)  # Its eigenvalues tie in float32 alone.
    report = report_of(check_gradients, function, np.zeros((2, 2)), seed=seed)
    assert "checked almost nothing" in report and "not unique" in report


def test_the_input_is_shrunk_and_the_seed_decides_the_report():
    function = BUGS["sign"][0]
    report = report_of(check_gradients, function, seed=5)
    assert re.search(r"x = np.array\(-?\d\.0\)", report)
    assert report == report_of(check_gradients, function, seed=5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "function",
    [lambda x: np.log(-1 - x * x), lambda x: x.reshape(17), lambda x: 1e17 + x],
    ids=["never defined", "always raises", "lost in rounding"],
)
def test_a_check_that_checked_nothing_fails(function):
    assert "checked almost nothing" in report_of(check_gradients, function)


def test_a_check_with_no_float_argument_fails():
    assert "No input is a float" in report_of(check_gradients, lambda x: x * 2, strategies.labels(3, 5), examples=5)
    assert "No input is a float with a rule" in report_of(check_gradients, sine(None), np.ones(2))


@pytest.mark.sweep
def test_a_formula_can_stand_in_for_finite_differences():
    straight_through = make(lambda x: np.round(x), lambda g, out, x: g)
    check_gradients(straight_through, oracle=lambda x: np.ones_like(x))
    check_gradients(lambda a, b: a * b, (3,), (3,), oracle=lambda a, b: (b, a))


class Layer(nn.Module):
    def __init__(self, forward):
        self.inner, self.gain, self.compute = nn.Linear(3, 40), nn.Parameter(np.ones(40, np.float32)), forward

    def forward(self, x):
        return self.compute(self, self.inner(x))


def wrong_in_the_last_element(g, out, h, gain):
    return (g * h).sum(0) * np.where(np.arange(40) == 39, 2, 1).astype(g.dtype)


MODULE_BUGS = {
    "unused parameter": (lambda self, h: h, "no gradient reaches gain"),
    "detached parameter": (lambda self, h: h * self.gain.data, "argument: gain"),
    "hidden by weights of 1": (
        lambda self, h: make(np.multiply, lambda g, o, h, w: g, lambda g, o, h, w: g * h, broadcasts=True)(
            h, self.gain
        ),
        "parameters moved",
    ),
    "one element of many": (
        lambda self, h: make(np.multiply, lambda g, o, h, w: g * w, wrong_in_the_last_element)(h, self.gain),
        r"gain\[39\]",
    ),
    "promotes float32": (lambda self, h: h * self.gain / np.sqrt(3), "promotes float32"),
    "compiles differently": (lambda self, h: h * self.gain * (1 + hasattr(plain(h), "variable")), "mg.compile differ"),
    "only for a batch of 1": (lambda self, h: (h if len(h) > 1 else h.detach()) * self.gain, "gradient is wrong"),
    "only for a batch of 3": (lambda self, h: (h if len(h) != 3 else h.detach()) * self.gain, "gradient is wrong"),
    "only in evaluation": (lambda self, h: (h if self.training else h.detach()) * self.gain, "mode: +eval"),
    "randomness of its own": (lambda self, h: h * self.gain * np.random.rand(), "mg.generator"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODULE_BUGS)
def test_a_planted_bug_in_a_module_is_caught(name, seed):
    forward, words = MODULE_BUGS[name]
    report = report_of(check_module, Layer(forward), (3,), seed=seed)
    assert re.search(words, report), report
    if "to reproduce" in report:
        names = {"check_module": check_module, "np": np, "module": Layer(forward)}
        report_of(exec, report.splitlines()[-1].strip(), names)


class ReturnsNothingFromTrain(nn.Linear):
    def train(self, mode=True):
        super().train(mode)


class HasItsOwnTrainingLoop(nn.Linear):
    def train(self, x, y):
        raise RuntimeError("The checker must not start training.")


@pytest.mark.parametrize("layer", [ReturnsNothingFromTrain, HasItsOwnTrainingLoop])
def test_a_correct_module_with_a_train_method_of_its_own_passes(layer):
    check_module(layer(3, 2), (3,), examples=5)


@pytest.mark.sweep
def test_a_module_with_dropout_and_batch_statistics_passes_and_is_left_untouched(seed):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3), nn.Linear(4, 2)).eval()
    before, stream = model.state_dict(), mg.generator().bit_generator.state
    check_module(model, (3,), seed=seed)
    for name, values in model.state_dict().items():
        np.testing.assert_array_equal(values, before[name], strict=True)
    assert not model.training and all(p.grad is None for p in model.parameters())
    assert mg.generator().bit_generator.state == stream


@given(st.data())
def test_strategies_draw_what_they_promise(data):
    x = data.draw(strategies.arrays(low=-1, high=2))
    assert x.dtype == np.float64 and (x >= -1).all() and (x <= 2).all()
    assert np.sum(x, axis=data.draw(strategies.axes(x.ndim))).ndim <= x.ndim
    a, b = data.draw(strategies.broadcastable_pairs())
    assert (a + b).ndim == max(a.ndim, b.ndim)
    a, b = data.draw(strategies.matmul_pairs(vectors=True, batches=True))
    assert np.isfinite(a @ b).all()
    assert set(np.arange(3)[data.draw(strategies.indices(3))]) <= {0, 1, 2}
    assert set(data.draw(strategies.labels((2, 3), 4)).flat) <= {0, 1, 2, 3}


def test_a_trainable_tensor_that_is_no_parameter_is_reported():
    layer = Layer(lambda self, h: h * self.gain + self.shift)
    layer.shift = mg.Tensor(np.float32(1), requires_grad=True)
    assert "Make it an nn.Parameter" in report_of(check_module, layer, (3,))
