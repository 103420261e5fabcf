"""A beginner's mistake is answered with its own remedy."""

import inspect
import math
import time

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, advice, nn, optim
from minigrad.errors import CompileError, DataError, DTypeError, GraphError, MinigradError, NonFiniteError, ShapeError

IMAGES, LABELS = np.ones((4, 1, 5, 5)), np.array([1, 0])


def weights(*values):
    return Tensor(np.array(values or [0.2, 0.7]), requires_grad=True)


@pytest.mark.parametrize(
    ("convolution", "x", "inputs", "words"),
    [
        (nn.Conv2d, IMAGES, 18, r"\. Add nn.Flatten\(\) before it\.$"),
        (nn.Conv1d, IMAGES[:, :, 0], 6, r"\. Add nn.Flatten\(\) before it\.$"),
        (nn.Conv2d, IMAGES, 50, r"add nn.Flatten\(\) and use Linear\(18, 10\)"),
    ],
)
def test_a_linear_after_a_convolution_asks_for_flatten(convolution, x, inputs, words):
    with pytest.raises(ShapeError, match=words):
        nn.Sequential(convolution(1, 2, 3), nn.Linear(inputs, 10))(x)


@pytest.mark.parametrize("recurrent", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("following", [nn.Linear(3, 1), F.relu, lambda out: out[:, -1]])
@pytest.mark.parametrize("run", [lambda model, x: model(x), mg.predict])
def test_a_layer_that_returns_a_tuple_is_said_to(recurrent, following, run):
    with pytest.raises((MinigradError, TypeError), match="returns a tuple") as caught:
        run(nn.Sequential(recurrent(5, 3), following), IMAGES[:, 0])
    assert "SciPy" not in str(caught.value) and "unequal" not in str(caught.value)


def test_a_tuple_is_explained_outside_a_sequential_too():
    with pytest.raises(GraphError, match="out, _ = layer"):
        nn.Linear(3, 1)(nn.LSTM(5, 3)(IMAGES[:, 0]))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.Linear(4, 2), np.ones(4)),
        (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), pd.Series(np.ones(4))),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 2)), IMAGES[0]),
        (nn.Sequential(lambda x: x[:, :2]), np.ones(4)),
    ],
)
def test_predict_on_one_example_asks_for_a_batch(model, x):
    before = model.state_dict()
    with pytest.raises(ShapeError, match=r"x\[None\]"):
        mg.predict(model, x)
    np.testing.assert_equal(model.state_dict(), before)


def test_a_batch_of_the_wrong_width_is_not_taken_for_one_example():
    with pytest.raises(ShapeError, match="expects 4 features"):
        mg.predict(nn.Linear(4, 2), np.ones((3, 5)))


@pytest.mark.parametrize(
    ("loss", "prediction"),
    [
        (nn.BCELoss(), [0.2, 0.7]),
        (F.binary_cross_entropy, [0.2, 0.7]),
        (nn.BCEWithLogitsLoss(), [-2.0, 3.0]),
        (nn.CrossEntropyLoss(), np.eye(2, 3)),
        (nn.NLLLoss(), -np.eye(2, 3)),
    ],
)
def test_swapped_arguments_of_a_loss(loss, prediction):
    with pytest.raises(DataError, match="prediction comes first"):
        loss(LABELS, weights(*prediction))


def test_a_saturated_sigmoid_is_not_taken_for_swapped_arguments():
    with pytest.raises(DataError, match="Drop the final sigmoid"):
        nn.BCELoss()(weights(0.0, 1.0), weights())


def test_an_update_that_rebinds_the_weight():
    w, remedy = weights(), r"w -= lr \* w.grad` under `with mg.no_grad"
    w.sum().backward()
    with pytest.warns(UserWarning, match=remedy):
        assert (w - 0.1 * w.grad).grad is None
    with mg.no_grad():
        w = w - 0.1 * w.grad
    with pytest.raises(GraphError, match=remedy):
        w.sum().backward()


@pytest.mark.parametrize("kind", [nn.MSELoss, nn.BCELoss, nn.CrossEntropyLoss, nn.ReLU, nn.Softmax, nn.Flatten])
def test_a_class_that_is_called_with_data(kind):
    data = (weights(), LABELS) if "Loss" in kind.__name__ else (weights(),)
    with pytest.raises(DTypeError, match=rf"{kind.__name__}\(\)\("):
        kind(*data)


def test_arrays_that_are_settings_are_accepted():
    assert nn.CrossEntropyLoss(np.ones(3)).weight.shape == (3,) and nn.Identity(np.ones(3))(1) == 1


@pytest.mark.parametrize("t", [weights(), weights().data, weights()[:1], nn.Parameter([1.0]).detach()])
def test_pytorchs_methods_give_numpys_spelling(t):
    spellings = {"chunk": "array_split", "masked_fill": "where", "expand": "broadcast_to", "gather": "take_along_axis"}
    for name, words in (spellings | {"clamp_": "clip", "softmax": "functional.softmax", "oops": "^'Tensor'"}).items():
        with pytest.raises(AttributeError, match=words):
            getattr(t, name)


def test_no_advice_hides_a_method_of_ndarray():
    assert {name for names in advice.TENSOR_METHODS for name in names.split() if hasattr(np.ndarray, name)} == {"view"}


def test_a_modules_missing_methods_leave_their_names_free():
    for model in (nn.ReLU(), nn.Sequential(nn.ReLU())):
        with pytest.raises(AttributeError, match="astype"):
            model.to("cpu")

    class Movable:
        def to(self, device):
            return device

    class Own(nn.Module, Movable):
        def __init__(self):
            self.double = nn.Sequential({"float": abs})

    assert Own().to("cpu") == "cpu" and Own().double.float is abs


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda y, m: np.nansum((y - m) ** 2),
        lambda y, m: np.nanmean(np.exp(y * m)),
        lambda y, m: ((y - m) ** 2)[~np.isnan(y)].sum(),
    ],
)
@pytest.mark.parametrize("size", [2, 5000])
def test_gaps_in_the_data_are_not_called_an_infinite_slope(loss_of, size):
    y = np.resize([1, np.nan], size)
    for differentiate in (lambda: loss_of(y, weights(1.0)).backward(), lambda: mg.grad(loss_of, 1)(y, 1.0)):
        with pytest.raises(NonFiniteError, match=r"NaN in the data.*index \(1,\).*Mask before"):
            differentiate()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gaps_that_are_masked_in_time_are_not_blamed():
    w = weights(0.0, 1.0)
    with pytest.raises(NonFiniteError, match="infinite slope"):
        np.nansum(np.sqrt(w) * [0, 1] + np.array([0, np.nan])).backward()


def test_a_draw_with_a_recorded_parameter_gets_its_own_formula():
    mu, rng = weights(), mg.generator()
    with pytest.raises(GraphError, match=r"^[^\n]*Write mu \+ sigma \* z[^\n]*$"):
        mg.generator().normal(mu, 1)
    with pytest.raises(GraphError, match=r"low \+ \(high - low\)"):
        rng.uniform(0, high=mu).sum()
    with pytest.raises(GraphError, match=r"np.exp\(t\)"):
        rng.normal(0, 1) + math.exp(mu[0])


LOG = []


def calls_a_library(x):
    x = np.exp(x)
    return x * scipy.stats.norm.logpdf(0.5)  # here


def draws(x):
    x = np.exp(x)
    return sum(x * np.random.rand() for _ in range(2))  # here


def branches(x):
    return x if x.sum() > 0 else -x  # here


def logs(x):
    LOG.append(1)  # here
    return x


def imports(x):
    import random  # here

    return x * random.random()


class Timed(nn.Module):
    def forward(self, x):
        return x * time.time()  # here


class Counting(nn.Module):
    def __init__(self):
        self.calls = 0

    def forward(self, x):
        x = x + self.calls
        self.calls += 1  # here
        return x


@pytest.mark.parametrize("culprit", [calls_a_library, draws, branches, logs, imports, Timed(), Counting()])
@pytest.mark.parametrize("in_fit", [False, True])
def test_a_refusal_to_compile_names_the_users_function_and_line(culprit, in_fit):
    function, model = getattr(culprit, "forward", culprit), nn.Sequential(nn.Linear(1, 1), culprit)
    lines, first = inspect.getsourcelines(function)
    ((number, source),) = ((first + i, line.strip()) for i, line in enumerate(lines) if "# here" in line)
    options = {"loss": nn.MSELoss(), "optimizer": optim.SGD(model.parameters(), 0.1), "epochs": 3, "compile": True}
    with pytest.raises(CompileError) as caught:
        mg.fit(model, [1.0], [1.0], **options) if in_fit else mg.compile(lambda x: model(x))(np.ones((1, 1)))
    assert str(caught.value).startswith(f"Cannot compile {function.__qualname__}")
    assert f" in {__file__}, line {number}:\n    {source}\n" in str(caught.value)
