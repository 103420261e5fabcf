"""The pictures show the right numbers, and users' text stays text."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim, oracles, plot
from minigrad.errors import SettingError, ShapeError

X = pd.Series(np.linspace(-1, 1, 9), name=r"cost in $\oops$")
Y = 2 + 5 * X


@pytest.fixture
def ax():
    return Figure(figsize=(12, 6)).subplots()


@pytest.fixture
def trained():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.3)
    return model, mg.fit(model, X, Y, loss=nn.MSELoss(), optimizer=optimizer, epochs=9, record_path=True)


def test_the_loss_curve_shows_the_history_and_labels_stay_text(ax, trained):
    assert plot.loss_curve(trained[1], label=r"_$\oops$", ax=ax) is ax
    ax.figure.draw_without_rendering()
    assert list(ax.lines[0].get_ydata()) == trained[1].loss and ax.get_legend().texts[0].get_text() == r"_$\oops$"


def test_the_fitted_curve_shows_the_model_over_the_data(ax, trained):
    plot.fitted_curve(trained[0], X, Y, ax=ax).figure.draw_without_rendering()
    x, y = ax.lines[0].get_data()
    assert_allclose(y, trained[0].bias.item() + trained[0].weight.item() * x, atol=1e-6)
    assert ax.get_xlabel() == X.name and len(ax.collections[0].get_offsets()) == 9


def test_the_contours_are_level_the_path_is_drawn_and_the_model_is_unchanged(ax, trained):
    model, history = trained
    before = model.state_dict()
    plot.loss_surface(model, X, Y, loss=nn.MSELoss(reduction="sum"), history=history, ax=ax)
    contours = ax.collections[1]
    for point in contours.allsegs[5][0]:
        assert oracles.line_loss(point, X, Y) == pytest.approx(contours.levels[5], rel=0.02)
    assert_equal(ax.lines[0].get_xdata(), np.ravel(history.path["bias"]))
    assert_equal(model.state_dict(), before)
    with pytest.raises(ShapeError, match="Pick one element"):
        plot.loss_surface(nn.Linear(2, 1), np.ones((9, 2)), Y, loss=nn.MSELoss(), parameters=["weight", "bias"])


def test_the_graph_shows_values_then_gradients_and_no_boxes_overlap(ax):
    w, data = mg.Tensor(3.0, requires_grad=True), np.ones(100)
    h = w * 2
    loss = (h * w + np.tanh(h) * data).mean() + w
    shown = lambda: [" ".join(text.get_text().split()) for text in ax.texts if text.get_text()]
    plot.graph(loss, {r"$\oops$": w, "h": h}, ax=ax)
    assert {r"$\oops$ = 3", "h: multiply = 6", "shape (100,)"} <= set(shown())
    loss.backward()
    ax.clear()
    plot.graph(loss, {r"$\oops$": w, "h": h}, ax=ax).figure.draw_without_rendering()
    assert {r"$\oops$ = 3 grad 13", "h: multiply = 6 grad 3", "shape (100,)"} <= set(shown())
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts if text.get_text()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    with pytest.raises(SettingError, match="cannot be read"):
        plot.graph(sum(w * i for i in range(30)))


def test_a_hand_written_descent_can_be_drawn():
    assert plot.loss_curve([3, 2, 1], ax=Figure().subplots()).lines[0].get_ydata().tolist() == [3, 2, 1]
    with pytest.raises(TypeError, match=r"nn.Linear\(1, 1\)"):
        plot.fitted_curve(np.sin, [0, 1], [0, 1])
