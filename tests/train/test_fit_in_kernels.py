"""`fit` takes many steps in one kernel call, and keeps every promise that it makes eagerly."""

from functools import partial

import numpy as np
import pytest
from guard_bytes import guard_bytes
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import compiled
from minigrad.errors import DataError, DivergenceError
from minigrad.train import step as fit_step

X = np.sin(np.arange(130.0) ** 2).reshape(26, 5)
LABELS = np.argmax(X[:, :3], axis=1)

MODELS = {
    "plain": lambda: [nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 3)],
    "dropout": lambda: [nn.Dropout(0.1), nn.Linear(5, 20), nn.ReLU(), nn.Dropout(0.3), nn.Linear(20, 3)],
    "batch norm": lambda: [nn.Linear(5, 20, bias=False), nn.BatchNorm1d(20), nn.GELU(), nn.Linear(20, 3)],
}
OPTIMIZERS = {
    "Adam": lambda params: optim.Adam(params, 0.01),
    "SGD": lambda params: optim.SGD(params, 0.05),
    "momentum": lambda params: optim.SGD(params, 0.02, 0.9, weight_decay=0.1),
}


@pytest.fixture(autouse=True)
def steps_per_call(monkeypatch):
    """Kernels for runs of any length. The list has how many steps each call took, or 0 if it gave up."""
    counts, call = [], fit_step.Step._many_steps

    def counted(self, *stacks):
        if (compiled := self._many) is None:
            return None
        result = call(self, *stacks)
        counts.append(len(stacks[0]) if result else 0)
        assert compiled.eager_calls == 0
        return result

    monkeypatch.setattr(fit_step.Step, "_many_steps", counted)
    monkeypatch.setattr(fit_step, "STEPS_FOR_KERNELS", 0)
    monkeypatch.setattr(fit_step, "STEPS_FOR_REPLAY", 0)
    with guard_bytes():
        yield counts


def fit(layers="plain", optimizer="Adam", x=X, y=LABELS, callback=None, **options):
    """Everything that the run leaves behind."""
    mg.manual_seed(0)
    model = nn.Sequential(*MODELS.get(layers, layers)()).astype(float)
    optimizer = OPTIMIZERS.get(optimizer, optimizer)(model.parameters())
    options = {"loss": nn.CrossEntropyLoss(), "epochs": 4, "batch_size": 6, "progress": False} | options
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    watcher = callback and (lambda history: callback(len(history), model, optimizer))
    history = mg.fit(model, x, y, optimizer=optimizer, scheduler=scheduler, callback=watcher, **options)
    moments = [value for state in optimizer.state for value in state.values()]
    parts = [history.loss, *model.state_dict().values(), *moments, optimizer.steps, mg.generator().random()]
    return np.concatenate(parts, None)


def assert_as_eager(*args, **options):
    assert_allclose(fit(*args, **options), fit(*args, **options, compile=False), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("layers", "optimizer"), list(zip(MODELS, OPTIMIZERS)))
@pytest.mark.parametrize(("batch_size", "counts"), [(6, [3, 4, 4, 4]), (None, [])])
def test_a_run_ends_as_an_eager_one_with_the_same_draws(steps_per_call, layers, optimizer, batch_size, counts):
    assert_as_eager(layers, optimizer, batch_size=batch_size)
    assert steps_per_call == counts


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(np.array([1.0, 5, 0]), ignore_index=1), nn.CrossEntropyLoss(reduction="sum")]
)
def test_batches_count_towards_the_epochs_loss_as_they_do_eagerly(steps_per_call, loss):
    assert_as_eager(loss=loss, batch_size=2)
    assert steps_per_call == [12, 13, 13, 13]


def test_an_embedding_and_a_table_in_column_order(steps_per_call):
    layers = lambda: [nn.Embedding(7, 4), nn.Flatten(), nn.Linear(20, 3)]
    for batch_size in (13, None):
        assert_as_eager(layers, x=np.asfortranarray((X * 3 + 3).astype(int)), batch_size=batch_size)
    assert all(steps_per_call)


def test_a_callback_may_freeze_and_unfreeze_and_change_settings(steps_per_call):
    def meddle(epoch, model, optimizer):
        model[0].weight.requires_grad = epoch not in (1, 2)
        optimizer.betas = (0.9 - epoch // 4 / 10, 0.999)

    assert_as_eager(callback=meddle, epochs=6, batch_size=2)
    assert steps_per_call == [12, 13, 13, 13, 13, 13]


def test_a_wrong_label_in_the_middle_of_a_stack_is_named():
    with pytest.raises(DataError, match="The label 3 is not"):
        fit(y=np.where(np.arange(26) == 11, 3, LABELS), batch_size=2)


def test_divergence_is_reported_as_it_is_eagerly():
    def error(compile):
        sgd, line = lambda params: optim.SGD(params, 1e30), lambda: [nn.Linear(5, 1)]
        with pytest.raises(DivergenceError) as caught:
            fit(line, sgd, y=X[:, 0], loss=nn.MSELoss(), batch_size=2, compile=compile)
        return str(caught.value)

    assert error(None) == error(False)


@pytest.mark.parametrize("layers", MODELS)
def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, layers):
    stop_at = 3

    def interrupt(epoch, model, optimizer):
        if epoch == stop_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(layers, callback=interrupt, checkpoint=tmp_path / "run", batch_size=13)
    stop_at = None
    assert_equal(
        fit(layers, callback=interrupt, checkpoint=tmp_path / "run", resume=True, batch_size=13),
        fit(layers, batch_size=13),
    )


def test_a_dead_units_moments_never_turn_subnormal():
    def look(epoch, model, optimizer):
        mean = optimizer.state[0]["exp_avg"]
        assert epoch == 1 or not np.any((mean != 0) & (abs(mean) < np.finfo(float).tiny))
        assert epoch < 3 or not mean[:, 0].any()
        optimizer.state[0]["exp_avg"] = np.full(mean.shape, np.finfo(float).tiny * 2) if epoch == 1 else mean

    fit(x=X * [0, 1, 1, 1, 1], callback=look, batch_size=2)


def test_a_layer_that_starts_frozen_gets_its_state_one_step_at_a_time(steps_per_call):
    def layers():
        first, *rest = MODELS["plain"]()
        first.weight.requires_grad = False
        return [first, *rest]

    def thaw(epoch, model, optimizer):
        model[0].weight.requires_grad = epoch > 1

    assert_as_eager(layers, callback=thaw, batch_size=2)
    assert steps_per_call == [12, 13, 0, 13]


@pytest.mark.parametrize(("last_change", "programs"), [(12, 1), (2, 3)])
def test_settings_must_last_to_earn_a_program_and_such_a_run_resumes(tmp_path, monkeypatch, last_change, programs):
    monkeypatch.setattr(fit_step, "STEPS_FOR_REPLAY", 20)
    monkeypatch.setattr(fit_step, "STEPS_FOR_KERNELS", 100)
    traces, record, stop_at = [], compiled.record, None
    monkeypatch.setattr(compiled, "record", lambda *args, **choices: traces.append(args) or record(*args, **choices))

    def meddle(epoch, model, optimizer):
        if epoch == stop_at:
            raise KeyboardInterrupt
        model[0].p = optimizer.momentum = min(epoch, last_change) / 50

    run = partial(fit, "dropout", "momentum", callback=meddle, epochs=12, batch_size=2)
    unbroken = run()
    assert len(traces) == programs
    assert_allclose(unbroken, run(compile=False), rtol=1e-9, atol=1e-12)
    for stop_at in (3, 5, 11):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint=tmp_path / "run", resume=True)
    stop_at = None
    assert_equal(run(checkpoint=tmp_path / "run", resume=True), unbroken)
