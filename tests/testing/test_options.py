"""What `argnums=`, `dtype=` and `oracle=` change, and what an op promises with `complex=True`."""

import numpy as np
import pytest
import scipy.special
from checking import make, report_of

from minigrad import nn
from minigrad.errors import SettingError
from minigrad.ops import registry
from minigrad.testing import check_gradients, check_module

A, B = np.array([[1.0, 2.0], [-3.0, 0.5]]), np.array([[0.5], [-2.0]])
X = np.array([0.5, -2.0])


def matmul(for_b):
    return make(lambda a, b: a @ b, lambda g, out, a, b: g @ b.T, for_b)


def reproduced(report, function, oracle=None):
    names = {"check_gradients": check_gradients, "np": np, "f": function, "oracle": oracle}
    return report_of(exec, report.splitlines()[-1].strip(), names)


class TestArgnums:
    @pytest.mark.parametrize("argnums", [(0, 1), [1, 0], 1, -1])
    def test_a_named_input_must_have_a_rule(self, argnums):
        check_gradients(matmul(None), A, B, examples=2)
        report = report_of(check_gradients, matmul(None), A, B, argnums=argnums)
        assert "argument: b" in report and "its rule is None" in report
        assert reproduced(report, matmul(None)) == report

    def test_the_other_inputs_are_left_out(self):
        wrong_for_b = matmul(lambda g, out, a, b: a @ g)
        check_gradients(wrong_for_b, A, B, argnums=0, examples=2)
        assert "argument: b" in report_of(check_gradients, wrong_for_b, A, B)

    @pytest.mark.parametrize(
        "function", [lambda a, b: 2 * a, make(lambda a, b: a + np.floor(b), lambda g, out, a, b: g, None)]
    )
    def test_a_named_input_must_have_a_gradient_even_if_its_slope_is_0(self, function):
        report = report_of(check_gradients, function, X, X + 0.1, argnums=(0, 1), examples=2)
        assert "no gradient reaches b. Each input in argnums" in report

    def test_an_oracle_gives_the_named_gradients_in_their_order(self):
        check_gradients(np.multiply, X, X + 1, argnums=(1, 0), oracle=lambda a, b: (a, b), examples=2)
        check_gradients(np.multiply, X, X + 1, argnums=1, oracle=lambda a, b: a, examples=2)

    @pytest.mark.parametrize("argnums", [1, 2, -3, (0, 2), (), (0, 0), (0, -2), 0.0, "x"])
    def test_it_must_name_floats(self, argnums):
        with pytest.raises(SettingError, match="argnums"):
            check_gradients(lambda x, index: x[index], X, np.array([1, 0]), argnums=argnums)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) / np.sqrt(2)


def naive_tanh(rule):
    return make(lambda x: (np.exp(x) - np.exp(-x)) / (np.exp(x) + np.exp(-x)), rule)


def cosine_of_float64(x):
    if x.dtype != np.float64:
        raise TypeError("Only float64.")
    return np.cos(x)


class TestDtype:
    @pytest.mark.parametrize(
        ("function", "words"),
        [
            (naive_tanh(lambda g, out, x: g * (1 - out**2)), "NaN or infinite in float32"),
            (make(lambda x: x / np.sqrt(2), lambda g, out, x: g / 2**0.5), "forward pass promotes float32"),
            (make(lambda x: x * ((x > 0) * 1.0), lambda g, out, x: g * (x > 0)), "forward pass promotes float32"),
        ],
    )
    def test_a_fault_in_float32_names_the_way_out(self, function, words):
        x = np.array([0.5, 100])
        report = report_of(check_gradients, function, x, examples=2)
        assert words in report and "pass dtype=np.float64" in report
        check_gradients(function, x, dtype=np.float64, examples=2)

    def test_for_a_module_too(self):
        assert "pass dtype=np.float64" in report_of(check_module, Scaled(2, 1), A, examples=3)
        check_module(Scaled(2, 1), A, dtype=np.float64, examples=3)

    def test_a_rule_may_return_float64_but_must_take_float32(self):
        check_gradients(make(lambda x: np.sin(x), lambda g, out, x: g * np.cos(x.astype(float))), X, examples=2)
        refusing = make(lambda x: np.sin(x), lambda g, out, x: g * cosine_of_float64(x))
        assert "Only float64" in report_of(check_gradients, refusing, X)

    @pytest.mark.parametrize("dtype", [np.float64, float, "float64"])
    def test_a_wrong_rule_still_fails(self, dtype):
        wrong = naive_tanh(lambda g, out, x: g * (1 - out))
        report = report_of(check_gradients, wrong, X, dtype=dtype)
        assert "gradient is wrong" in report and "dtype=np.float64" in report.splitlines()[-1]
        assert reproduced(report, wrong) == report

    @pytest.mark.parametrize("dtype", [np.float16, int, complex])
    def test_it_is_one_of_the_two_floats(self, dtype):
        with pytest.raises(SettingError, match="dtype"):
            check_gradients(np.sin, dtype=dtype)


MIXING = np.float32([[1, 2], [-1, 0.5], [3, 1]])
window = lambda x: abs(x) <= 1
bump = lambda x: scipy.special.expit(x) * scipy.special.expit(-x)

# name: (forward function, the slope that its rule pretends to have)
STRAIGHT_THROUGH = {
    "sign": (lambda x: np.sign(x), window),
    "spike": (lambda x: (x > 0).astype(x.dtype), bump),
    "quantized relu": (lambda x: np.round(np.clip(x, 0, 6)), lambda x: (x > 0) & (x < 6)),
    "leaky backward": (lambda x: np.maximum(x, 0), lambda x: np.where(x > 0, 1, 0.1)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("surrogate", [False, True])
@pytest.mark.parametrize("name", STRAIGHT_THROUGH)
def test_an_oracle_may_be_the_slope_in_some_places_only(name, surrogate, seed):
    forward, slope = STRAIGHT_THROUGH[name]
    op = make(forward, lambda g, out, x: g * slope(x), surrogate=surrogate)
    check_gradients(op, oracle=slope, seed=seed)
    check_gradients(lambda x: op(x) @ MIXING, (2, 3), oracle=lambda x: slope(x) * MIXING.sum(1), seed=seed)
    unclipped = make(forward, lambda g, out, x: g, surrogate=surrogate)
    assert "is wrong" in report_of(check_gradients, unclipped, oracle=slope, seed=seed)


def test_an_oracle_is_not_compared_with_the_slope_beside_a_kink():
    sign = make(lambda x: np.sign(x), lambda g, out, x: g * window(x))
    check_gradients(sign, np.array([5.0, 1.0, -3.0]), oracle=window)


# name: (forward function, right rules, rules that are right for real inputs only)
COMPLEX = {
    "square": (lambda z: z * z, [lambda g, out, z: 2 * g * z], [lambda g, out, z: 2 * g * np.conj(z)]),
    "exp": (lambda z: np.exp(z), [lambda g, out, z: g * out], [lambda g, out, z: np.real(g) * out]),
    "log": (lambda z: np.log(z), [lambda g, out, z: g / z], [lambda g, out, z: g * z / abs(z) ** 2]),
    "conj": (lambda z: np.conj(z), [lambda g, out, z: np.conj(g)], [lambda g, out, z: g]),
    "power": (lambda z: abs(z) ** 2, [lambda g, out, z: 2 * g * np.conj(z)], [lambda g, out, z: 2 * g * z]),
    "product": (
        lambda a, b: a * b,
        [lambda g, out, a, b: g * b, lambda g, out, a, b: g * a],
        [lambda g, out, a, b: g * b, lambda g, out, a, b: g * np.conj(a)],
    ),
    "with a gain that must be real": (
        lambda z, gain: z * np.logaddexp(0, gain),
        [lambda g, out, z, gain: g * np.logaddexp(0, gain), lambda g, out, z, gain: g * z * scipy.special.expit(gain)],
        [lambda g, out, z, gain: np.conj(g) * np.logaddexp(0, gain), None],
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", COMPLEX)
def test_an_op_that_claims_complex_inputs_is_given_some(name, seed):
    forward, right, wrong = COMPLEX[name]
    check_gradients(make(forward, *right, complex=True), order=2, seed=seed, examples=60)
    check_gradients(make(forward, *wrong), seed=seed, examples=20)
    op = make(forward, *wrong, complex=True)
    report = report_of(check_gradients, op, seed=seed)
    assert "gradient is wrong" in report and ".imag = " in report
    assert "gradient is wrong" in reproduced(report, op)


def test_a_stray_conjugate_is_named_with_an_oracle_or_behind_a_ufunc(monkeypatch):
    square = make(COMPLEX["square"][0], *COMPLEX["square"][2], complex=True)
    assert "real inputs only" in report_of(check_gradients, square, X, oracle=lambda z: 2 * z)
    monkeypatch.setitem(registry.NUMPY_FUNCTIONS, np.square, square)
    assert "real inputs only" in report_of(check_gradients, np.square, X)
