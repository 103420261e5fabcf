"""A search over settings on a Dask cluster, through joblib, with scikit-learn's copy of the UCI digits."""

import argparse
import itertools

import joblib
from dask.distributed import Client
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score

from minigrad.sklearn import Classifier

SETTINGS = [
    {"lr": lr, "weight_decay": decay} for lr, decay in itertools.product((1e-3, 3e-3, 1e-2), (1e-4, 1e-3, 1e-2))
]


def score(settings, epochs):
    """Each task loads the data itself. Dask can then simply run it again if its worker is lost."""
    x, y = load_digits(return_X_y=True)
    return cross_val_score(Classifier(**settings, epochs=epochs, random_state=0), x / 16, y, cv=3).mean()


def search(epochs=200, score=score):
    return joblib.Parallel()(joblib.delayed(score)(settings, epochs) for settings in SETTINGS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="its address. By default, two workers start on this machine")
    address = parser.parse_args().scheduler
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(address) if address else Client(**local), joblib.parallel_config("dask", n_jobs=-1):
        for accuracy, settings in sorted(zip(search(), SETTINGS), key=lambda pair: -pair[0]):
            print(f"accuracy {accuracy:.2%} with {settings}")
