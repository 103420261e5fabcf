"""The training loop."""

import contextlib
import copy
import datetime
import itertools
import os
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim, oracles
from minigrad.compiler import compiled
from minigrad.errors import DataError, DivergenceError, DTypeError, SettingError, ShapeError
from minigrad.train import run as fit_run

X = np.sin(np.arange(66.0) ** 2).reshape(22, 3)
Y = X @ [1, -2, 0.5]


def fit(x=X, y=Y, model=None, lr=0.05, **options):
    mg.manual_seed(0)
    model = model or nn.Linear(np.shape(x)[1] if len(np.shape(x)) > 1 else 1, 1, dtype=float)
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


@pytest.mark.sweep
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


def test_a_callback_may_unfreeze_and_keep_changing_a_run_that_was_compiled_unasked():
    model = nn.Sequential(nn.Linear(3, 1), nn.Dropout())
    model[0].weight.requires_grad, start = False, model[0].weight.tolist()

    def callback(history):
        model[0].weight.requires_grad, model[1].p = True, 1 / (1 + len(history))

    assert len(fit(model=model, epochs=400, callback=callback)[1]) == 400 and model[0].weight.tolist() != start


QUICKEST = "llvm" if compiled.has_kernels() else "numpy"


class OwnLayer(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "backends"),
    [
        (nn.Linear, {"epochs": 5}, []),
        (nn.Linear, {"epochs": 400}, ["numpy"]),
        (nn.Linear, {"epochs": 10**6, "callback": lambda history: len(history) == 400}, [QUICKEST]),
        (nn.Linear, {"epochs": 400, "compile": False}, []),
        (OwnLayer, {"epochs": 400}, ["numpy"]),
        (OwnLayer, {"epochs": 5, "compile": True}, ["numpy"]),
    ],
)
def test_only_long_runs_compile_unasked(monkeypatch, kind, options, backends):
    steps, make = [], compiled.Compiled
    monkeypatch.setattr(compiled, "Compiled", lambda *args, **more: steps.append(make(*args, **more)) or steps[-1])
    found = fit(model=kind(3, 1, dtype=float), lr=0.001, **options)[1].loss
    assert [(step.backend or "llvm", step.eager_calls) for step in steps] == [(each, 0) for each in backends]
    assert all(step.traces == 1 for step in steps)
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


LABELS = np.array([0, 0, 1, 0, 0] * 4 + [1, 0])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (nn.CrossEntropyLoss([1, 10]), LABELS),
        (nn.CrossEntropyLoss(), np.where(np.arange(22) % 5, -100, LABELS)),  # Some batches have no label at all.
        (partial(F.cross_entropy, reduction="sum"), LABELS),
        (lambda p, y: F.mse_loss(p[:, 0], y, weight=1 + 9 * y), LABELS),
    ],
)
def test_the_losses_of_an_epoch_are_those_of_all_its_data(loss, labels, compile):
    options = {"lr": 0, "batch_size": 4, "loss": loss, "validation": (X, labels), "compile": compile}
    model, history = fit(X, labels, nn.Linear(3, 2, dtype=float), **options)
    assert_allclose([history.loss, history.val_loss], loss(model(X), labels).item())


def test_data_with_no_label_at_all_is_named():
    with pytest.raises(DataError, match="Every label is ignored"):
        fit(X, np.full(22, -100), nn.Linear(3, 2), loss=nn.CrossEntropyLoss())


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss([1, 10]), nn.CrossEntropyLoss(reduction="sum")])
def test_a_full_batch_in_pieces_steps_as_a_whole_one(tmp_path, monkeypatch, loss):
    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(fit_run, "_PIECE_BYTES", 5 * X[0].nbytes)
    start, mapped = nn.Linear(3, 2, dtype=float), np.load(tmp_path / "x.npy", "r")
    assert_allclose(*[fit(x, LABELS, copy.deepcopy(start), loss=loss)[1].loss for x in (X, mapped)])
    with pytest.raises(SettingError, match="batch_size"):
        fit(mapped, model=RunningTotal())


class RunningTotal(nn.Module):
    def __init__(self):
        self.w = nn.Parameter(1.0)

    def forward(self, x):
        return np.cumsum(self.w * x[:, 0])


def test_validation_sees_the_batches_that_training_does():
    x = np.sin(np.arange(2000.0))[:, None] + 0.01
    history = fit(x, np.cumsum(x), RunningTotal(), lr=0, validation=(x, np.cumsum(x)))[1]
    assert history.loss == history.val_loss == [0] * 5


def test_a_saturated_validation_prediction_does_not_end_the_run():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    model.load_state_dict({"0.weight": [[50]], "0.bias": [0]})
    assert fit([1.0], [1], model, loss=nn.BCELoss(), validation=([1.0, 1], [0, 1]))[1].val_loss == [50] * 5


def test_patience_with_no_finite_validation_loss_names_the_cause():
    held_out = X.copy()
    held_out[7, 1] = 1e30
    with pytest.raises(DataError, match=r"every epoch.*validation features.*column 1"):
        fit(model=nn.Linear(3, 1), validation=(held_out, Y), patience=2)


@pytest.mark.parametrize("compile", [False, True])
def test_a_loss_that_broadcasts_a_column_against_a_vector_raises(compile):
    with pytest.raises(ShapeError, match=r"column\[:, 0\]"):
        fit(loss=lambda p, y: ((p - y) ** 2).mean(), compile=compile)
    assert fit(loss=lambda p, y: ((p[:, 0] - y) ** 2).mean(), compile=compile)[1].loss == pytest.approx(fit()[1].loss)


@pytest.mark.parametrize(
    ("before", "callback", "batches"),
    [
        (lambda model: model[0].eval(), lambda model: None, 0),
        (lambda model: model.eval(), lambda model: None, 5),
        (lambda model: None, lambda model: model[0].eval(), 1),
        (lambda model: None, lambda model: model.eval(), 5),
    ],
)
def test_a_part_in_evaluation_mode_stays_there_and_a_whole_model_does_not(before, callback, batches):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    before(model)
    fit(model=model, validation=(X, Y), callback=lambda history: callback(model))
    assert model[0].num_batches_tracked.item() == batches


class Force(nn.Module):
    def __init__(self):
        self.energy = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x):
        x = mg.Tensor(x, requires_grad=True)
        return mg.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


def test_a_model_that_takes_gradients_itself_is_validated_and_resumed(tmp_path):
    def history():
        mg.manual_seed(0)
        return fit(X, X, Force(), validation=(X, X), checkpoint=tmp_path / "run", resume=True)[1]

    first = history()
    assert first.val_loss[:-1] == pytest.approx(first.loss[1:]) and history().loss == first.loss


def test_an_error_takes_back_the_optimizer_and_the_schedule_too():
    def states(epochs, fail_at):
        mg.manual_seed(0)
        model, calls = nn.Linear(3, 1), itertools.count()
        optimizer = optim.Adam(model.parameters())
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        loss = lambda p, y: F.mse_loss(p, y) * (1 / (next(calls) != fail_at))
        with contextlib.suppress(ZeroDivisionError):
            fit(model=model, optimizer=optimizer, scheduler=schedule, loss=loss, epochs=epochs, batch_size=5)
        return [part.state_dict() for part in (model, optimizer, schedule)]

    assert_equal(states(9, fail_at=13), states(2, fail_at=None))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
@pytest.mark.parametrize(("seeding", "distinct"), [("mg.generator()", 3), ("mg.manual_seed(0)", 1)])
def test_forked_workers_draw_their_own_numbers_unless_seeded(seeding, distinct):
    draw = "os.write(1, f'{mg.generator().random()} '.encode())"
    workers = f"for _ in 1, 2: os.fork() or ({draw}, os._exit(0)); os.wait()"
    script = "\n".join(["import os, minigrad as mg", seeding, workers, draw])
    assert len(set(subprocess.check_output([sys.executable, "-c", script]).split())) == distinct


def test_polars_and_arrow_tables_act_as_pandas_does(table):
    columns = {"a": X[:, 0], "b": np.arange(22) % 3, "c": X[:, 2] > 0}
    shuffled = {name: columns[name] for name in "cab"}
    found, expected = (
        fit(make(columns), make({"y": Y})["y"], validation=(make(shuffled), Y))[1] for make in (table, pd.DataFrame)
    )
    assert (found.loss, found.val_loss) == (expected.loss, expected.val_loss)
    for values in ([1.0, None], [1, None], [True, None]):
        with pytest.raises(DataError, match="missing value in column 'b', row 1"):
            fit(table({"a": [1, 2], "b": values}), [1, 2], nn.Linear(2, 1))
    with pytest.raises(DTypeError, match="column 'b'"):
        fit(table({"a": [1, 2], "b": [datetime.date(2020, 1, 1)] * 2}), [1, 2], nn.Linear(2, 1))


@pytest.mark.parametrize(("labels", "is_paired"), [([1, 2, 5], False), ([7, 8, 9], True), ([0, 1, 2], True)])
def test_indexes_that_overlap_in_part_are_refused(labels, is_paired):
    x, y = pd.Series([1.0, 2, 3], [1, 3, 5]), pd.Series([2.0, 4, 6], labels)
    with contextlib.nullcontext() if is_paired else pytest.raises(DataError, match="dropna"):
        assert fit(x, y)[1].loss == fit(x.to_numpy(), y.to_numpy())[1].loss


@pytest.mark.parametrize(
    ("end", "loss", "words"),
    [
        ([nn.Softmax()], nn.CrossEntropyLoss(), "Drop the Softmax"),
        ([nn.Sequential(nn.Softmax(1))], F.cross_entropy, "Drop the Softmax"),
        ([], nn.NLLLoss(), "ends in Linear"),
        ([nn.Softmax()], F.nll_loss, "ends in Softmax"),
    ],
)
def test_a_last_layer_that_does_not_suit_the_loss_is_refused_where_that_is_certain(end, loss, words):
    class Own(nn.Sequential):
        def forward(self, x):
            return F.log_softmax(super().forward(x))

    with pytest.raises(SettingError, match=words):
        fit(X, (Y > 0) * 1, nn.Sequential(nn.Linear(3, 2), *end), loss=loss)
    assert len(fit(X, (Y > 0) * 1, Own(nn.Linear(3, 2), *end), loss=loss)[1]) == 5


@pytest.mark.parametrize("epochs", [3, 800])
def test_the_path_can_have_every_step(epochs):
    options = {"batch_size": 7, "epochs": epochs, "lr": 0.001}
    by_step, by_epoch = (fit(**options, record_path=how)[1].path["weight"] for how in ("step", True))
    assert len(by_step) == 1 + 4 * epochs and len({each.tobytes() for each in by_step}) == len(by_step)
    assert_allclose(by_step[::4], by_epoch, rtol=1e-12)


@pytest.mark.parametrize(("norm", "steps"), [([], 4), ([nn.BatchNorm1d(1)], 3)])
def test_an_unfinished_epoch_leaves_no_steps_in_the_path(norm, steps):
    calls = itertools.count()

    def loss(prediction, target):
        if next(calls) == 2 * steps + 2:
            raise KeyboardInterrupt
        return F.mse_loss(prediction, target)

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(model=nn.Sequential(nn.Linear(3, 1), *norm), loss=loss, batch_size=7, record_path="step")
    assert len(caught.value.history.path["0.weight"]) == 1 + 2 * steps
