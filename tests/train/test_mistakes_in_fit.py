"""Mistakes that would train with no error, but to the wrong end."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_equal
from sklearn.metrics import r2_score

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import SettingError

X = np.sin(np.arange(66.0) ** 2).reshape(22, 3)
LABELS = (X[:, 0] > 0) * 1


def fit(model, x=X, y=X[:, 0], **options):
    options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(model.parameters(), 0.1), "epochs": 2} | options
    return mg.fit(model, x, y, **options)


class EndsIn(nn.Module):
    def __init__(self, outputs, end):
        self.layer, self.end = nn.Linear(3, outputs), end

    def forward(self, x):
        return self.end(self.layer(x))


@pytest.mark.parametrize(
    ("outputs", "end", "loss"),
    [
        (2, F.softmax, nn.CrossEntropyLoss()),
        (2, lambda z: F.softmax(z[:, None])[:, 0], lambda p, y: F.cross_entropy(p, y)),
        (2, lambda z: np.exp(z) / np.exp(z).sum(1, keepdims=True), nn.CrossEntropyLoss()),
        (2, F.softmax, nn.NLLLoss()),
        (1, F.sigmoid, nn.BCEWithLogitsLoss()),
        (1, lambda z: scipy.special.expit(z).squeeze(), nn.BCEWithLogitsLoss()),
        (1, lambda z: 1 / (1 + np.exp(-z)), nn.BCEWithLogitsLoss()),
    ],
)
def test_probabilities_are_refused_as_logits_by_fit_and_warned_of_elsewhere(outputs, end, loss):
    model = EndsIn(outputs, end)
    before = model.state_dict()
    with pytest.raises(SettingError, match="ends in S"):
        fit(model, y=LABELS, loss=loss)
    assert_equal(model.state_dict(), before)
    with pytest.warns(UserWarning, match="ends in S"):
        loss(model(X), LABELS)


def test_a_sigmoid_before_cross_entropy_is_only_warned_of():
    with pytest.warns(UserWarning, match="ends in Sigmoid"):
        assert len(fit(EndsIn(2, F.sigmoid), y=LABELS, loss=nn.CrossEntropyLoss())) == 2


@pytest.mark.parametrize("end", [lambda z: F.softmax(z, 0), lambda z: 5 * F.sigmoid(z), lambda z: 2 / (1 + np.exp(z))])
def test_logits_that_only_have_such_an_op_in_them_are_fine(end):
    assert len(fit(EndsIn(2, end), y=LABELS, loss=nn.CrossEntropyLoss())) == 2


SEQUENCE_LAYERS = {
    "GRU": (lambda **options: nn.GRU(3, 3, **options), lambda layer, x: layer(x)[0]),
    "attention": (lambda **options: nn.MultiheadAttention(3, 1, **options), lambda layer, x: layer(x, x, x)[0]),
}


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
@pytest.mark.parametrize("batch_size", [1, 4, 5, 99])
def test_a_layer_that_runs_along_the_shuffled_axis_is_refused(name, batch_size):
    (build, call), x = SEQUENCE_LAYERS[name], np.sin(np.arange(96.0) ** 2).reshape(8, 4, 3)

    def model(layer, axes=(0, 0)):
        holder = nn.Sequential(lambda x: call(layer, x.swapaxes(*axes)).swapaxes(*axes))
        holder.held = [layer]
        return holder

    with pytest.raises(SettingError, match="batch_first"):
        fit(model(build()), x, x, batch_size=batch_size)
    assert len(fit(model(build(batch_first=True)), x, x, batch_size=batch_size)) == 2
    assert len(fit(model(build(), (0, 1)), x, x, batch_size=batch_size)) == 2
    assert len(fit(model(build()), x, x)) == 2


def test_a_function_that_takes_y_true_gets_the_target_there():
    model, y = nn.Linear(3, 1), X[:, 0] + 3
    metrics = {"r2": r2_score, "own": lambda y_pred, y_true: r2_score(y_true, y_pred)}
    history = fit(model, y=y, metrics=metrics, loss=lambda y_true, y_pred: F.mse_loss(y_pred, y_true.numpy()))
    expected = r2_score(y, mg.predict(model, X))
    assert [values[-1] for values in history.metrics.values()] == pytest.approx([expected] * 2)


def test_a_layer_that_was_replaced_after_the_optimizer_was_made_is_noticed():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    optimizer, model[1] = optim.SGD(model.parameters()), nn.Linear(2, 1)
    before = model.state_dict()
    with pytest.raises(SettingError, match="make the optimizer again"):
        fit(model, optimizer=optimizer)
    assert_equal(model.state_dict(), before)


def test_some_layers_alone_or_a_losss_own_parameter_may_be_optimized():
    model, scale = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)), nn.Parameter(1.0)
    fit(model, optimizer=optim.SGD([*model[1].parameters(), scale], 0.1), loss=lambda p, y: scale * F.mse_loss(p, y))
    assert scale.item() < 1


def test_a_tensor_that_requires_a_gradient_but_is_not_trained_is_warned_of():
    model = EndsIn(1, lambda z: z * model.gain)
    model.gain = Tensor(1.0, requires_grad=True)
    with pytest.warns(UserWarning, match=r"model\.gain.*nn\.Parameter"):
        fit(model)
    fit(model, optimizer=optim.SGD([*model.parameters(), model.gain]))
