"""With `resume=True` a run goes on from its file, unless its data, options or settings differ."""

import contextlib
import enum
import logging
import os
import random
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim, randomness
from minigrad.errors import CheckpointError, SettingError
from minigrad.train import step as fit_step

X = np.sin(np.arange(66.0) ** 2).reshape(22, 3)
Y = X @ [1, -2, 0.5]


def to(path):
    return {"checkpoint": path, "resume": path is not None}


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
    options = {"batch_size": 4, "validation": (X, Y), "patience": 100, "record_path": True} | to(path) | options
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
    ("change", "words"),
    [
        ({"resume": False}, "resume=True, or choose another path"),
        ({"epochs": 1}, "different epochs"),
        ({"patience": 99}, "different patience"),
        ({"batch_size": 5}, "different batch_size"),
        ({"lr": 0.02}, "different optimizer.lr"),
        ({"width": 5}, "different model"),
        ({"x": X[::-1]}, "different data set"),
        ({"loss": nn.L1Loss()}, "different class of loss"),
        ({"loss": nn.MSELoss(reduction="sum")}, "different loss.reduction"),
    ],
)
def test_a_file_from_another_run_is_refused_and_left_intact(tmp_path, change, words):
    long_run(tmp_path / "run", epochs=2)
    content = (tmp_path / "run").read_bytes()
    with pytest.raises(CheckpointError, match=words):
        long_run(tmp_path / "run", **{"epochs": 2} | change)
    assert (tmp_path / "run").read_bytes() == content


def test_resuming_needs_a_file_that_fit_wrote(tmp_path):
    with pytest.raises(SettingError, match="checkpoint=path"):
        long_run(None, resume=True)
    mg.save({"weights": 1}, tmp_path / "run")
    with pytest.raises(CheckpointError, match="not written by mg.fit"):
        long_run(tmp_path / "run")


def test_a_run_can_be_made_longer(tmp_path):
    long_run(tmp_path / "run", epochs=11)
    longer, epochs_run = long_run(tmp_path / "run", epochs=14)
    assert epochs_run == [12, 13, 14]
    assert_equal(longer, long_run(None, epochs=14)[0])


def test_patience_can_grow(tmp_path):
    run = lambda path, patience: long_run(path, epochs=9, patience=patience, validation=(X, -Y))
    assert len(run(tmp_path / "run", 1)[1]) < 4 and run(tmp_path / "run", 1)[1] == []
    assert_equal(run(tmp_path / "run", 5)[0], run(None, 5)[0])


def run_of_0_1_0(path, stop_at=None, lr=0.01):
    """`data/run1.npz` is what this left in 0.1.0 when it was stopped at epoch 4."""

    def callback(history):
        if len(history) == stop_at:
            raise KeyboardInterrupt

    mg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1)).astype(
        float
    )
    x, optimizer = np.arange(66).reshape(22, 3) ** 2 % 7 / 4, optim.Adam(model.parameters(), lr=lr)
    options = {"epochs": 8, "batch_size": 5, "callback": callback} | to(path)
    return mg.fit(model, x, x[:, 0], loss=nn.HuberLoss(), optimizer=optimizer, **options)


def run_of_0_2_0(path, stop_at=None, p=0.2, **options):
    """`data/run2.npz` is what this left in 0.2.0 when it was stopped at epoch 6."""

    def callback(history):
        if len(history) == 2:
            model[2].p = 0.4
        if len(history) == stop_at:
            raise KeyboardInterrupt

    mg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(p), nn.Linear(4, 2)).astype(float)
    x, optimizer = np.arange(66).reshape(22, 3) ** 2 % 7 / 4, optim.Adam(model.parameters(), lr=0.01)
    labels, loss = (x[:, 0] > 0.4) * 1, nn.CrossEntropyLoss(np.array([1.0, 2.0]))
    options = {"epochs": 8, "batch_size": 5, "validation": (x, labels), "patience": 9, "record_path": True} | options
    options |= {"scheduler": optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "callback": callback} | to(path)
    return mg.fit(model, x, labels, loss=loss, optimizer=optimizer, **options)


@pytest.mark.parametrize(
    ("name", "run", "edit", "words"),
    [("run1.npz", run_of_0_1_0, {"lr": 0.1}, "optimizer.lr"), ("run2.npz", run_of_0_2_0, {"p": 0.3}, "model.2.p")],
)
def test_a_run_from_an_earlier_release_resumes_and_resumes_again(tmp_path, name, run, edit, words):
    shutil.copy(Path(__file__).parents[1] / "data" / name, tmp_path / "run")
    with pytest.raises(CheckpointError, match=words):
        run(tmp_path / "run", **edit)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", stop_at=7)
    assert_allclose(run(tmp_path / "run", stop_at=1).loss, run(None).loss, rtol=1e-9)


class Kind(enum.IntEnum):
    PLAIN = 1


class Slotted:
    __slots__ = ("n",)


class Net(nn.Module):
    """It has state of every kind that can be saved."""

    shared = 0

    def __init__(self, scale=1.0, shift=0.0, sizes=(1, 2), p=1.0):
        self.inner, self.outer, self.kind = nn.Linear(3, 4), nn.Linear(4, 1), Kind.PLAIN
        self._scale, self.shift, self._calls, self.sizes = scale, nn.Buffer(np.float32(shift)), 0, list(sizes)
        self.counts, self.log, self.mean = {"calls": 0}, [], np.zeros(4)
        self.rngs, self.logger = [np.random.default_rng(1), random.Random(2)], logging.getLogger("net")
        self.helper = SimpleNamespace(rng=np.random.RandomState(3), names={"a", "b", "c"}, f=lambda x: x)
        self.frozen, enclosed = scipy.stats.uniform(), np.random.default_rng(4)
        self.frozen.random_state = 5
        self.draws = [random.Random(6).random, lambda: enclosed.random(), partial(np.random.RandomState(7).rand)]
        self.slotted, self.table, self.mixed = Slotted(), pd.DataFrame(np.zeros(100)), {"p": p, "mask": np.ones(2)}

    def forward(self, x):
        self._calls += 1
        self.counts["calls"] += 1
        self.log.append(self.kind.name)
        h = np.tanh(self.inner(x) * self._scale + self.shift)
        self.mean += h.numpy().mean(0) / 100
        noise = sum(each.random() for each in (*self.rngs, self.helper.rng, np.random, random))
        noise += self.frozen.rvs() + sum(draw() for draw in self.draws)
        return self.outer(F.dropout(h, 0.1) + self.mean) + (noise + self.counts["calls"] + len(self.log)) / 1000


def notebook_cell(seed=0, **net):
    """The objects of one call of `fit`, and a function that makes the call."""
    if seed is not None:
        mg.manual_seed(seed)
    np.random.seed(0), random.seed(0)
    Net.shared, model = 0, Net(**net)
    optimizer = optim.SGD(model.parameters(), 0.02, momentum=0.9)
    options = {"optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "batch_size": 10}
    options["progress"] = False  # On a slow machine, it would print between the lines that a test reads.

    def call(path, stop_at=None, meddle=lambda model: None):
        def callback(history):
            meddle(model)
            if len(history) == stop_at:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            return mg.fit(model, X, Y, loss=nn.MSELoss(), epochs=8, callback=callback, **to(path), **options).loss

    return model, call


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"seed": 1}, "seed"),
        ({"scale": 2.0}, "model._scale"),
        ({"shift": 0.5}, "model.shift"),
        ({"sizes": [3]}, "sizes"),
    ],
)
@pytest.mark.parametrize("stop_at", [7, None])
def test_an_edited_setting_is_refused_and_nothing_changes(tmp_path, edit, words, stop_at):
    notebook_cell()[1](tmp_path / "run", stop_at)
    model, call = notebook_cell(**edit)
    everything = lambda: (model.state_dict(), model._calls, model.log[:], mg.generator().bit_generator.state)
    before = everything()
    with pytest.raises(CheckpointError, match=words):
        call(tmp_path / "run")
    assert_equal(everything(), before)


@pytest.mark.parametrize("stop_at", [pytest.param(2, marks=pytest.mark.sweep), 6])
@pytest.mark.parametrize("seed_value", [0, None])
@pytest.mark.parametrize("has_new_objects", [False, True])
def test_the_same_call_resumes_bit_for_bit(tmp_path, capsys, monkeypatch, stop_at, seed_value, has_new_objects):
    monkeypatch.setattr(randomness, "_seed", None)
    stream = mg.generator().bit_generator.state
    unbroken = notebook_cell(seed_value)[1](None)
    mg.generator().bit_generator.state = stream
    model, call = notebook_cell(seed_value)
    call(tmp_path / "run", stop_at)
    model, call = notebook_cell(seed_value) if has_new_objects else (model, call)
    log = model.log
    assert call(tmp_path / "run") == unbroken and model._calls == len(log) == 24 and model.kind is Kind.PLAIN
    assert call(tmp_path / "run") == unbroken and model._calls == 24
    assert re.search(f"after epoch {stop_at - 1}.*\n.*after epoch 8", capsys.readouterr().err)


def test_an_edit_to_the_interrupted_objects_is_refused_too(tmp_path):
    model, call = notebook_cell()
    call(tmp_path / "run", stop_at=4)
    model._scale = 2.0
    with pytest.raises(CheckpointError, match="_scale"):
        call(tmp_path / "run")


@pytest.mark.parametrize(
    ("meddle", "words"),
    [
        (lambda model: model.helper.names.add("d"), "model.helper"),
        (lambda model: setattr(model, "last", mg.Tensor([1.0])), "model.last"),
        (lambda model: setattr(model, "sizes", iter([1])), "model.sizes"),
        (lambda model: setattr(model.slotted, "n", 1), "model.slotted"),
        (lambda model: model.table.iloc.__setitem__(50, 1.0), "model.table"),
        (lambda model: setattr(Net, "shared", 1), "model.Net.shared"),
    ],
)
def test_state_that_the_file_cannot_hold_is_never_lost(tmp_path, meddle, words):
    notebook_cell()[1](tmp_path / "run", 4, meddle)
    with pytest.raises(CheckpointError, match=f"{words} is not as the run left it"):
        notebook_cell()[1](tmp_path / "run")


def test_with_no_seed_a_setting_beside_an_array_is_still_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(randomness, "_seed", None)
    notebook_cell(None)[1](tmp_path / "run", 4)
    with pytest.raises(CheckpointError, match=r"model\.mixed"):
        notebook_cell(None, p=2.0)[1](tmp_path / "run")


def test_with_no_seed_a_random_buffer_is_taken_from_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(randomness, "_seed", None)
    notebook_cell(None, shift=0.25)[1](tmp_path / "run", 4)
    model, call = notebook_cell(None, shift=0.5)
    assert len(call(tmp_path / "run")) == 8 and model.shift.item() == 0.25


def test_a_run_that_its_callback_ended_stays_ended(tmp_path):
    def run(callback):
        model = nn.Linear(3, 1)
        options = {"optimizer": optim.SGD(model.parameters()), "epochs": 9} | to(tmp_path / "run")
        return len(mg.fit(model, X, Y, loss=nn.MSELoss(), callback=callback, **options))

    assert run(lambda history: len(history) == 3) == run(lambda history: len(history) == 3) == 3


def test_two_runs_on_one_path_do_not_overwrite_each_other(tmp_path):
    model, other = nn.Linear(3, 1), notebook_cell()[1]
    with pytest.raises(CheckpointError, match="another run"):
        options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(model.parameters()), "checkpoint": tmp_path / "run"}
        mg.fit(model, X, Y, epochs=3, callback=lambda history: other(tmp_path / "run"), **options)
    assert len(mg.load(tmp_path / "run")["history"]["loss"]) == 8
