"""Mistakes that people make end in the right result, or in a message that says what to do."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import (
    BroadcastWarning,
    DataError,
    DTypeError,
    GraphError,
    NonFiniteError,
    SettingError,
    ShapeError,
)

PAIRED_LOSSES = [nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss]


@pytest.mark.parametrize("loss", PAIRED_LOSSES)
def test_a_column_and_a_vector_pair_up_in_a_loss(loss):
    prediction, target = np.array([0.2, 0.7, 0.4]), np.array([0.0, 1, 1])
    expected = loss()(prediction, target).item()
    assert loss()(prediction[:, None], target).item() == loss()(prediction, target[:, None]).item() == expected


@pytest.mark.parametrize("loss", PAIRED_LOSSES)
@pytest.mark.parametrize("shape", [(3,), (1, 2), (2, 3), ()])
def test_any_other_mismatch_names_both_shapes(loss, shape):
    with pytest.raises(ShapeError) as caught:
        loss()(np.ones((3, 2)), np.ones(shape))
    assert "(3, 2)" in str(caught.value) and str(shape) in str(caught.value)


@pytest.mark.parametrize("combine", [lambda a, b: a - b, lambda a, b: b - a, np.subtract, lambda a, b: b * a])
def test_a_column_against_a_vector_by_hand_warns_at_the_users_line(combine):
    column, vector = Tensor(np.ones((3, 1)), requires_grad=True), np.ones(3)
    with pytest.warns(BroadcastWarning, match=r"\[:, 0\].*\[None, :\]") as caught:
        assert combine(column, vector).shape == (3, 3)
    assert caught[0].filename == __file__
    combine(column, vector[None, :]), combine(column[:, 0], vector), combine(column.detach(), vector)
    combine(column[:1], vector[:1])


class TestZeroGrad:
    def setup_method(self):
        self.w = nn.Parameter([1.0])
        self.optimizer = optim.SGD([self.w], lr=1)

    def backward(self):
        (self.w * 2).backward()

    @pytest.mark.parametrize(
        "between", [lambda w: None, lambda w: nn.utils.clip_grad_norm_(w, 1), lambda w: w.grad.__imul__(0.5)]
    )
    def test_forgetting_it_stops_the_step(self, between):
        self.backward()
        self.optimizer.step()
        self.backward()
        between(self.w)
        with pytest.raises(GraphError, match="zero_grad"):
            self.optimizer.step()
        assert self.w.item() == -1

    @pytest.mark.parametrize(
        "clear", [lambda w: setattr(w, "grad", None), lambda w: w.grad.zero_(), lambda w: w.grad.data.zero_()]
    )
    def test_every_way_of_clearing_counts_and_gradients_may_add_up(self, clear):
        for _ in range(2):
            self.backward()
            self.backward()
            self.optimizer.step()
            clear(self.w)
        assert self.w.item() == -7

    def test_calling_it_after_backward_stops_the_step(self):
        self.backward()
        self.optimizer.zero_grad()
        with pytest.raises(GraphError, match="in that order"):
            self.optimizer.step()


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda w: (np.log(w - 5) * 2).sum(), "NaN.*first op to go non-finite was log"),
        (lambda w: np.exp(w * 1000).sum(), "infinite.*was exp.*learning rate"),
        (lambda w: (w * [1, np.nan]).sum(), r"input 1 of multiply, data .* nan at index \(1,\).*missing values"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_loss_is_traced_to_its_origin(loss_of, words):
    w = Tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(NonFiniteError, match=words):
        loss_of(w).backward()
    assert w.grad is None
    assert not np.isfinite(mg.value_and_grad(loss_of)([1.0, 2.0])[0])


def test_a_missing_value_is_not_hidden_by_a_weight_of_zero():
    for shape in [(1, 1), (3, 1), (3, 2)]:
        assert np.isnan(F.linear(np.full(shape, np.nan), np.zeros((1, shape[1]))).numpy()).all()


@pytest.mark.parametrize("data", [[1, 2], [True], [1j], np.ones(2, np.float16)])
def test_only_float32_and_float64_can_require_gradients(data):
    with pytest.raises(DTypeError, match="dtype=np.float32|real and imaginary"):
        Tensor(data, requires_grad=True)


def test_a_recorded_value_cannot_become_complex_or_go_into_integers():
    x = Tensor([1.5], requires_grad=True)
    for lose in (lambda: x * 1j, lambda: x.astype(np.float16), lambda: Tensor([0]).__setitem__(0, x[0])):
        with pytest.raises(DTypeError):
            lose()


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        ([1, "2"], DTypeError, "'2' in row 1.*pd.to_numeric"),
        (pd.DataFrame({"mass": [1, 2], "sex": ["m", "f"]}), DTypeError, "column 'sex'.*get_dummies"),
        (pd.Series(["1.5", "2", "#DIV/0!"]), DTypeError, "'#DIV/0!' in row 2"),
        ([1, None], DTypeError, "None in row 1"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), DTypeError, "datetime"),
        ([[1], [1, 2]], ShapeError, "unequal length"),
        (np.ma.array([1, 2], mask=[0, 1]), DataError, "masked"),
    ],
)
def test_data_that_is_not_numbers_is_refused(data, error, words):
    with pytest.raises(error, match=words):
        Tensor(data, dtype=float)


def test_layers_in_plain_containers_are_trained_and_saved():
    class Net(nn.Module):
        def __init__(self):
            self.layers = [nn.Linear(2, 2, bias=False)]
            self.heads = {"a": (nn.Linear(2, 1, bias=False),)}
            self.layers[0].owner = self

        def forward(self, x):
            return self.heads["a"][0](self.layers[0](x))

    net = Net()
    before = net.state_dict()
    net([1, 2]).backward()
    optim.SGD(net.parameters(), lr=1).step()
    assert list(before) == ["layers.0.weight", "heads.a.0.weight"]
    assert all((values != before[name]).all() for name, values in net.state_dict().items())
    assert "(heads.a.0): Linear(2, 1, bias=False)" in repr(net)


def test_a_tied_weight_is_stepped_once():
    w = nn.Parameter([1.0])
    (w * 3).backward()
    optim.SGD([w, w], lr=1).step()
    assert w.item() == -2


def test_what_was_read_during_training_does_not_follow_later_steps():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer, path, states = optim.SGD(layer.parameters(), lr=1), [], []
    for _ in range(3):
        path.append(layer.weight.numpy())
        states.append(layer.state_dict()["weight"])
        optimizer.zero_grad()
        layer([1]).backward()
        optimizer.step()
    assert_array_equal(np.ravel([path, states]), [0, -1, -2] * 2)


def test_the_wrong_feature_count_names_the_layer_and_the_shape():
    with pytest.raises(ShapeError, match=r"Linear\(4, 8\) expects 4 .* \(4, 150\).*x\.T"):
        nn.Linear(4, 8)(np.ones((4, 150)))
    with pytest.raises(ShapeError, match=r"x\[:, None\]"):
        nn.Linear(1, 1)(np.ones(5))


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("label", [-1, 3, 1.5, np.nan])
def test_a_bad_label_is_named_with_the_range(loss, label):
    with pytest.raises(DataError, match=f"label {label} .* 0 to 2"):
        loss(np.zeros((2, 3)), [0, label])


def test_labels_may_be_whole_floats_or_a_column():
    logits = np.arange(6.0).reshape(2, 3)
    assert len({F.cross_entropy(logits, y).item() for y in ([0, 2], [0.0, 2.0], [[0], [2]], pd.Series([0, 2]))}) == 1


def test_pytorch_spellings_point_to_ours():
    for mistake, words in [
        (lambda: Tensor(1).view, "reshape"),
        (lambda: nn.LSTM, "LSTMCell"),
        (lambda: nn.ModuleList, "list"),
    ]:
        with pytest.raises(AttributeError, match=words):
            mistake()


def test_replacing_a_parameter_with_plain_values_is_refused():
    with pytest.raises(DTypeError, match="nn.Parameter"):
        nn.Linear(1, 1).weight = np.ones((1, 1))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: optim.SGD([], lr=1),
        lambda: optim.SGD([nn.Parameter(1.0)], lr=-1),
        lambda: optim.SGD([nn.Parameter(1.0)], lr=np.nan),
        lambda: optim.SGD([nn.Parameter(1.0)], nesterov=True),
        lambda: optim.Adam([nn.Parameter(1.0)], betas=(0.9, 1)),
        lambda: setattr(optim.Adam([nn.Parameter(1.0)]), "lr", "0.1"),
        lambda: nn.MSELoss(reduction="average"),
        lambda: nn.Linear(2.5, 1),
        lambda: nn.Dropout(1.5),
    ],
)
def test_settings_that_make_no_sense_are_refused(mistake):
    with pytest.raises(SettingError):
        mistake()
