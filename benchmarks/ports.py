"""What people bring from elsewhere: recurrent networks beside PyTorch's, and estimators beside scikit-learn's."""

import time
import warnings
from functools import partial

import numpy as np
import torch
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import scale
from steps import training_step
from timing import print_table, seconds_per_call, side_by_side

import minigrad as mg
from minigrad import nn, optim
from minigrad.sklearn import Classifier, Regressor

torch.set_num_threads(1)


def recurrent(kind, length, batch, inputs, hidden):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((length, batch, size), np.float32) for size in (inputs, hidden))
    ours, theirs = getattr(nn, kind)(inputs, hidden), getattr(torch.nn, kind)(inputs, hidden)
    ours.load_state_dict(theirs.state_dict())
    step = training_step(optim.Adam(ours.parameters()), lambda x, y: ((ours(x)[0] - y) ** 2).mean())
    peer = training_step(
        torch.optim.Adam(theirs.parameters(), fused=True), lambda x, y: ((theirs(x)[0] - y) ** 2).mean()
    )
    calls = {"compiled": partial(mg.compile(step), x, y), "peer": partial(peer, *map(torch.from_numpy, (x, y)))}
    np.testing.assert_allclose(*[[call().item() for _ in range(4)] for call in calls.values()], rtol=1e-4)
    calls["eager"] = partial(step, x, y)
    times = side_by_side({name: partial(seconds_per_call, call) for name, call in calls.items()}, 7)
    name = f"{kind}, {length} steps, batch {batch}, {inputs} → {hidden}"
    return [name, times["compiled"] * 1e6, times["peer"] / times["compiled"], times["peer"] / times["eager"]]


def cross_validation(name):
    """Both have their default size and take 200 epochs. Ours starts with no kernel built."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    ours, theirs, y = (Regressor, MLPRegressor, scale(y)) if name == "diabetes" else (Classifier, MLPClassifier, y)
    scores, times = [], []
    for estimator in (ours(random_state=0), theirs(random_state=0, n_iter_no_change=200)):
        start = time.perf_counter()
        scores.append(float(cross_val_score(estimator, scale(x), y).mean()))
        times.append(time.perf_counter() - start)
    return [name, *scores, times[0], times[1] / times[0]]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    sizes = [(30, 16, 8, 32), (50, 32, 4, 64), (21, 7, 5, 19)]
    rows = [recurrent("LSTM", *each) for each in sizes] + [recurrent(kind, *sizes[0]) for kind in ("GRU", "RNN")]
    print_table("A recurrent training step", ["", "Compiled, µs", "PyTorch / compiled", "PyTorch / eager"], rows)
    rows = [cross_validation(name) for name in ("digits", "breast_cancer", "diabetes", "wine")]
    print_table(
        "Five-fold cross-validation", ["", "Our score", "scikit-learn's", "Ours, s", "scikit-learn / ours"], rows
    )
