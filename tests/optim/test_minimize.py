"""SciPy's optimizers on a model, and the schedule that `fit` feeds."""

import contextlib
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy.optimize import OptimizeResult

import minigrad as mg
from minigrad import nn, optim
from minigrad.errors import CompileError, GraphError, NonFiniteError, SettingError
from minigrad.optim.lr_scheduler import ReduceLROnPlateau

X = np.sin(np.arange(20.0) ** 2).reshape(10, 2)
Y = X @ [1, -2] + np.cos(np.arange(10.0))
BEST = np.linalg.lstsq(np.column_stack([X, np.ones(10)]), Y)[0]
METHODS = ["L-BFGS-B", "BFGS", "CG", "TNC", "SLSQP", "Nelder-Mead", "Powell", "Newton-CG", "dogleg", "trust-ncg"]
METHODS += ["trust-krylov", "trust-exact", "trust-constr", "COBYLA"]


def line():
    model = nn.Linear(2, 1, dtype=float)
    return model, lambda: nn.functional.mse_loss(model(X), Y)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_least_squares_solution(method):
    model, closure = line()
    result = optim.minimize(closure, model, method, tol=1e-6 if method == "Powell" else None)
    assert result.success and model.weight.grad is None
    assert_allclose(np.append(model.weight.numpy(), model.bias.numpy()), BEST, atol=1e-3)


def test_frozen_unused_and_float32_parameters_and_scipys_options():
    w, frozen, unused = nn.Parameter(np.float32([5, 5])), nn.Parameter(1.0, False), nn.Parameter(7.0)
    optim.minimize(lambda: ((w - frozen) ** 2).sum(), [w, frozen, unused], bounds=[(2, 9), (0, 9), (0, 9)])
    assert_allclose(w.numpy(), np.float32([2, 1]), 1e-5, strict=True)
    assert (frozen.item(), unused.item()) == (1, 7)


def test_a_loss_that_no_gradient_comes_back_from_is_no_success():
    model, closure = line()
    with pytest.raises(CompileError, match="keeps no graph"):
        optim.minimize(mg.compile(closure), model)
    with pytest.raises(GraphError, match="another model"):
        optim.minimize(closure, line()[0])


def test_a_schedule_shows_its_own_settings():
    assert list(inspect.signature(ReduceLROnPlateau).parameters)[:2] == ["optimizer", "mode"]


def test_an_error_under_constraints_leaves_the_starting_weights():
    w, calls = nn.Parameter([5.0]), [0] * 4
    with pytest.raises(IndexError):
        optim.minimize(lambda: (w**2).sum() + calls.pop(), [w], "COBYLA", constraints={"type": "ineq", "fun": sum})
    assert w.item() == 5


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, NonFiniteError])
def test_an_error_leaves_the_best_weights_so_far(trouble):
    (model, closure), losses = line(), []

    def failing():
        if len(losses) == 9:
            return closure() * np.nan if trouble is NonFiniteError else (_ for _ in ()).throw(trouble)
        losses.append(closure().item())
        return closure()

    with pytest.raises(trouble):
        optim.minimize(failing, model.parameters(), "Powell")
    assert closure().item() == min(losses) < losses[-1]


YEARS = np.arange(1990.0, 2020)[:, None]


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "trust-ncg", "Nelder-Mead"])
@pytest.mark.parametrize("slope", [0.5, 1e-4])
def test_a_float32_line_through_years_reaches_its_minimum(method, slope):
    model, y = nn.Linear(1, 1), slope * (YEARS - 1990 + np.cos(YEARS))
    model(YEARS).sum().backward()
    before, exact = model.weight.grad.numpy(), np.polyfit(YEARS[:, 0], y[:, 0], 1)
    result = optim.minimize(lambda: nn.functional.mse_loss(model(YEARS), y), model, method)
    assert result.success or method != "L-BFGS-B"
    assert_allclose(np.append(model.weight.numpy(), model.bias.numpy()), np.float32(exact), 0.01, strict=True)
    assert_allclose(model.weight.grad.numpy(), before, 0, strict=True)


def test_a_search_that_keeps_stopping_early_is_no_success():
    w = nn.Parameter([0.0])
    idle = lambda objective, start, **_: OptimizeResult(x=start, success=True)
    assert not optim.minimize(lambda: np.exp(300 - w).sum(), [w], idle).success


@pytest.mark.parametrize("method", ["L-BFGS-B", "Powell"])
@pytest.mark.parametrize("starts_at_zero", [False, True])
def test_a_loss_that_changes_at_the_same_weights_is_refused(method, starts_at_zero):
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 1)), np.tile(X, (5, 1))
    if starts_at_zero:  # Dropout then makes no difference at first.
        model[1].weight.data[...] = 0
    closure = lambda: nn.functional.mse_loss(model(x), np.tile(Y, 5))
    with pytest.raises(SettingError, match=r"model.eval\(\)"):
        optim.minimize(closure, model, method)
    assert model[1].weight.dtype == np.float32
    assert optim.minimize(closure, model.eval(), method).success


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg"])
@pytest.mark.parametrize("top", [500, 1000, 1e5])
@pytest.mark.parametrize("logarithm", [lambda z: z, lambda z: np.log(np.exp(z))], ids=["inf", "nan"])
def test_a_trial_step_that_overflows_is_taken_back(method, top, logarithm):
    x, w = np.linspace(0, top, 20), nn.Parameter(np.zeros(2))
    counts = np.exp(3 * x / top + 0.5)  # These are their own means, so the best weights are known.
    closure = lambda: np.mean(np.exp(z := w[0] * x + w[1]) - counts * logarithm(z))
    result = optim.minimize(closure, [w], method)
    assert result.success or method != "L-BFGS-B"
    assert_allclose(w.numpy(), [3 / top, 0.5], 0.01)


@pytest.mark.parametrize("start", [1.0, 0.3, 5.0])
def test_a_search_that_is_stuck_where_the_loss_ends_is_no_success(start):
    w = nn.Parameter([start, 0.0], dtype=float)
    with contextlib.suppress(NonFiniteError):
        assert not optim.minimize(lambda: w[0] ** 1.5 + w[0] + (w[1] - 3) ** 2, [w]).success


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("level", [3, -3])
@pytest.mark.parametrize(("gain", "rate"), [(0, 1e-3), (1e-6, 1e-3), (-1e-6, 1e-3), (1e-2, 1)])
def test_a_plateau_is_one_whatever_the_sign_of_the_metric(mode, level, gain, rate):
    schedule = ReduceLROnPlateau(optim.SGD([nn.Parameter(1.0)], 1), mode, patience=2)
    for epoch in range(10):
        schedule.step(level + epoch * (gain if mode == "max" else -gain))
    assert schedule.optimizer.lr == pytest.approx(rate)


@pytest.mark.parametrize(("validation", "rates"), [(None, [1e-2] * 6), ((X, -Y), [1e-2] * 3 + [5e-3] * 2 + [2.5e-3])])
def test_fit_feeds_the_plateau_schedule_and_resumes_it(tmp_path, validation, rates):
    def run(stop_at=None, mode="min"):
        model = nn.Linear(2, 1, dtype=float)
        model.load_state_dict({"weight": [[0, 0]], "bias": [0]})
        optimizer = optim.SGD(model.parameters(), 1e-2)
        options = {"scheduler": ReduceLROnPlateau(optimizer, mode, 0.5, patience=1), "validation": validation}
        callback = lambda history: len(history) == stop_at and 1 / 0
        options |= {"callback": callback, "checkpoint": tmp_path / "run", "epochs": 6, "resume": True}
        return mg.fit(model, X, Y, loss=nn.MSELoss(), optimizer=optimizer, **options)

    with pytest.raises(ZeroDivisionError):
        run(stop_at=5)
    assert_equal(run().lr, rates)
    with pytest.raises(SettingError, match='mode="min"'):
        run(mode="max")
