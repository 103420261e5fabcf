"""The same call resumes from its file, and any other is refused."""

import contextlib
import enum
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim, randomness
from minigrad.errors import CheckpointError
from minigrad.ops import elementwise
from minigrad.train import step as fit_step

X = np.sin(np.arange(66.0) ** 2).reshape(22, 3)
Y = X @ [1, -2, 0.5]


def long_run(path, kill_at=None, epochs=60, lr=0.01, width=4, x=X, loss=None, **options):
    mg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 1))
    optimizer, epochs_run = optim.Adam(model.parameters(), lr=lr), []

    def callback(history):
        epochs_run.append(len(history))
        if len(history) == 10:
            model[0].weight.requires_grad, model[3].p = False, 0.5
        if len(history) == kill_at:
            os._exit(9)  # As when it is killed, nothing is cleaned up.

    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    options |= {"batch_size": 4, "validation": (X, Y), "patience": 100, "record_path": True, "checkpoint": path}
    history = mg.fit(
        model,
        x,
        Y,
        loss=loss or nn.MSELoss(),
        optimizer=optimizer,
        epochs=epochs,
        scheduler=schedule,
        callback=callback,
        **options,
    )
    return (model.state_dict(), optimizer.state_dict(), dict(vars(history)), mg.generator().random()), epochs_run


@pytest.mark.sweep
@pytest.mark.parametrize("steps_for_kernels", [fit_step.STEPS_FOR_KERNELS, 0])
def test_a_killed_run_resumes_bit_identically(tmp_path, monkeypatch, steps_for_kernels):
    monkeypatch.setattr(fit_step, "STEPS_FOR_KERNELS", steps_for_kernels)
    script = f"from test_resume import *; fit_step.STEPS_FOR_KERNELS = {steps_for_kernels}; long_run(sys.argv[1], 20)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "run"], cwd=Path(__file__).parent).returncode == 9
    resumed, epochs_run = long_run(tmp_path / "run")
    assert epochs_run == list(range(20, 61))
    assert_equal(resumed, long_run(None)[0])
    assert_equal(long_run(tmp_path / "run"), (resumed, []))


@pytest.mark.parametrize(
    "change",
    [{"epochs": 3}, {"lr": 0.02}, {"width": 5}, {"x": X[::-1]}, {"loss": lambda p, y: abs(p[:, 0] - y).mean()}],
    ids=lambda change: next(iter(change)),
)
def test_a_file_from_another_run_is_refused_and_left_intact(tmp_path, change):
    options = {"epochs": 2, "loss": lambda p, y: ((p[:, 0] - y) ** 2).mean()}
    long_run(tmp_path / "run", **options)
    content = (tmp_path / "run").read_bytes()
    with pytest.raises(CheckpointError, match="different"):
        long_run(tmp_path / "run", **options | change)
    assert (tmp_path / "run").read_bytes() == content


def run_of_format_1(path, stop_at=None):
    """`data/run1.npz` is what this left when it was stopped at epoch 4."""

    def callback(history):
        if len(history) == stop_at:
            raise KeyboardInterrupt

    mg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1)).astype(
        float
    )
    x, optimizer = np.arange(66).reshape(22, 3) ** 2 % 7 / 4, optim.Adam(model.parameters(), lr=0.01)
    options = {"epochs": 8, "batch_size": 5, "checkpoint": path, "callback": callback}
    return mg.fit(model, x, x[:, 0], loss=nn.HuberLoss(), optimizer=optimizer, **options)


def test_a_run_saved_in_format_1_resumes(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data" / "run1.npz", tmp_path / "run")
    assert_allclose(run_of_format_1(tmp_path / "run", stop_at=1).loss, run_of_format_1(None).loss, rtol=1e-9)


class Net(nn.Module):
    def __init__(self, scale=1.0, shift=0.0, p=0.1):
        self.inner, self.outer = nn.Linear(3, 4), nn.Linear(4, 1)
        self._scale, self.shift, self._calls = scale, nn.Buffer(np.float32(shift)), 0
        self.drop = lambda h, training: F.dropout(h, p, training)

    def forward(self, x):
        self._calls += self.training
        return self.outer(self.drop(np.tanh(self.inner(x) * self._scale + self.shift), self.training))


class Decay(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, factors):
        super().__init__(optimizer)
        self.factor = lambda epoch: factors.get(epoch, 1.0)

    def get_lr(self):
        return self.base_lr * self.factor(self.last_epoch)


def notebook_cell(seed=0, net=None, beta=0.9, factors=None, metric=np.mean, late_weight=1.0):
    """The objects of one call of `fit`, and a function that makes the call."""

    def momentum(param, grad, state, *, lr):
        mean = beta * state.get("mean", 0.0) + grad
        return param - lr * mean, {"mean": mean}

    if seed is not None:
        mg.manual_seed(seed)
    model, x = Net(**net or {}), np.sin(np.arange(150.0) ** 2).reshape(50, 3)
    optimizer = optim.Optimizer(model.parameters(), momentum, lr=0.02)
    options = {"optimizer": optimizer, "scheduler": Decay(optimizer, factors or {}), "epochs": 8, "batch_size": 10}
    options["metrics"] = {"error": lambda p, y: metric(abs(p - y))}
    options["loss"] = lambda p, y: F.mse_loss(p, y, weight=np.where(y > 0.9, late_weight, 1))

    def call(path, stop_at=None):
        def callback(history):
            if len(history) == stop_at:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            return mg.fit(model, x, np.linspace(0, 1, 50), checkpoint=path, callback=callback, **options).loss

    return model, call


EDITS = {
    "seed": ({"seed": 1}, "seed"),
    "private attribute": ({"net": {"scale": 2.0}}, "model._scale"),
    "constant buffer": ({"net": {"shift": 0.5}}, "model.shift"),
    "dropout in forward": ({"net": {"p": 0.2}}, "different loss"),
    "update rule": ({"beta": 0.89}, "saved epoch again"),
    "schedule, in an epoch that is not done again": ({"factors": {3: 0.5}}, "schedule"),
    "metric": ({"metric": np.median}, "metric 'error'"),
    "loss weight of the last rows": ({"late_weight": 2.0}, "different loss"),
}


@pytest.mark.parametrize("stop_at", [7, None])
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_call_is_refused_and_nothing_changes(tmp_path, name, stop_at):
    notebook_cell()[1](tmp_path / "run", stop_at)
    content, (edit, words) = (tmp_path / "run").read_bytes(), EDITS[name]
    model, call = notebook_cell(**edit)
    everything = lambda: (model.state_dict(), model._scale, model._calls, mg.generator().bit_generator.state)
    before = everything()
    with pytest.raises(CheckpointError, match=words):
        call(tmp_path / "run")
    assert_equal(everything(), before)
    assert (tmp_path / "run").read_bytes() == content


@pytest.mark.parametrize("stop_at", [2, 6])
@pytest.mark.parametrize("seed_value", [0, None])
@pytest.mark.parametrize("has_new_objects", [False, True])
def test_the_same_call_resumes_and_says_so(tmp_path, capsys, monkeypatch, stop_at, seed_value, has_new_objects):
    monkeypatch.setattr(randomness, "_seed", None)
    stream = mg.generator().bit_generator.state
    unbroken = notebook_cell(seed_value)[1](None)
    mg.generator().bit_generator.state = stream
    model, call = notebook_cell(seed_value)
    call(tmp_path / "run", stop_at)
    model, call = notebook_cell(seed_value) if has_new_objects else (model, call)
    assert call(tmp_path / "run") == unbroken and model._calls == 40
    assert call(tmp_path / "run") == unbroken
    assert re.search(f"stopped after epoch {stop_at - 1}.*\n.*had finished after epoch 8", capsys.readouterr().err)


def test_an_edit_to_the_interrupted_objects_is_refused_too(tmp_path):
    model, call = notebook_cell()
    call(tmp_path / "run", stop_at=4)
    model._scale = 2.0
    with pytest.raises(CheckpointError, match="_scale"):
        call(tmp_path / "run")


def test_other_starting_weights_from_the_same_seed_are_refused(tmp_path):
    notebook_cell()[1](tmp_path / "run", stop_at=4)
    model, call = notebook_cell()
    nn.init.zeros_(model.outer.weight)
    with pytest.raises(CheckpointError, match="starting value of model.outer.weight"):
        call(tmp_path / "run")


def test_a_run_resumes_where_the_arithmetic_rounds_differently(tmp_path, monkeypatch):
    unbroken = notebook_cell()[1](None)
    notebook_cell()[1](tmp_path / "run", stop_at=6)
    monkeypatch.setattr(elementwise.tanh, "forward", lambda x: np.nextafter(np.tanh(x), 2))
    resumed = notebook_cell()[1](tmp_path / "run")
    assert resumed == pytest.approx(unbroken, rel=1e-4) and resumed != unbroken


def test_a_run_that_its_callback_ended_is_not_returned_for_another_callback(tmp_path):
    def run(callback):
        mg.manual_seed(0)
        model = nn.Linear(3, 1)
        options = {"optimizer": optim.SGD(model.parameters()), "epochs": 9, "checkpoint": tmp_path / "run"}
        return len(mg.fit(model, X, Y, loss=nn.MSELoss(), callback=callback, **options))

    stop_at = lambda epoch: lambda history: len(history) == epoch
    assert run(stop_at(3)) == run(stop_at(3)) == 3
    for edited in (stop_at(6), None):
        with pytest.raises(CheckpointError, match="callback"):
            run(edited)


def test_two_runs_on_one_path_do_not_overwrite_each_other(tmp_path):
    model, other = nn.Linear(3, 1), notebook_cell()[1]
    with pytest.raises(CheckpointError, match="another run"):
        options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(model.parameters()), "checkpoint": tmp_path / "run"}
        mg.fit(model, X, Y, epochs=3, callback=lambda history: other(tmp_path / "run"), **options)
    assert len(mg.load(tmp_path / "run")["history"]["loss"]) == 8


def test_a_run_in_format_1_that_is_stopped_again_resumes_again(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data" / "run1.npz", tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        run_of_format_1(tmp_path / "run", stop_at=7)
    assert_allclose(run_of_format_1(tmp_path / "run", stop_at=1).loss, run_of_format_1(None).loss, rtol=1e-9)


class Kind(enum.IntEnum):
    PLAIN = 1


class Optional(nn.Linear):
    def __init__(self, mask=None):
        super().__init__(3, 1)
        self.mask, self.kind, self.rng, self.log = mask, Kind.PLAIN, np.random.default_rng(1), []

    def forward(self, x):
        self.log.append(self.kind.name)
        noise = 1e-3 * float(self.rng.random() + np.random.rand()) * self.training
        return super().forward(x if self.mask is None else x * self.mask) + noise


def fit_optional(model, path, callback=None):
    mg.manual_seed(0)
    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "epochs": 6, "checkpoint": path, "callback": callback}
    with contextlib.suppress(KeyboardInterrupt):
        return mg.fit(model, X, Y, loss=nn.MSELoss(), **options).loss


def test_an_attribute_that_the_file_cannot_hold_is_never_overwritten_or_lost(tmp_path):
    fit_optional(Optional(), tmp_path / "edited")
    edited = Optional(np.ones(3))
    with pytest.raises(CheckpointError, match="model.mask"):
        fit_optional(edited, tmp_path / "edited")
    assert edited.mask is not None and edited.log == []

    def masked_at_the_end(model):
        return fit_optional(model, tmp_path / "set", lambda history: len(history) == 6 and setattr(model, "mask", X[0]))

    masked_at_the_end(Optional())
    with pytest.raises(CheckpointError, match="model.mask.*nn.Buffer"):
        masked_at_the_end(Optional())


def test_doing_epochs_again_draws_nothing_from_a_models_own_generators(tmp_path):
    def start():
        mg.manual_seed(0), np.random.seed(0)
        return Optional()

    def stop(history):
        if len(history) == 3:
            model.log = Interrupting(model.log)

    class Interrupting(list):
        def append(self, item):
            raise KeyboardInterrupt

    unbroken, model = fit_optional(start(), None), start()
    fit_optional(model, tmp_path / "run", stop)
    model.log = []
    assert fit_optional(model, tmp_path / "run", stop) == unbroken and len(model.log) == 3
