"""Losses at their edges, and given the wrong thing."""

import numpy as np
import pandas as pd
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn
from minigrad.errors import (
    DataError,
    ShapeError,
)

f32 = np.float32


def gradient(f, values):
    x = Tensor(values, requires_grad=True)
    f(x).backward()
    return x.grad.numpy()


def test_huge_logits():
    assert F.cross_entropy(f32([3e8, 3e8, 3e8]), 0).item() == pytest.approx(1.0986123)


def test_confident_and_wrong():
    assert gradient(lambda z: F.binary_cross_entropy_with_logits(z, 0), f32(20)) == 1
    with pytest.raises(DataError, match="BCEWithLogitsLoss"):
        F.binary_cross_entropy(F.sigmoid(f32(20)), 0)
    assert F.binary_cross_entropy([1.0, 0.0], [1, 0]).item() == 0


def test_the_labels_of_a_large_batch_are_picked_and_checked():
    scores, labels = np.sin(np.arange(6000.0)).reshape(-1, 3), np.arange(2000) % 3
    labels[5] = -100
    expected = -np.delete(scores[np.arange(2000), labels % 3], 5).mean()
    assert F.nll_loss(scores, labels).item() == pytest.approx(expected, abs=1e-15)
    for labels[7] in (-1, 3, np.iinfo(np.int64).max):
        with pytest.raises(DataError, match=f"label {labels[7]} "):
            F.nll_loss(scores, labels)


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


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("label", [-1, 3, 1.5, np.nan])
def test_a_bad_label_is_named_with_the_range(loss, label):
    with pytest.raises(DataError, match=f"label {label} .* 0 to 2"):
        loss(np.zeros((2, 3)), [0, label])


def test_labels_may_be_whole_floats_or_a_column():
    logits = np.arange(6.0).reshape(2, 3)
    assert len({F.cross_entropy(logits, y).item() for y in ([0, 2], [0.0, 2.0], [[0], [2]], pd.Series([0, 2]))}) == 1


@pytest.mark.parametrize("pos_weight", [None, 1.0])
def test_an_infinite_logit_on_the_right_side_costs_nothing(pos_weight):
    loss = nn.BCEWithLogitsLoss(reduction="sum", pos_weight=pos_weight)
    value, slope = mg.value_and_grad(lambda z: loss(z, [0, 1, 1]))([-np.inf, 0, np.inf])
    assert value == pytest.approx(np.log(2)) and slope.tolist() == [0, -0.5, 0]


def test_pos_weight_multiplies_the_positive_term():
    z, target = np.array([0.3, -1, 2]), np.array([1, 0.25, 0])
    p = 1 / (1 + np.exp(-z))
    found = F.binary_cross_entropy_with_logits(z, target, pos_weight=3, reduction="none")
    np.testing.assert_allclose(found, -3 * target * np.log(p) - (1 - target) * np.log(1 - p))


def test_label_smoothing_spreads_its_share_over_the_classes():
    p = np.array([[0.2, 0.3, 0.5]])
    expected = -(np.array([0.8, 0.1, 0.1]) * np.log(p)).sum()
    assert F.cross_entropy(np.log(p), [0], label_smoothing=0.3).item() == pytest.approx(expected)


@pytest.mark.parametrize("examples", [2, 600])
def test_labels_with_trailing_axes_pick_along_the_class_axis(examples):
    scores, labels = (
        np.sin(np.arange(examples * 9.0)).reshape(-1, 3, 3),
        np.arange(examples * 3).reshape(-1, 3) ** 2 % 3,
    )
    expected = -np.take_along_axis(scores, labels[:, None], 1)[:, 0]
    np.testing.assert_array_equal(F.nll_loss(scores, labels, reduction="none"), expected)


def test_with_no_gradient_at_stake_a_saturated_prediction_gets_pytorchs_value():
    with mg.no_grad():
        assert F.binary_cross_entropy([1.0, 0, 1], [0, 0.25, 1], reduction="none").tolist() == [100, 25, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_cross_entropy_of_no_examples_is_nan():
    assert np.isnan(nn.CrossEntropyLoss()(np.zeros((0, 3)), np.zeros(0, int)).item())
