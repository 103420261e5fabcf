"""Whatever a scan's step calls, its loop is machine code, and gives what eager code does."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from guard_bytes import guard_bytes
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES

import minigrad as mg
from minigrad import tree
from minigrad.compiler.compiled import has_kernels
from minigrad.compiler.replay import Replay
from minigrad.errors import NonFiniteError
from minigrad.scipy import linalg

pytestmark = [
    pytest.mark.skipif(not has_kernels(), reason="needs kernels"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::minigrad.errors.BroadcastWarning"),
]

# The calls that a loop leaves to NumPy, each with the cases that make it. docs/compile.md has the same list.
LEFT_TO_NUMPY = {
    "argsort": "partition",
    "fft": "[ih]*r?fft[2n]?",
    "eigh": "eigh|eigvalsh",
    "svd": "(full )?svd(vals)?|pinv.*|lstsq|matrix norm (-?2|nuc)",
    "qr": "(complete )?qr",
    "expm": "expm",
    "complex": "real and imag|angle and abs|complex functions",
}
WITH_EMPTY_ARRAYS = ["matmul of nothing"]


def left_to_numpy(compiled):
    return re.findall(r"Left to NumPy: (\S+)", str(compiled))


def in_a_loop(function, *args):
    """What one step of a compiled scan gives, and the compiled function."""
    compiled = mg.compile(lambda *xs: mg.scan(lambda _, x: (None, function(*x)), None, xs)[1], backend="llvm")
    with guard_bytes():
        found = compiled(*[np.stack([x, x]) for x in args])
    return tree.mapped(lambda y: y[1], found), compiled


def test_the_manual_has_the_list_of_what_is_left_to_numpy():
    page = (Path(__file__).parents[2] / "docs" / "compile.md").read_text(encoding="utf-8")
    table = page.partition("| Left to NumPy")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `?(\w+)", table, re.MULTILINE)) == {*LEFT_TO_NUMPY, "draws", "ops"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "is_mapped"), [(np.float64, False), (np.float32, False), (np.float64, True)])
@settings(max_examples=max(1, settings().max_examples // 15), phases=[Phase.generate])
@given(data=st.data())
def test_every_function_and_its_gradient_stay_in_a_loops_kernel(name, dtype, is_mapped, data):
    function, strategy = CASES[name]
    shortest = 2 if name in ("diff", "trace", "diagonal") else 1  # An empty array is left to NumPy.
    is_long_enough = lambda x: type(x) is not np.ndarray or min(x.shape, default=2) >= shortest
    arguments = data.draw(strategy.filter(lambda drawn: all(map(is_long_enough, drawn))))
    moving = [i for i, x in enumerate(arguments) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    low, high = (0.1, 0.8) if name in ("arcsin", "arccos", "arctanh") else (1.2, 2.9)
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(low, high, (2,) * is_mapped + arguments[i].shape).astype(dtype) for i in moving]

    def loss(*xs):
        def step(scale, _):
            y = function(*(dict(enumerate(arguments)) | {i: x * scale for i, x in zip(moving, xs)}).values())
            return scale * 0.97, y

        ys = mg.scan(step, dtype(1), length=2)[1]
        return np.sum(ys * np.cos(np.arange(ys.size)).reshape(ys.shape).astype(dtype)), ys

    both = mg.value_and_grad(loss, tuple(range(len(arrays))), has_aux=True)
    both = mg.vmap(both) if is_mapped else both
    compiled = mg.compile(both, backend="llvm")
    with guard_bytes():
        found = compiled(*arrays)
    assert compiled.eager_calls == 0 and "Machine code: a loop of 2 steps" in str(compiled)
    tolerance = 1e-9 if dtype is np.float64 else 2e-4
    for ours, eager in zip(tree.leaves(found), tree.leaves(both(*arrays)), strict=True):
        assert_allclose(ours, eager, tolerance, tolerance * max(1, abs(eager).max(initial=0)), strict=True)
    if name not in WITH_EMPTY_ARRAYS:
        is_listed = any(re.fullmatch(cases, name) for cases in LEFT_TO_NUMPY.values())
        assert is_listed == bool(left_to_numpy(compiled)), str(compiled).rpartition("\n\n")[2]


AWKWARD = np.array([[2.0, np.nan, 2.0, -1.0], [-np.inf, -np.inf, 0.0, -0.0], [np.inf, 3.0, 3.0, np.inf]])
CALLS = {
    "argmax": lambda x: [np.argmax(x), np.argmax(x[1:], 0), np.argmin(x, 1), np.argmin(x, -1, keepdims=True)],
    "running": lambda x: [np.cumsum(x, 0), np.cumsum(x[::-1]), np.cumprod(x, 1)],
    "sort": lambda x: [np.sort(x, 0), np.sort(x, None), np.argsort(x, kind="stable"), np.argsort(x, 0, stable=True)],
    "clip": lambda x: [np.clip(x.astype(np.float32), 1e-50, np.float64(2)), np.clip(x, None, x[::-1])],
    "expit": lambda x: [scipy.special.expit(x * 400)],
    "questions": lambda x: [np.any(x > 2, 0), np.all(x, 1), np.count_nonzero(x, axis=0, keepdims=True)],
    "searchsorted": lambda x: [np.searchsorted([-1.0, 2, 2, 3], x, side) for side in ("left", "right")],
    "convolve": lambda x: [np.convolve(x[0, 2:], x[2], mode) for mode in ("full", "same", "valid")],
    "roll": lambda x: [np.roll(x, (5, -1), (1, 0)), np.roll(x, 3), np.roll(x, np.argmax(x[2]) - 5, 1)],
    "by address": lambda x: [x % 1.5, x // -2, scipy.special.gammaln(x), scipy.special.xlogy(x, x[::-1])],
    "whole numbers": lambda x: [
        (n := (x > 0) * 7 - 3) % 4,
        n // 2,
        np.sign(n),
        np.clip(x[1:] * 1.5, -9, 9).astype(int),
    ],
    "rounding": lambda x: [np.round(x / 7, 2), np.round(x * 26, -1), np.fmax(x, x[::-1]), np.trunc(x / 4)],
}


@pytest.mark.parametrize("name", CALLS)
def test_ties_nans_and_infinities_come_out_as_in_numpy(name):
    found, compiled = in_a_loop(CALLS[name], AWKWARD)
    for ours, numpys in zip(found, CALLS[name](AWKWARD), strict=True):
        assert_array_equal(ours, numpys, strict=True)
    assert not left_to_numpy(compiled) and compiled.eager_calls == 0


def test_the_last_value_stays_where_an_index_repeats():
    def assigned(values, index):
        x = np.zeros_like(values[0])
        x[index] = values.T
        return x

    values, index = np.arange(1.0, 10).reshape(3, 3), np.array([[0, 1, 2], [1, 2, 0], [0, 1, 1]]).T
    found, compiled = in_a_loop(assigned, values, index)
    assert_array_equal(found, assigned(mg.Tensor(values), index).numpy())
    assert not left_to_numpy(compiled)


def with_condition(rng, size, digits):
    left, right = (np.linalg.qr(rng.normal(size=(size, size))).Q for _ in range(2))
    return left * np.logspace(0, -digits, size) @ right


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(8, marks=pytest.mark.sweep)])
def test_small_matrices_are_as_accurate_as_lapack(size, monkeypatch):
    monkeypatch.setattr(Replay, "run_carefully", lambda *args: pytest.fail("LAPACK did the work"))
    rng = np.random.default_rng(size)
    matrices = [with_condition(rng, size, digits) for digits in (0, 3, 6, 9)]
    matrices += [np.eye(size)[::-1] + 1e-20, matrices[0] * np.logspace(-100, 100, size)]  # These two need pivots.
    a, b, eps = np.stack(matrices), rng.normal(size=(6, size, 2)), np.finfo(float).eps
    positive = a[:2] @ a[:2].mT

    def everything(a, b, positive):
        factor = np.linalg.cholesky(positive)
        triangular = linalg.solve_triangular(factor, b[:2], lower=True)
        return np.linalg.solve(a, b), np.linalg.inv(a), np.linalg.slogdet(a), np.linalg.det(a), factor, triangular

    (x, inverse, (sign, logarithm), det, factor, triangular), compiled = in_a_loop(everything, a, b, positive)
    assert not left_to_numpy(compiled) and compiled.eager_calls == 0
    for matrix, solved, wanted in [(a, x, b), (a, inverse, np.eye(size)), (factor, triangular, b[:2])]:
        scale = (abs(matrix) @ abs(solved)).max((-2, -1), keepdims=True)
        assert (abs(matrix @ solved - wanted) <= 10 * size * eps * scale).all()
    assert_allclose(factor @ factor.mT, positive, 0, 10 * eps)
    assert_array_equal(sign, np.linalg.slogdet(a).sign)
    allowed = 300 * eps * 10.0 ** np.array([0, 3, 6, 9, 0, 1])
    assert (abs(logarithm - np.linalg.slogdet(a).logabsdet) <= allowed).all()
    assert (abs(det / np.linalg.det(a) - 1) <= allowed).all()


SINGULAR = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]])


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda a: np.linalg.solve(a, a[0]), SINGULAR),
        (np.linalg.inv, np.full((3, 3), 0.7)),
        (np.linalg.cholesky, np.ones((3, 3))),
        (np.linalg.cholesky, -np.eye(3)),
        (lambda a: linalg.solve_triangular(a, a[0]), np.triu(SINGULAR) * [1, 0, 1]),
    ],
)
def test_a_singular_matrix_raises_as_it_does_eagerly(function, bad):
    _, compiled = in_a_loop(function, np.eye(3))
    with pytest.raises(np.linalg.LinAlgError):
        compiled(np.stack([np.eye(3), bad]))


def test_the_determinant_of_a_singular_matrix_and_its_gradient():
    (value, slope), compiled = in_a_loop(mg.value_and_grad(np.linalg.det), SINGULAR)
    assert value == 0 and compiled.eager_calls == 0
    assert_allclose(slope, [[4, 4, -4], [-2, -2, 2], [0, 0, 0]], atol=1e-14)


@pytest.mark.parametrize("function", [np.linalg.det, np.linalg.slogdet, np.linalg.inv, np.linalg.cholesky])
def test_near_a_singular_matrix_numpy_decides(function):
    def outcome(call, a):
        try:
            return call(a)
        except np.linalg.LinAlgError:
            return "raised"

    compiled, rng = mg.compile(function, backend="llvm"), np.random.default_rng(0)
    matrices = [b @ b.T for b in rng.integers(-9, 10, (150, 3, 2)).astype(float)]
    for a in [np.eye(3), np.array([[np.nan, 1, 0], [1, 2, 0], [0, 0, 1]]), *matrices]:
        before = compiled.eager_calls
        np.testing.assert_equal(found := outcome(compiled, a), outcome(function, a))
        assert compiled.eager_calls == before + isinstance(found, str)


def test_an_op_may_keep_what_it_is_given_and_runs_once():
    kept = []
    keeping = mg.op(lambda x: kept.append(x) or x * 1 if x[0] > 5 else x * 1)
    compiled = mg.compile(lambda x: mg.scan(lambda c, _: (keeping(c + 1), None), x, length=3)[0], backend="llvm")
    for start in (0.0, 10.0):
        compiled(np.array([start]))
    logging = mg.op(lambda x: kept.append(x) or x * 1)
    compiled = mg.compile(lambda x: logging(x + 1) * 2, backend="llvm")
    for start in (20.0, 30.0, 40.0):
        compiled(np.array([start]))
    assert np.concatenate(kept).tolist() == [11, 12, 13, 21, 31, 41]


def test_what_is_left_costs_only_its_own_call_and_is_named_with_its_line():
    opaque = mg.op(lambda x: np.array(sorted(x.tolist())))

    def step(x, _):
        x = np.sin(x * 3)[np.argsort(x)]
        x = opaque(x + mg.generator().random(4)) * 2
        return np.fft.irfft(np.fft.rfft(x) * 1j) + x, x

    run = lambda x: mg.scan(step, x, length=5)
    compiled, first = mg.compile(run, backend="llvm"), step.__code__.co_firstlineno
    results = []
    for function in (run, compiled, compiled):
        mg.manual_seed(0)
        with guard_bytes():
            results.append(function(np.arange(4.0))[1])
    assert_allclose(results[1:], [results[0]] * 2, 1e-9)
    report = str(compiled).rpartition("\n\n")[2]
    assert f"Machine code: a loop of 5 steps at {__file__}, line {first + 5}" in report
    for name, line in [("argsort", 1), ("generator().random", 2), ("<lambda>", 2), ("rfft", 3)]:
        assert f"    Left to NumPy: {name} at {__file__}, line {first + line}" in report
    assert "no kernels" in str((plain := mg.compile(run, backend="numpy"), plain(np.arange(4.0)))[0])


def test_an_error_in_a_call_that_a_loop_makes_is_raised():
    inverse = mg.op(lambda x: np.array(1 / x.item()))
    compiled = mg.compile(lambda xs: mg.scan(lambda c, x: (c + inverse(x), None), np.zeros(()), xs)[0], backend="llvm")
    assert compiled(np.array([1.0, 2, 4])) == 1.75
    with pytest.raises(ZeroDivisionError):
        compiled(np.array([1.0, 0, 4]))


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
@pytest.mark.parametrize("starts", [[0.1, 0.2, 50.0, 60.0, 0.3], [50.0, 0.1]])
def test_a_nan_that_is_thrown_away_needs_no_eager_call(backend, starts):
    force = mg.grad(lambda x: -np.sum(np.exp(x * x) - x**4))

    def trajectory(x):
        end = mg.scan(lambda x, _: (x + 0.1 * force(x), None), x, length=6)[0]
        return np.where(np.isfinite(end), end, x)

    for function, shape in [(trajectory, (2,)), (mg.vmap(trajectory), (3, 2))]:
        compiled = mg.compile(function, backend=backend)
        for start in starts:
            x = np.full(shape, 0.1)
            x.flat[0] = start
            assert_allclose(compiled(x), function(x))
        assert compiled.eager_calls == 0 and compiled.traces <= 2


def test_a_nan_gradient_of_a_finite_value_still_raises():
    compiled = mg.compile(mg.grad(lambda x: np.where(x > 0, np.sqrt(x), 0)))
    assert compiled(np.float64(4)) == 0.25
    for _ in range(2):
        with pytest.raises(NonFiniteError):
            compiled(np.float64(-1))
    assert compiled(np.float64(4)) == 0.25


def test_a_ufunc_whose_loop_numpy_does_not_give_out_is_left_to_it(monkeypatch):
    from minigrad.compiler.native import machine, ufuncs

    monkeypatch.setattr(machine, "_UFUNC_LAYOUT", b"another layout")
    monkeypatch.setattr(ufuncs, "_ufunc_loop", machine.ufunc_loop)
    found, compiled = in_a_loop(scipy.special.erf, np.array([0.5]))
    assert found == scipy.special.erf(0.5) and left_to_numpy(compiled) == ["erf"]
