"""The estimators, by scikit-learn's own checks and in its tools."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import minigrad as mg
from minigrad import nn
from minigrad.errors import SettingError, ShapeError
from minigrad.sklearn import Classifier, Regressor

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"size": RNG.normal(size=120), "town": RNG.choice(list("abcdefghijkl"), 120)})
LABELS = np.where(TABLE["size"] + 2 * (TABLE["town"] < "g") > 1, "high", "low")
X = RNG.normal(size=(60, 3))


@pytest.mark.sweep
@parametrize_with_checks([Classifier(), Regressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_text_labels_and_sparse_columns_in_a_searched_pipeline():
    columns = make_column_transformer((StandardScaler(), ["size"]), (OneHotEncoder(), ["town"]))
    assert scipy.sparse.issparse(columns.fit_transform(TABLE))
    pipeline = make_pipeline(columns, Classifier(epochs=60, random_state=0))
    search = GridSearchCV(pipeline, {"classifier__lr": [1e-6, 1e-2]}, cv=2).fit(TABLE, LABELS)
    assert search.best_params_ == {"classifier__lr": 1e-2} and search.score(TABLE, LABELS) > 0.95
    assert_equal(pickle.loads(pickle.dumps(search)).predict(TABLE), search.predict(TABLE))


def with_dropout(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Dropout(0.5), nn.Linear(8, outputs))


@pytest.mark.sweep
def test_a_seed_gives_one_result_in_any_thread_or_process_and_leaves_the_shared_generator_alone():
    def trained(seed):
        return Regressor(with_dropout, epochs=40, batch_size=7, random_state=seed).fit(X, X[:, :2]).predict(X)

    stream, seeds = mg.generator().bit_generator.state, [0, 1, 0, 1]
    expected = list(map(trained, seeds))
    with ThreadPoolExecutor(4) as threads:
        assert_equal(list(threads.map(trained, seeds)), expected)
    assert_equal(joblib.Parallel(2)(map(joblib.delayed(trained), seeds)), expected)
    assert mg.generator().bit_generator.state == stream and not np.allclose(*expected[:2])


def test_a_given_module_is_copied_and_may_have_one_logit_for_two_classes():
    model, y = nn.Linear(3, 1), X[:, 0] > 0
    before, estimator = model.state_dict(), clone(Classifier(model, lr=0.1, epochs=80)).fit(X, y)
    assert_allclose(estimator.predict_proba(X)[:, 1], nn.functional.sigmoid(estimator.model_(X)).numpy()[:, 0], 1e-5)
    assert estimator.score(X, y) > 0.95
    assert_equal(model.state_dict(), before)
    with pytest.raises(ShapeError, match="3 classes"):
        Classifier(model).fit(X, np.arange(60) % 3)
    with pytest.raises(SettingError, match="logits"):
        Classifier(nn.Sequential(model, nn.Sigmoid())).fit(X, y)


def test_columns_in_another_order_are_refused_as_everywhere_in_scikit_learn():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        Regressor(epochs=1).fit(frame, X[:, 0]).predict(frame[list("cba")])


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_the_default_network_is_as_accurate_as_scikit_learns():
    x, y = load_digits(return_X_y=True)
    ours, theirs = (
        cross_val_score(kind(random_state=0), x / 16, y, cv=3).mean() for kind in (Classifier, MLPClassifier)
    )
    assert ours > theirs - 0.01


@pytest.mark.sweep
@pytest.mark.parametrize("unit", ["D", "ms", "ns"])
def test_dates_are_refused_whatever_their_unit(unit, table):
    days = np.arange("2020-01-01", "2020-01-09", dtype="datetime64[D]").astype(f"datetime64[{unit}]")
    for x in (
        days[:, None],
        table({"day": days}),
        table({"day": days, "n": np.arange(8.0)}),
        (days - days[0])[:, None],
    ):
        with pytest.raises(TypeError, match="dates or durations"):
            Regressor(epochs=1).fit(x, np.arange(8.0))
