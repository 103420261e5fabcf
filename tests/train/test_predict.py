"""`predict` gives the same answer however and whenever it is asked."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.errors import DataError, ShapeError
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
    first, resumed = (trained(checkpoint=tmp_path / "run") for _ in range(2))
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
    with pytest.raises(ShapeError, match="as from a GRU"):
        mg.predict(nn.Sequential(nn.GRU(3, 2), nn.Linear(2, 1)), FRAME)


def test_memory_stays_bounded(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f", (40_000, 200))
    model = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1))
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
