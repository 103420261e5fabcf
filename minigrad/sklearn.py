"""scikit-learn estimators around `fit` and `predict`."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from minigrad import nn, optim
from minigrad.arrays import Array, column_names
from minigrad.errors import DTypeError, SettingError, ShapeError, needs_extra
from minigrad.randomness import drawing_from
from minigrad.train.data import remember_columns
from minigrad.train.fit import fit
from minigrad.train.predict import predict

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["Classifier", "Regressor"]

_TABLE: dict[str, Any] = {"accept_sparse": ["csr", "csc"], "dtype": [np.float64, np.float32]}


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        model: nn.Module | Callable[[int, int], nn.Module] | None = None,
        *,
        hidden: Sequence[int] = (100,),
        lr: float = 1e-3,
        epochs: int = 200,
        batch_size: int | None = 200,
        weight_decay: float = 1e-4,
        random_state: Any = None,
        compile: bool | None = None,
    ) -> None:
        """
        model: a Module, which is copied with the weights that it has, or a function from the numbers of inputs and
            outputs to a new one. By default, a ReLU network with `hidden` units in its hidden layers.
        lr, weight_decay: Adam's.
        epochs, batch_size, compile: as for `mg.fit`.

        After `fit`, `model_` is the trained Module and `history_` its History.
        """
        self.model, self.hidden, self.lr, self.epochs, self.batch_size = model, hidden, lr, epochs, batch_size
        self.weight_decay, self.random_state, self.compile = weight_decay, random_state, compile

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _train(self, x: Array, y: Array, outputs: int, loss_for: Callable[[nn.Module, int], Any]) -> None:
        """All draws come from a generator of this call's own, so that other threads cannot change the result."""
        x, seed = _dense(x), check_random_state(self.random_state).randint(2**31 - 1)
        with drawing_from(np.random.default_rng(seed)):
            model = self._new_model(x.shape[1], outputs)
            loss = loss_for(model, predict(model, x[:2])[0].size)
            optimizer = optim.Adam(model.parameters(), self.lr, weight_decay=self.weight_decay)
            options: dict[str, Any] = {"epochs": self.epochs, "batch_size": self.batch_size, "compile": self.compile}
            history = fit(model, x, y, loss=loss, optimizer=optimizer, progress=False, **options)
        if self.model is None:  # It has trained in float32, which is twice as quick, but predicts in the data's dtype.
            model.astype(x.dtype)
        remember_columns(model, [list(getattr(self, "feature_names_in_", ())), None])
        self.model_, self.history_ = model.eval(), history

    def _new_model(self, inputs: int, outputs: int) -> nn.Module:
        if self.model is not None:
            model = copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model(inputs, outputs)
            if not isinstance(model, nn.Module):
                raise SettingError(f"model must be an nn.Module, or a function that returns one, not {model!r:.60}.")
            return model
        sizes = itertools.pairwise([inputs, *np.atleast_1d(self.hidden).tolist(), outputs])
        layers = [nn.Linear(*pair) for pair in sizes]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
        return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self, "model_")
        x = _dense(validate_data(self, _without_dates(X), reset=False, **_TABLE))
        return predict(self.model_, x).reshape(len(x), -1)


def _without_dates(X: Any) -> Any:
    """scikit-learn would turn a date into a count of whichever unit it is stored in, such as seconds or days."""
    if hasattr(X, "iloc") and X.ndim == 2:
        dtypes = list(X.dtypes)
    elif names := column_names(X):
        dtypes = [np.asarray(X[name]).dtype for name in names]
    else:
        dtypes = [np.asarray(X).dtype if isinstance(X, list | tuple) else getattr(X, "dtype", None)]
    if any(getattr(dtype, "kind", None) in ("m", "M") for dtype in dtypes):
        raise DTypeError("X has dates or durations. Convert them to plain numbers first, such as days since a start.")
    return X


def _dense(x: Any) -> Array:
    return x.toarray() if hasattr(x, "toarray") else x


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A classifier trained by cross-entropy. The model gives a logit for each class, or just one for two classes."""

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, _without_dates(X), y, **_TABLE)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)

        def loss_for(model: nn.Module, outputs: int) -> nn.Module:
            if outputs != len(classes) and (outputs, len(classes)) != (1, 2):
                raise ShapeError(f"There are {len(classes)} classes, but the model has {outputs} outputs.")
            return nn.CrossEntropyLoss() if outputs == len(classes) else nn.BCEWithLogitsLoss()

        self._train(x, labels, len(classes), loss_for)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Array:
        logits = self._outputs(X)
        if logits.shape[1] < len(self.classes_):
            logits = np.column_stack([np.zeros_like(logits), logits])
        return nn.functional.softmax(logits).numpy().copy()

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A regressor trained by the mean squared error, for one target or several."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, _without_dates(X), y, multi_output=True, y_numeric=True, **_TABLE)
        y = _dense(y)
        self._train(x, y.reshape(len(y), -1), y[0].size, lambda model, outputs: nn.MSELoss())
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> Array:
        return self._outputs(X).reshape(-1, *self._target_shape)
