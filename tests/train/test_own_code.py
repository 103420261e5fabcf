"""`fit` and `minimize` compile users' code unasked. Where they cannot, nothing shows that they tried."""

import contextlib
import io
import logging
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import compiled
from minigrad.errors import CompileError
from minigrad.sklearn import Regressor
from minigrad.train import step as fit_step

X = np.sin(np.arange(36.0) ** 2).reshape(12, 3)
Y = X[:, :1] - X[:, 2:]
QUICKEST = "llvm" if compiled.has_kernels() else "numpy"

# Lines for the body of `forward`. Each turns h into the next h.
PURE = [
    "h = np.tanh(h) * self.scale",
    "h = h + np.roll(h, 1, axis=1) * SETTINGS['share']",
    "h = h / np.sqrt(1 + np.mean(h**2, axis=1, keepdims=True))",
    "h = h + mg.generator().normal(size=h.shape) / 9",
    "h = clipped(h)",
    "self.seen[...] = self.seen + 1",
]
WITH_EFFECTS = [
    "self.calls += 1; h = h * (1 + 1 / self.calls)",
    "type(self).shared += 1",
    "LOG.append(len(h))",
    "SETTINGS['calls'] += 1",
    "TALLY[0] += 1",
    "print(len(h))",
    "logger.warning('called')",
    "h = h + np.random.normal(size=h.shape) / 9",
    "h = h * (1 + random.random() / 9)",
    "h = h + self.rng.normal() / 9",
    "h = noisy(h)",
    "h = counted(h)",
    "self.last = h.numpy()",
    "np.ones(1).tofile(os.devnull)",
    "h = -h if h.sum() > 0 else h",
]
SOURCE = """
LOG, SETTINGS, TALLY = [], {{"share": 0.3, "calls": 0}}, np.zeros(1)
FLAGS = type("Flags", (), {{"__module__": "own"}})()
FLAGS.is_set = False

@mg.op
def clipped(x):
    out = x.copy()
    out[x > 1] = 1
    return out

noisy = mg.op(lambda x: print("drawing") or x + np.random.normal() / 9)
counted = mg.op(lambda x: LOG.append("op") or x)
clipped.defvjp(lambda g, out, x: g * (x <= 1))
for each in (noisy, counted):
    each.defvjp(lambda g, out, x: g)

class Layer(nn.Module):
    shared = 0

    def __init__(self):
        self.first, self.second = nn.Linear(3, 4, dtype=float), nn.Linear(4, 1, dtype=float)
        self.scale, self.calls, self.seen, self.rng = 1.5, 0, nn.Buffer(0.0), np.random.default_rng(0)

    def forward(self, x):
        h = self.first(x)
        {}
        return self.second(h)

def loss(prediction, target):
    return np.mean(np.log(np.cosh(prediction - target)))
"""


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(fit_step, "STEPS_FOR_REPLAY", 0)
    monkeypatch.setattr(fit_step, "STEPS_FOR_KERNELS", 0)


def fitted(lines, callback=None, epochs=3, **options):
    """The history, the numbers that the run leaves, and every other mark that it makes."""
    output, logger = io.StringIO(), logging.Logger("layer")
    logger.addHandler(logging.StreamHandler(output))
    names = {
        "np": np,
        "mg": mg,
        "nn": nn,
        "os": SimpleNamespace(devnull=os.devnull),
        "random": random,
        "logger": logger,
        "__name__": "own",
    }
    exec(SOURCE.format("\n        ".join(lines)), names)
    mg.manual_seed(0), np.random.seed(0), random.seed(0)
    model = names["Layer"]()
    options |= {"loss": names["loss"], "optimizer": optim.Adam(model.parameters(), 0.05), "progress": False}
    with contextlib.redirect_stdout(output):
        watcher = callback and (lambda history: callback(len(history), names))
        history = mg.fit(model, X, Y, epochs=epochs, batch_size=3, callback=watcher, **options)
    numbers = np.concatenate([history.loss, *model.state_dict().values()], None)
    draws = [each.random() for each in (mg.generator(), np.random, random, model.rng)]
    marks = [names[each] for each in ("LOG", "SETTINGS", "TALLY")], model.calls, model.shared, draws, output.getvalue()
    return history, numbers, marks


@pytest.mark.parametrize("line", PURE)
def test_a_layer_and_a_loss_of_ones_own_are_compiled(line):
    (history, numbers, marks), eager = fitted([line]), fitted([line], compile=False)
    assert (history.backend, eager[0].backend) == (QUICKEST, "eager")
    assert_allclose(numbers, eager[1], 1e-9)
    assert_equal(marks, eager[2])


@pytest.mark.parametrize("line", WITH_EFFECTS)
def test_code_with_effects_runs_exactly_as_if_nothing_had_been_tried(line):
    history, *found = fitted([line])
    assert history.backend == "eager"
    assert_equal(found, list(fitted([line], compile=False)[1:]))


@pytest.mark.sweep
@settings(max_examples=settings().max_examples * 2)
@given(st.lists(st.sampled_from(PURE * 3 + WITH_EFFECTS), min_size=1, max_size=5), st.sampled_from([0, 10**9]))
def test_generated_models(lines, steps_for_kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit_step, "STEPS_FOR_KERNELS", steps_for_kernels)
        (history, numbers, marks), eager = fitted(lines), fitted(lines, compile=False)
    is_pure = set(lines) <= set(PURE)
    assert (history.backend != "eager") == is_pure
    assert_allclose(numbers, eager[1], 1e-8 * is_pure, 1e-10 * is_pure)
    assert_equal(marks, eager[2])


def test_asking_for_it_raises_the_reason():
    with pytest.raises(CompileError, match="calls"):
        fitted(WITH_EFFECTS[:1], compile=True)


def test_a_global_that_a_callback_keeps_changing_means_eager_steps(monkeypatch):
    monkeypatch.setattr(fit_step, "STEPS_FOR_REPLAY", 10)
    traces, record = [], compiled.record
    monkeypatch.setattr(compiled, "record", lambda *args, **choices: traces.append(1) or record(*args, **choices))
    anneal = lambda epoch, names: names["SETTINGS"].update(share=1 / epoch)
    history, numbers, _ = fitted(PURE[1:2], anneal, epochs=8)
    assert history.backend == "eager" and len(traces) == 1
    assert_allclose(numbers, fitted(PURE[1:2], anneal, epochs=8, compile=False)[1], 1e-9)


def test_a_flag_that_forward_sets_and_a_callback_clears_is_set_in_every_epoch():
    seen = []

    def clear(epoch, names):
        seen.append(names["FLAGS"].is_set)
        names["FLAGS"].is_set = False

    fitted(["FLAGS.is_set = True"], clear, epochs=4)
    assert seen == [True] * 4


def test_validation_is_not_taken_for_a_change(monkeypatch):
    monkeypatch.setattr(fit_step, "STEPS_FOR_REPLAY", 10)
    assert fitted(PURE[:1], validation=(X, Y))[0].backend == QUICKEST


def test_a_closure_writes_to_a_tensor_once_for_each_evaluation(monkeypatch):
    w, count, evaluations = nn.Parameter(np.linspace(-1.2, 0.5, 5)), mg.Tensor(0.0), []
    judge = optim.minimizing._Problem._as_told_to_scipy
    monkeypatch.setattr(
        optim.minimizing._Problem,
        "_as_told_to_scipy",
        lambda self, *args, **more: evaluations.append(1 + (self.first is None)) or judge(self, *args, **more),
    )

    def closure():
        count[...] += 1
        return valley(w) + np.where(w[0] > 0.9, np.inf, 0)

    with contextlib.suppress(mg.errors.NonFiniteError):
        optim.minimize(closure, [w])
    assert count.item() == sum(evaluations) > 50


def test_the_estimators_follow():
    class Own(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert Regressor(Own, epochs=3).fit(X, Y.ravel()).history_.backend == QUICKEST


def valley(w):
    return np.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Nelder-Mead", "trust-ncg"])
def test_minimize_compiles_a_long_run(method, monkeypatch):
    made, make = [], compiled.Compiled
    monkeypatch.setattr(compiled, "Compiled", lambda *args, **more: made.append(make(*args, **more)) or made[-1])
    w = nn.Parameter(np.array([-1.2, 1, -1.2]))
    assert optim.minimize(lambda: valley(w), [w], method).success
    assert_allclose(w.numpy(), 1, atol=1e-3)
    assert made and all((each.traces, each.eager_calls) == (1, 0) for each in made)


def test_a_closure_with_a_log_runs_once_for_each_evaluation(monkeypatch):
    def run():
        w, log = nn.Parameter(np.array([-1.2, 1, -1.2])), []
        optim.minimize(lambda: log.append(len(log)) or valley(w), [w])
        return log, w.numpy()

    found = run()
    monkeypatch.setattr(optim.minimizing, "_CALLS_BEFORE_COMPILING", -1)
    assert len(found[0]) > 30
    assert_equal(found, run())
