"""`predict` gives the same answer however and whenever it is asked."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.errors import DataError, SettingError, ShapeError
from minigrad.sklearn import Regressor

FRAME = pd.DataFrame(np.sin(np.arange(60.0) ** 2).reshape(20, 3), columns=list("abc"))
Y = FRAME["a"] - 2 * FRAME["c"]


def trained(x=FRAME, model=None, **options):
    mg.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
    mg.fit(model, x, Y, loss=nn.MSELoss(), optimizer=optim.SGD(model.parameters(), 0.1), epochs=3, **options)
    return model


def test_it_is_evaluation_mode_and_leaves_the_model_as_it_was():
    model = trained()
    before, found = model.state_dict(), mg.predict(model, FRAME, batch_size=7)
    assert all(module.training for module in model.modules()) and type(found) is np.ndarray
    assert_equal(model.state_dict(), before)
    assert_allclose(found, model.eval()(FRAME).numpy(), atol=1e-6, strict=True)


def test_a_part_in_training_mode_is_switched_too():
    model = trained().eval()
    expected = mg.predict(model, FRAME)
    model[2].train()
    assert_equal(mg.predict(model, FRAME), expected)


def test_threads_do_not_switch_dropout_back_on_for_each_other():
    model = trained()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: mg.predict(model, FRAME, batch_size=1), range(40)))
    assert_equal(results, [results[0]] * 40)
    assert model.training


def test_columns_are_matched_by_name_also_after_a_pickle(table):
    model = pickle.loads(pickle.dumps(trained(table(FRAME.to_dict("list")))))
    assert_equal(mg.predict(model, table(FRAME[list("cab")].to_dict("list"))), mg.predict(model, FRAME.to_numpy()))
    for wrong in (FRAME.rename(columns={"a": "z"}), FRAME[list("ab")], FRAME.assign(d=1)):
        with pytest.raises(DataError, match="has the columns"):
            mg.predict(model, table(wrong.to_dict("list")))
    assert all("column" not in key for key in model.state_dict()) and "column" not in repr(model)


def test_a_second_fit_matches_them_too_and_a_resumed_run_knows_them(tmp_path):
    assert_equal(trained(FRAME[list("cba")], trained()).state_dict(), trained(FRAME, trained()).state_dict())
    first, resumed = (trained(checkpoint=tmp_path / "run", resume=True) for _ in range(2))
    assert_equal(mg.predict(resumed, FRAME[list("bca")]), mg.predict(first, FRAME))


def test_names_follow_the_first_layer_and_never_outlive_their_data():
    model, swapped = trained(), FRAME[list("bac")]
    for other in (model[:1], nn.Sequential(model, nn.Tanh())):
        assert_equal(mg.predict(other, swapped), mg.predict(other, FRAME.to_numpy()))
    with pytest.raises(DataError, match="has the columns"):
        trained(swapped.rename(columns={"a": "A"}), model)
    for refitted in (Regressor(model, epochs=2).fit(swapped, Y).model_, trained(swapped.to_numpy(), model)):
        assert_equal(mg.predict(refitted, swapped), mg.predict(refitted, swapped.to_numpy()))
    inner = Regressor(epochs=2).fit(FRAME, Y).model_
    assert_equal(mg.predict(inner, swapped), mg.predict(inner, FRAME))


def test_bad_data_and_outputs_are_named():
    with pytest.raises(DataError, match="missing value in column 'b', row 0"):
        mg.predict(trained(), FRAME.assign(b=np.nan))
    with pytest.raises(ShapeError, match="a tuple"):
        mg.predict(nn.GRU(3, 2), FRAME)
    with pytest.raises(ShapeError, match="returns a tuple"):
        mg.predict(nn.Sequential(nn.GRU(3, 2), nn.Linear(2, 1)), FRAME)


@pytest.mark.parametrize("activation", [nn.Tanh(), lambda x: np.tanh(x)])
def test_memory_stays_bounded(tmp_path, activation):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f", (40_000, 200))
    model = nn.Sequential(nn.Linear(200, 200), activation, nn.Linear(200, 1))
    tracemalloc.start()
    assert mg.predict(model, x).shape == (40_000, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 5


def test_a_model_that_takes_gradients_itself():
    class Slope(nn.Module):
        def forward(self, x):
            x.requires_grad = True
            return mg.autograd.grad((x**2).sum(), x)[0]

    assert mg.predict(Slope(), [1.0, 2.0]).tolist() == [2, 4]


class Own(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x)


BUILDS = pytest.mark.parametrize("build", [Own, lambda: nn.Linear(3, 1), lambda: nn.Sequential(nn.Tanh(), Own())])
MOVED = FRAME[list("cab")]


@BUILDS
def test_names_travel_with_the_weights(build, tmp_path):
    first = trained(FRAME, build())
    mg.save({"best": [first.state_dict()]}, tmp_path / "state")
    for state in (first.state_dict(), mg.load(tmp_path / "state")["best"][0], copy.deepcopy(first.state_dict())):
        for second in (build(), trained(MOVED, build())):
            second.load_state_dict(state)
            assert list(state) == list(build().state_dict())
            assert_equal(mg.predict(second, MOVED), mg.predict(first, FRAME))
    second.load_state_dict(trained(FRAME.to_numpy(), build()).state_dict())
    assert_equal(mg.predict(second, MOVED), mg.predict(second, MOVED.to_numpy()))


@pytest.mark.parametrize(
    "labels", [[2, 0, 1], pd.date_range("2020", periods=3), pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)])]
)
def test_labels_need_not_be_text(labels, tmp_path):
    frame, fresh = FRAME.set_axis(labels, axis=1), Own()
    mg.save(trained(frame, Own()).state_dict(), tmp_path / "state")
    fresh.load_state_dict(mg.load(tmp_path / "state"))
    assert_equal(mg.predict(fresh, frame.iloc[:, ::-1]), mg.predict(fresh, frame.to_numpy()))


@BUILDS
def test_every_way_in_matches_columns_by_name(build):
    model = trained(FRAME, build(), validation=(FRAME, Y), patience=1)
    expected, compiled = model(FRAME.to_numpy()).numpy(), mg.compile(model, backend="numpy")
    for call in (model, compiled, lambda x: model(x=x), lambda x: nn.functional_call(model, {}, x)):
        for frame in (MOVED, FRAME, FRAME[list("bca")]):
            assert_allclose(call(frame).numpy(), expected, atol=1e-6)
            assert_allclose(call(frame.iloc[4]).numpy(), expected[4], atol=1e-6)
        assert_allclose(call(pd.Series(FRAME.to_numpy()[4])).numpy(), expected[4], atol=1e-6)
        for wrong in (FRAME.rename(columns={"a": "z"}), FRAME.rename(columns=str.upper).iloc[0]):
            with pytest.raises(DataError, match="has the columns"):
                call(wrong)


def test_a_second_fit_matches_the_targets_by_name():
    def twice(second):
        mg.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
        for y in (FRAME[list("ab")], second):
            mg.fit(model, FRAME, y, loss=nn.MSELoss(), optimizer=optim.SGD(model.parameters(), 0.1), epochs=2)
        return mg.predict(model, FRAME)

    assert_equal(twice(FRAME[list("ba")]), twice(FRAME[list("ab")]))


@pytest.mark.parametrize(
    "end",
    [
        lambda: nn.Sequential(nn.GRU(3, 2), lambda pair: pair[0]),
        lambda: lambda x: x - x.mean(0),
        lambda: lambda x: x + np.arange(len(x))[:, None],
        lambda: nn.Softmax(0),
        lambda: nn.BatchNorm1d(3, track_running_stats=False),
    ],
)
def test_rows_that_depend_on_one_another_go_through_together(end):
    model, x = nn.Sequential(end()), np.sin(np.arange(3300.0) ** 2).reshape(-1, 3)
    assert_equal(mg.predict(model, x), model.eval()(mg.Tensor(x)).numpy())


def test_a_batch_size_that_would_cut_a_sequence_is_refused():
    with pytest.raises(SettingError, match="batch_first"):
        mg.predict(nn.Sequential(nn.GRU(3, 2), lambda pair: pair[0]), FRAME, batch_size=5)


def test_the_names_of_a_trained_part_count_too():
    part, wrapper = trained(FRAME, Own()), Own()
    wrapper.layer, expected = part, mg.predict(part, FRAME)
    for model in (wrapper, nn.Sequential(nn.Identity(), part)):
        for found in (mg.predict(model, MOVED), model(MOVED).numpy(), mg.vmap(model)(MOVED)):
            assert_allclose(np.asarray(mg.ops.plain(found)), expected, atol=1e-6)
