import copy
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim, oracles
from minigrad.errors import CheckpointError, DataError, DivergenceError, DTypeError, SettingError, ShapeError
from minigrad.train import step as fit_step

X = np.sin(np.arange(66.0) ** 2).reshape(22, 3)
Y = X @ [1, -2, 0.5]


def fit(x=X, y=Y, model=None, lr=0.05, **options):
    mg.manual_seed(0)
    model = model or nn.Linear(np.shape(x)[1] if np.ndim(x) > 1 else 1, 1, dtype=float)
    options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(model.parameters(), lr=lr), "epochs": 5} | options
    return model, mg.fit(model, x, y, **options)


def test_full_batch_is_the_textbooks_descent():
    model, history = fit(X[:, 0], loss=nn.MSELoss(reduction="sum"), lr=0.01, record_path=True)
    path = np.column_stack([np.ravel(history.path[name]) for name in ("bias", "weight")])
    for epoch, loss in enumerate(history.loss):
        assert loss == pytest.approx(oracles.line_loss(path[epoch], X[:, 0], Y))
        assert_allclose(path[epoch + 1], oracles.line_update(path[epoch], X[:, 0], Y, 0.01))
    assert len(history.loss) == 5 and model.weight.item() == path[-1, 1]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_short_last_batch_is_weighted_by_its_size(reduction):
    loss = nn.MSELoss(reduction=reduction)
    model, history = fit(lr=0, batch_size=5, loss=loss)
    assert_allclose(history.loss, loss(model(X), Y).item())


def test_it_equals_a_loop_over_the_public_batches():
    fitted, _ = fit(batch_size=5)
    model, _ = fit(epochs=0)
    optimizer, seen = optim.SGD(model.parameters(), lr=0.05), []
    loader = mg.batches(X, Y, batch_size=5)
    for _ in range(5):
        for x, y in loader:
            optimizer.zero_grad()
            nn.MSELoss()(model(x), y).backward()
            optimizer.step()
            seen += list(y)
    assert_equal(model.state_dict(), fitted.state_dict())
    assert sorted(seen[:22]) == sorted(Y) and seen[:22] != seen[22:44] and len(loader) == 5


def test_data_gives_the_same_result_however_it_is_held(tmp_path):
    x = np.column_stack([X[:, 0], np.arange(22) % 3, X[:, 2] > 0])
    frame = pd.DataFrame({"a": x[:, 0], "b": pd.array(x[:, 1], "Int64"), "c": pd.array(x[:, 2] > 0, "boolean")})
    frame.index = labels = [f"row {i % 7}" for i in range(22)]
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    forms = [
        (x.tolist(), Y.tolist()),
        (frame, pd.Series(Y, labels)),
        (frame, pd.DataFrame(Y)),
        (mg.Tensor(x), Y[:, None]),
    ]
    for form in [*forms, (np.load(tmp_path / "x.npy", mmap_mode="r"), Y)]:
        assert fit(*form, batch_size=4)[1].loss == fit(x, Y, batch_size=4)[1].loss


@pytest.mark.parametrize(("dtype", "batch_size"), [("f", 100), ("d", 100), ("f", None), ("d", None)])
def test_a_memory_map_is_never_copied_whole(tmp_path, dtype, batch_size):
    x, y = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, (4000, 2000)), np.zeros(4000)
    fit(epochs=1, checkpoint=tmp_path / "warm")
    tracemalloc.start()
    options = {"validation": (x, y), "checkpoint": tmp_path / "run", "batch_size": batch_size}
    fit(x, y, nn.Linear(2000, 1), epochs=1, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3


@pytest.mark.parametrize(
    ("x", "y", "error", "words"),
    [
        (
            pd.DataFrame({"mass": [1, None]}, ["p", "q"], dtype="Int64"),
            [1, 2],
            DataError,
            r"missing.*'mass', row 1 \(index 'q'\)",
        ),
        ([[1, 2], [3, np.inf]], [1, 2], DataError, "infinite value in column 1, row 1"),
        ([1, 2], pd.Series([np.nan, 2], name="price"), DataError, "y has a missing value in column 'price', row 0"),
        (pd.DataFrame({"sex": ["f", "m"]}), [1, 2], DTypeError, "column 'sex'.*'f' in row 0"),
        ([1, 2, 3], [1, 2], ShapeError, "x has 3 rows and y has 2"),
        (pd.Series([1, 2]), pd.Series([2, 1], [1, 0]), DataError, "different orders"),
    ],
)
def test_bad_data_is_refused_before_the_first_step(x, y, error, words):
    with pytest.raises(error, match=words):
        fit(x, y, callback=pytest.fail)


def test_validation_metrics_schedule_callback_and_modes():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 1)).eval()
    model[2].train()
    optimizer, frame = optim.SGD(model.parameters(), lr=0.1), pd.DataFrame(X, columns=list("abc"))
    _, history = fit(
        frame,
        model=model,
        optimizer=optimizer,
        batch_size=7,  # Leaves one example over, which batch norm cannot take alone.
        validation=(frame[list("cab")], Y),
        metrics={"mse": lambda prediction, y: np.mean((prediction - y) ** 2)},
        scheduler=optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        callback=lambda history: len(history) == 4,
    )
    assert [layer.training for layer in model] == [False, False, True, False]
    assert model[1].num_batches_tracked.item() == 12 and history.lr == [0.1, 0.1, 0.05, 0.05]
    assert history.val_loss[-1] == pytest.approx(nn.MSELoss()(model.eval()(X), Y).item())
    table = history.to_frame()
    assert list(table) == ["loss", "val_loss", "mse", "lr"] and list(table.index) == [1, 2, 3, 4]
    assert_allclose(table.mse, table.val_loss, rtol=1e-5)


def test_early_stopping_restores_the_best_weights():
    model, history = fit(validation=(X, Y / 2), patience=3, epochs=100)
    assert 1 < history.best_epoch == len(history) - 3 == np.argmin(history.val_loss) + 1
    assert nn.MSELoss()(model(X), Y / 2).item() == min(history.val_loss)
    with pytest.raises(SettingError, match="validation"):
        fit(patience=3)


def test_progress_is_ten_lines_a_bar_or_nothing(capsys, monkeypatch):
    fit(epochs=25), fit(epochs=25, progress=False)
    assert capsys.readouterr() == ("", "")
    fit(epochs=25, progress=True)
    assert len(capsys.readouterr().err.splitlines()) == 10
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(epochs=25, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("epochs", [8, 500])
@pytest.mark.parametrize(("scale", "lr", "words"), [(1000, 0.1, "features look unscaled"), (1, 50, "well scaled")])
def test_a_diverging_run_says_why_and_leaves_usable_weights(scale, lr, words, epochs):
    model = nn.Linear(3, 1)
    with pytest.raises(DivergenceError, match=rf"(?s)in epoch \d+.*learning rate.*{words}") as caught:
        fit(X * scale, model=model, lr=lr, epochs=epochs)
    assert f"epoch {len(caught.value.history.loss) + 1}" in str(caught.value) and abs(model.weight.numpy()).max() < 1


def test_ctrl_c_leaves_the_last_whole_epoch():
    calls = []

    def loss(prediction, y):
        calls.append(1)
        if len(calls) == 13:
            raise KeyboardInterrupt
        return nn.MSELoss()(prediction, y)

    model, _ = fit(epochs=0)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(model=model, loss=loss, batch_size=5)
    twin, history = fit(model=fit(epochs=0)[0], epochs=2, batch_size=5)
    assert caught.value.history.loss == history.loss
    assert_equal(model.state_dict(), twin.state_dict())


def long_run(path, kill_at=None, epochs=60, lr=0.01, width=4, x=X, loss=None, **options):
    mg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 1))
    optimizer, epochs_run = optim.Adam(model.parameters(), lr=lr), []

    def callback(history):
        epochs_run.append(len(history))
        if len(history) == 10:
            model[0].weight.requires_grad, model[3].p = False, 0.5
        if len(history) == kill_at:
            signal.raise_signal(signal.SIGKILL)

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


@pytest.mark.parametrize("steps_for_kernels", [fit_step.STEPS_FOR_KERNELS, 0])
def test_a_killed_run_resumes_bit_identically(tmp_path, monkeypatch, steps_for_kernels):
    monkeypatch.setattr(fit_step, "STEPS_FOR_KERNELS", steps_for_kernels)
    script = f"from test_fit import *; fit_step.STEPS_FOR_KERNELS = {steps_for_kernels}; long_run('{tmp_path}/run', 20)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent).returncode == -signal.SIGKILL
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


def test_a_callback_may_unfreeze_and_keep_changing_a_run_that_was_compiled_unasked():
    model = nn.Sequential(nn.Linear(3, 1), nn.Dropout())
    model[0].weight.requires_grad, start = False, model[0].weight.tolist()

    def callback(history):
        model[0].weight.requires_grad, model[1].p = True, 1 / (1 + len(history))

    assert len(fit(model=model, epochs=400, callback=callback)[1]) == 400 and model[0].weight.tolist() != start


class OwnLayer(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "backends"),
    [
        (nn.Linear, {"epochs": 5}, []),
        (nn.Linear, {"epochs": 400}, ["numpy"]),
        (nn.Linear, {"epochs": 10**6, "callback": lambda history: len(history) == 400}, ["numba"]),
        (nn.Linear, {"epochs": 400, "compile": False}, []),
        (OwnLayer, {"epochs": 400}, []),
        (OwnLayer, {"epochs": 5, "compile": True}, ["numpy"]),
    ],
)
def test_only_long_runs_of_our_own_classes_compile_unasked(monkeypatch, kind, options, backends):
    steps = []
    monkeypatch.setattr(
        fit_step, "compile", lambda f, backend: steps.append(mg.compile(f, backend=backend)) or steps[-1]
    )
    found = fit(model=kind(3, 1, dtype=float), lr=0.001, **options)[1].loss
    assert [(step.backend, step.traces, step.eager_calls) for step in steps] == [(each, 1, 0) for each in backends]
    assert_allclose(found, fit(model=fit(epochs=0)[0], lr=0.001, **options | {"compile": False})[1].loss, rtol=1e-10)


def test_a_sweep_over_worker_processes_equals_one_in_this_process():
    swish = mg.op(lambda x: x / (1 + np.exp(-x)))
    swish.defvjp(lambda g, out, x: g * (out + (1 - out) / (1 + np.exp(-x))))
    start = nn.Sequential(nn.Linear(3, 4), swish, nn.Dropout(0.1), nn.Linear(4, 1))

    def trial(model, lr, x, y):
        mg.manual_seed(1)
        mg.fit(model, x, y, loss=nn.MSELoss(), optimizer=optim.Adam(model.parameters(), lr), epochs=3, batch_size=5)
        return model

    models = joblib.Parallel(2)(joblib.delayed(trial)(start, lr, X, Y) for lr in (0.1, 0.01))
    assert_equal(
        [m.state_dict() for m in models], [trial(copy.deepcopy(start), lr, X, Y).state_dict() for lr in (0.1, 0.01)]
    )


@pytest.mark.parametrize("epochs", [60, 300])
def test_a_compiled_run_with_a_short_last_batch_ends_as_an_eager_one(epochs):
    def trained(compile):
        mg.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).astype(float)
        optimizer = optim.Adam(model.parameters())
        return fit(model=model, optimizer=optimizer, epochs=epochs, batch_size=5, compile=compile)[1].loss

    assert_allclose(trained(None), trained(False), rtol=1e-9)


def test_a_metric_must_return_one_number():
    with pytest.raises(ShapeError, match=r"'errors' must return one number, but returned shape \(22,\)"):
        fit(metrics={"errors": lambda prediction, target: abs(prediction - target)})


def test_a_missing_category_stays_missing():
    with pytest.raises(DataError, match="missing value in column 'a', row 1"):
        fit(pd.DataFrame({"a": pd.Categorical([1, None, 3]), "b": [1, 2, 3]}), [1, 2, 3])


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
    shutil.copy(Path(__file__).parent / "data" / "run1.npz", tmp_path / "run")
    assert_allclose(run_of_format_1(tmp_path / "run", stop_at=1).loss, run_of_format_1(None).loss, rtol=1e-9)


class FrozenNorm(nn.Module):
    def __init__(self):
        self.norm, self.linear = nn.BatchNorm1d(3), nn.Linear(3, 1)
        self.linear.owner = [self]

    def forward(self, x):
        return self.linear(self.norm(x))

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


class WithOwnLoop(nn.Sequential):
    def train(self, x, y):
        raise AssertionError("This is not a mode.")


@pytest.mark.parametrize("wrap", [lambda part: part, nn.Sequential, WithOwnLoop])
def test_an_overridden_train_keeps_its_part_in_evaluation_mode(wrap):
    frozen, modes = FrozenNorm(), []
    model = nn.Sequential(wrap(frozen)).train()
    assert frozen.linear.training and not frozen.norm.training and [*frozen.children()] == [frozen.norm, frozen.linear]
    fit(model=model[0], validation=(X, Y), callback=lambda history: modes.append(frozen.linear.training))
    assert modes == [True] * 5 and frozen.norm.num_batches_tracked.item() == 0


def test_transforms_go_to_worker_processes():
    slope = mg.grad(lambda x: x**3)
    assert joblib.Parallel(2)(joblib.delayed(f)(2.0) for f in (slope, mg.grad(slope))) == [12, 12]
    assert pickle.loads(pickle.dumps(mg.compile(mg.hessian(np.sin), backend="numpy")))(np.float64(0)) == 0
