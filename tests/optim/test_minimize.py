"""SciPy's optimizers on a model, and the schedule that `fit` feeds."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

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


@pytest.mark.parametrize(("validation", "rates"), [(None, [1e-2] * 6), ((X, -Y), [1e-2] * 3 + [5e-3] * 2 + [2.5e-3])])
def test_fit_feeds_the_plateau_schedule_and_resumes_it(tmp_path, validation, rates):
    def run(stop_at=None, mode="min"):
        model = nn.Linear(2, 1, dtype=float)
        model.load_state_dict({"weight": [[0, 0]], "bias": [0]})
        optimizer = optim.SGD(model.parameters(), 1e-2)
        options = {"scheduler": ReduceLROnPlateau(optimizer, mode, 0.5, patience=1), "validation": validation}
        callback = lambda history: len(history) == stop_at and 1 / 0
        options |= {"callback": callback, "checkpoint": tmp_path / "run", "epochs": 6}
        return mg.fit(model, X, Y, loss=nn.MSELoss(), optimizer=optimizer, **options)

    with pytest.raises(ZeroDivisionError):
        run(stop_at=5)
    assert_equal(run().lr, rates)
    with pytest.raises(SettingError, match='mode="min"'):
        run(mode="max")
