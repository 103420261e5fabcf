"""The checker varies what a function can depend on besides its arguments' values, and says only what it has seen."""

import numpy as np
import pytest
from checking import make, report_of
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.testing import check_gradients, check_module, strategies

pytestmark = pytest.mark.sweep


def softplus(rule):
    return make(lambda x, *, beta=1.0: np.logaddexp(0, beta * x) / beta, rule)


def test_a_rule_that_leaves_out_a_setting_fails_and_the_setting_is_named(seed):
    wrong = softplus(lambda g, out, x, *, beta=1.0: -g * np.expm1(-out))
    report = report_of(check_gradients, wrong, seed=seed)
    assert "mishandles the setting beta" in report
    report_of(exec, report.splitlines()[-1].strip(), {"check_gradients": check_gradients, "np": np, "f": wrong})
    wave = make(lambda x, *, k=1.0: np.sin(k * x), lambda g, out, x, *, k=1.0: g * np.cos(k * x))
    assert len(report_of(check_gradients, wave, seed=seed)) < 500  # The input is shrunk, with the setting held.
    check_gradients(wrong, settings={"beta": 1.0}, seed=seed, examples=20)


def test_a_hard_coded_axis_and_an_ignored_flag_fail(seed):
    rule = lambda g, out, x, *, axis=-1: out * (g - (g * out).sum(-1, keepdims=True))
    softmax = make(lambda x, *, axis=-1: F.softmax(x, axis).numpy(), rule)
    assert "setting axis" in report_of(check_gradients, softmax, seed=seed)
    flip = make(lambda x, *, negate=False: -x if negate else +x, lambda g, out, x, *, negate=False: g)
    assert "setting negate" in report_of(check_gradients, flip, seed=seed)


@pytest.mark.parametrize("values", ["square", st.sampled_from(["same", "square"])], ids=["value", "strategy"])
def test_the_user_can_give_settings_that_cannot_be_guessed(values):
    op = make(lambda x, *, kind="same": x * x if kind == "square" else +x, lambda g, out, x, *, kind="same": g)
    assert "kind" in report_of(check_gradients, op, settings={"kind": values})
    with pytest.raises(ValueError, match="has no setting 'knid'"):
        check_gradients(op, settings={"knid": values})


def test_other_settings_cannot_stand_in_for_a_default_that_never_works():
    assert "with the default settings" in report_of(check_gradients, lambda x, *, scale=0.0: x / scale)


def test_a_value_that_the_forward_function_refuses_is_no_fault():
    def forward(x, *, n=2):
        if n != 2:
            raise ValueError("Only squares.")
        return x * x

    check_gradients(make(forward, lambda g, out, x, *, n=2: 2 * g * x), examples=30)


class Layer(nn.Module):
    def __init__(self, compute):
        self.gain, self.compute = nn.Parameter(np.ones(3, np.float32)), compute

    def forward(self, x):
        return self.compute(self, x * self.gain)


def refuses(condition):
    def compute(self, h):
        if condition(self, h):
            raise ValueError("Not for this input.")
        return h

    return compute


UNCHECKED = {
    "raises in evaluation": (lambda self, h: h if self.training else h * self.missing, "in evaluation mode"),
    "refuses evaluation": (refuses(lambda self, h: not self.training), "in evaluation mode"),
    "inf in evaluation": (lambda self, h: h if self.training else h + np.inf, "in evaluation mode"),
    "squeezes a batch of 1": (lambda self, h: h.squeeze().sum(axis=1), "batch of 1"),
    "NaN for a batch of 1": (lambda self, h: h / h.std(axis=0, ddof=1), "batch of 1"),
    "refuses a large batch": (refuses(lambda self, h: len(h) > 3), "batch of dozens"),
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_a_mode_or_batch_size_that_confirms_nothing_fails(name, seed):
    compute, words = UNCHECKED[name]
    assert words in report_of(check_module, Layer(compute), (3,), seed=seed, examples=15)


def test_a_deliberate_refusal_of_a_small_batch_is_excused(seed):
    check_module(Layer(refuses(lambda self, h: self.training and len(h) < 3)), (3,), seed=seed, examples=15)


def test_a_bug_that_needs_more_than_one_chunk_fails(seed):
    def last_chunk_only(g, out, x, w):
        for start in range(0, len(x), 4):
            total = (g[start : start + 4] * x[start : start + 4]).sum(0)
        return total

    scale = make(lambda x, w: x * w, lambda g, out, x, w: g * w, last_chunk_only)
    assert "is wrong" in report_of(check_module, Layer(lambda self, h: scale(h, self.gain)), (3,), seed=seed)


def test_a_bug_that_the_buffers_starting_values_hide_fails(seed):
    divide = make(lambda h, std: h / std, lambda g, out, h, std: g, None)
    layer = Layer(lambda self, h: h if self.training else divide(h, self.running_std))
    layer.running_std = nn.Buffer(np.ones(3, np.float32))
    assert "is wrong" in report_of(check_module, layer, (3,), seed=seed)


@pytest.mark.parametrize(
    "function",
    [lambda x: np.log1p(np.exp(np.minimum(x, 500))), lambda p: np.log(1 - np.clip(p, 1e-12, 1 - 1e-12))],
    ids=["exp", "clip"],
)
def test_a_limit_that_suits_only_float64_fails(function, seed):
    assert "in float32" in report_of(check_gradients, function, seed=seed)


def test_an_impure_op_fails(seed):
    mask = lambda x: mg.generator().random(x.shape) < 0.5
    dropout = make(lambda x: x * mask(x), lambda g, out, x: g * mask(x))
    assert "draws random numbers" in report_of(check_gradients, dropout, seed=seed)

    stash = {}

    def sine(x):
        stash["slope"] = np.cos(x)
        return np.sin(x)

    stashing = make(sine, lambda g, out, x: g * stash["slope"])
    assert "keeps a value for its rule" in report_of(check_gradients, stashing, seed=seed)


def test_a_rule_that_depends_on_memory_order_fails(seed):
    square = make(lambda x: x * x, lambda g, out, x: 2 * g * x.ravel("K").reshape(x.shape))
    assert "memory order" in report_of(check_gradients, square, seed=seed)


def test_an_oracle_is_compared_under_a_varying_upstream_gradient(seed):
    averaged = make(lambda x: np.round(x), lambda g, out, x: np.full_like(x, g.mean()))
    assert "is wrong" in report_of(check_gradients, averaged, oracle=np.ones_like, seed=seed)
    check_gradients(lambda x: np.cumsum(x), (4,), oracle=lambda x: np.arange(4.0, 0, -1), seed=seed, examples=20)
    check_gradients(lambda x: np.flip(x), oracle=np.ones_like, seed=seed, examples=20)


def test_a_declared_surrogate_passes_but_hides_no_bug_beside_it(seed):
    rounded = make(lambda x: np.round(x), lambda g, out, x: g, surrogate=True)
    check_module(Layer(lambda self, h: np.sin(rounded(h)) * h), (3,), seed=seed, examples=15)
    beside = Layer(lambda self, h: rounded(h * h.detach()))
    assert "is wrong" in report_of(check_module, beside, (3,), seed=seed)
    undeclared = make(lambda x: np.round(x), lambda g, out, x: g)
    assert "is wrong" in report_of(check_module, Layer(lambda self, h: undeclared(h)), (3,), seed=seed)


def test_a_padding_row_passes_unaided(seed):
    check_module(nn.Embedding(5, 3, padding_idx=0), strategies.labels((2, 4), 5), seed=seed, examples=15)


def test_rtol_allows_for_an_iteration_that_stops_early():
    def solve(x):  # y = x + sin(y) / 2
        y = x
        for _ in range(14):
            y = x + np.sin(y) / 2
        return y

    right = make(solve, lambda g, out, x: g / (1 - np.cos(out) / 2))
    report_of(check_gradients, right)
    check_gradients(right, rtol=1e-3, examples=40)
    report_of(check_gradients, make(solve, lambda g, out, x: g * (1 + np.cos(out) / 2)), rtol=1e-3)


def test_a_float32_layer_behind_a_closure_is_checked_and_left_as_it_was():
    inner = nn.Linear(3, 2)
    before = inner.weight.numpy()
    right, wrong = Layer(lambda self, h: inner(h)), Layer(lambda self, h: inner(h) * h.detach()[:, :2])
    right.inner = wrong.inner = inner
    check_module(right, (3,), examples=15)
    check_gradients(lambda x: np.tanh(inner(x)), (2, 3), examples=15)
    assert "gradient is wrong" in report_of(check_module, wrong, (3,))
    np.testing.assert_array_equal(inner.weight.numpy(), before, strict=True)
    assert inner.weight.grad is None


def test_a_constant_factor_is_named_only_when_there_is_one(seed):
    wrong = make(lambda x: np.sin(x), lambda g, out, x: g * np.cos(2 * x))
    assert "constant factor" not in report_of(check_gradients, wrong, seed=seed)


@settings(max_examples=2)
@given(st.floats(0.5, 2))
def test_a_check_runs_inside_a_property_test(beta):
    right = softplus(lambda g, out, x, *, beta=1.0: -g * np.expm1(-beta * out))
    check_gradients(right, settings={"beta": beta}, examples=10)
    report_of(check_gradients, softplus(lambda g, out, x, *, beta=1.0: g), settings={"beta": beta})


def test_a_shape_mixes_with_a_strategy():
    class Conditioned(nn.Module):
        def __init__(self):
            self.table = nn.Embedding(4, 3)

        def forward(self, x, label):
            return x * self.table(label)

    check_module(Conditioned(), (3,), strategies.labels(5, 4), examples=15)


def test_an_op_that_differs_under_vmap_fails(seed):
    def rule(g, out, x):
        return g * (np.cos(x) if type(x) in (np.ndarray, np.float64) else 1)

    assert "under mg.vmap" in report_of(check_gradients, make(lambda x: np.sin(x), rule), seed=seed)
