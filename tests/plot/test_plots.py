"""The pictures show the right numbers, and users' text stays text."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim, oracles, plot
from minigrad.errors import DataError, GraphError, SettingError, ShapeError

X = pd.Series(np.linspace(-1, 1, 9), name=r"cost in $\oops$")
Y = 2 + 5 * X


def line(ax, label):
    (found,) = (each for each in ax.lines if each.get_label() == label)
    return found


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
    assert_equal(line(ax, "descent").get_xdata(), np.ravel(history.path["bias"]))
    assert_equal(model.state_dict(), before)
    with pytest.raises(ShapeError, match="Pick one element"):
        plot.loss_surface(nn.Linear(2, 1), np.ones((9, 2)), Y, loss=nn.MSELoss(), parameters=["weight", "bias"])


def test_several_runs_share_one_map_that_grows_to_hold_them(ax):
    def run(bias, lr, y=Y):
        model = nn.Linear(1, 1)
        model.bias.data = [bias]
        options = {"optimizer": optim.SGD(model.parameters(), lr), "epochs": 9, "record_path": True}
        history = mg.fit(model, X, y, loss=nn.MSELoss(), **options)
        plot.loss_surface(model, X, y, loss=nn.MSELoss(), history=history, label=f"${lr}", resolution=12, ax=ax)

    run(0, 0.7)
    run(-20, 0.1)
    assert len(ax.figure.axes) == 2 and len(ax.collections) == 2 and ax.get_xlim()[0] < -20
    assert line(ax, "$0.7").get_color() != line(ax, "$0.1").get_color()
    assert [text.get_text() for text in ax.get_legend().texts] == ["$0.7", "$0.1", "start", "minimum"]
    assert_allclose(line(ax, "minimum").get_xydata(), [[2, 5]], atol=1e-3)
    with pytest.raises(DataError, match="another loss surface"):
        run(0, 0.1, -Y)


def test_a_plain_function_and_path_and_a_minimum_in_a_narrow_valley(ax):
    valley = lambda a, b: (1 - a) ** 2 + 100 * (b - a * a) ** 2
    plot.loss_surface(valley, ranges=((-2, 2), (-1, 3)), path=[[-1, 2], [0, 0]], parameters=("a", "b"), ax=ax)
    assert_allclose(line(ax, "minimum").get_xydata(), [[1, 1]], atol=0.02)
    assert line(ax, "descent").get_xydata().tolist() == [[-1, 2], [0, 0]] and ax.get_ylabel() == "b"
    other = plot.loss_surface(lambda a, b: a + b, ranges=((0, 1), (0, 1)), ax=Figure().subplots())
    assert line(other, "lowest in view").get_xydata().tolist() == [[0, 0]]
    with pytest.raises(SettingError, match="a path, or ranges"):
        plot.loss_surface(valley)


def test_a_model_that_calls_its_layer_through_a_closure_has_its_true_surface(ax):
    class Closed(nn.Module):
        def __init__(self):
            self.layer = layer = nn.Linear(1, 1)
            self.call, self.calls = lambda x: layer(x), 0

        def forward(self, x):
            self.calls += 1
            return self.call(x)

    model = Closed()
    plot.loss_surface(model, X.to_frame(), Y, loss=nn.MSELoss(), ranges=((0, 3), (0, 9)), resolution=9, ax=ax)
    assert_allclose(line(ax, "minimum").get_xydata(), [[2, 5]], atol=1e-3)
    assert (model.calls, model.training) == (0, True)


def boxes_and_texts(ax):
    """Checks that the picture is tidy, and gives the words in each box."""
    ax.figure.draw_without_rendering()
    boxes = [patch.get_window_extent() for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    inside = lambda box, text: all(box.contains(*corner) for corner in text.get_window_extent().corners())
    words = [[text.get_text() for text in ax.texts if inside(box, text)] for box in boxes]
    assert sum(map(len, words)) == len(ax.texts)
    for arrow in (patch for patch in ax.patches if isinstance(patch, FancyArrowPatch)):
        points = ax.transData.transform(arrow.get_path().vertices[:-1])
        assert all(ax.bbox.contains(*point) for point in points)
        assert not any(box.padded(-1).contains(*point) for box in boxes for point in points)
    return {" ".join(" ".join(lines).split()) for lines in words}


def test_the_graph_shows_values_then_gradients(ax):
    w, data = mg.Tensor(3.0, requires_grad=True), np.ones(100)
    h = w * 2
    loss = (h * w + np.tanh(h) * data).mean() + w
    names = {r"$\oops$": w, "h": h}
    assert {r"$\oops$ = 3", "h: multiply = 6", "shape (100,)"} <= boxes_and_texts(plot.graph(loss, names, ax=ax))
    loss.backward()
    ax.clear()
    assert {r"$\oops$ = 3 grad 13", "h: multiply = 6 grad 3"} <= boxes_and_texts(plot.graph(loss, names, ax=ax))
    with pytest.raises(SettingError, match="cannot be read"):
        plot.graph(sum(w * i for i in range(30)))


@pytest.mark.parametrize("examples", [1, 4])
def test_the_graph_of_a_network_fits_a_slide_and_shows_its_matrices(examples):
    model = nn.Sequential(nn.Linear(2, 3), nn.Sigmoid(), nn.Linear(3, 1), nn.Sigmoid())
    model[0].weight.data = [[1, 2], [3, 4], [-5, 0.5]]
    loss = nn.MSELoss()(model(np.eye(examples, 2)), np.ones(examples))
    loss.backward()
    ax = plot.graph(loss, model)
    assert any(words.startswith("0.weight = 1 2 3 4 -5 0.5 grad") for words in boxes_and_texts(ax))
    assert "shape" not in str(ax.texts[:]) and np.divide(*ax.figure.get_size_inches()) <= 2.5
    plt.close(ax.figure)


def test_the_graph_draws_several_outputs_and_complex_values(ax):
    x = mg.Tensor(np.diag([1.0, 2.0]), requires_grad=True)
    loss = abs(np.linalg.eigvalsh(x) * 1j).sum()
    loss.backward()
    words = boxes_and_texts(plot.graph(loss, ax=ax))
    assert "output = 1 2 grad 1 1" in words and any("0+2j" in each for each in words)


def test_each_metric_has_axes_of_its_own_that_later_runs_share(ax):
    history = mg.History(loss=[3, 2], metrics={r"$\oops$": [0.1, 0.2], "b": [7, 8]})
    plot.loss_curve(history, label="second", ax=plot.loss_curve(history, label="first", ax=ax))
    ax.figure.draw_without_rendering()
    drawn = {each.get_ylabel(): [list(curve.get_ydata()) for curve in each.lines] for each in ax.figure.axes}
    assert drawn == {"loss": [[3, 2]] * 2, r"$\oops$": [[0.1, 0.2]] * 2, "b": [[7, 8]] * 2}
    assert not any(a.bbox.overlaps(b.bbox) for a, b in itertools.combinations(ax.figure.axes, 2))


def test_the_loss_curve_takes_the_delta_rules_run(ax):
    run = oracles.train_delta_rule([[0], [1]], [0, 1], [0], lr=1, epochs=3)
    assert_equal(plot.loss_curve(run, ax=ax).lines[0].get_ydata(), run.mse)


def test_residuals_go_from_each_point_to_the_curve(ax, trained):
    segments = np.array(plot.fitted_curve(trained[0], X, Y, residuals=True, ax=ax).collections[1].get_segments())
    assert_allclose(segments[:, :, 1], np.column_stack([Y, trained[0](X.to_frame()).numpy()]))


POINTS = pd.DataFrame({"a": [0, 0.4, 2.5, 4], r"$\oops$": [1, 0, 1, 0]})


def classifier(weight, bias, *after):
    model = nn.Sequential(nn.Linear(2, len(bias)), *after)
    model[0].load_state_dict({"weight": weight, "bias": bias})
    return model


@pytest.mark.parametrize(
    ("model", "labels", "options"),
    [
        (classifier([[3, 0]], [-4.5]), [0, 0, 1, 1], {}),
        (classifier([[3, 0]], [-4.5], nn.Sigmoid()), [0, 0, 1, 1], {}),
        (classifier([[3, 0]], [-4.5], nn.Tanh()), [-1, -1, 1, 1], {}),
        (lambda p: p @ [3, 0] - 4.5, [0, 0, 1, 1], {}),
        (classifier([[0.2, 0]], [0.2]), [0, 0, 1, 1], {"threshold": 0.5}),
        (classifier([[0, 0], [2, 0], [0, 0]], [3, 0, -9]), np.eye(3)[[0, 0, 1, 1]], {}),
    ],
)
def test_the_decision_boundary_is_where_the_classes_meet(ax, model, labels, options):
    plot.decision_boundary(model, POINTS, labels, ax=ax, **options).figure.draw_without_rendering()
    boundary = next(each for each in ax.collections if not getattr(each, "filled", True))
    assert_allclose(boundary.allsegs[0][0][:, 0], 1.5, atol=1e-3)
    assert ax.get_ylabel() == POINTS.columns[1]


def test_a_boundary_that_cannot_be_known_is_refused():
    with pytest.raises(SettingError, match="threshold=0.5"):
        plot.decision_boundary(classifier([[0.2, 0]], [0.2]), POINTS, [0, 0, 1, 1])
    with pytest.raises(DataError, match="classes 0 to 1"):
        plot.decision_boundary(nn.Linear(2, 2), POINTS, [1, 1, 2, 2])


def test_gradient_flow_shows_each_layers_root_mean_square(ax):
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(GraphError, match="backward"):
        plot.gradient_flow(model)
    for parameter, value in zip(model.parameters(), [0, 0, 1e-30, 7e-30, 3, 3]):
        parameter.grad = np.full(parameter.shape, value)
    assert_allclose(plot.gradient_flow(model, ax=ax).lines[0].get_ydata(), [np.nan, 5e-30, 3], rtol=1e-6)
    assert ax.get_yscale() == "log" and [text.get_text() for text in ax.texts] == ["0"]


def test_a_hand_written_descent_can_be_drawn():
    assert plot.loss_curve([3, 2, 1], ax=Figure().subplots()).lines[0].get_ydata().tolist() == [3, 2, 1]


def test_a_decision_boundary_matches_columns_by_name():
    frame = pd.DataFrame(np.sin(np.arange(40.0) ** 2).reshape(20, 2), columns=["a", "b"])
    model, labels = nn.Linear(2, 2), (frame["a"] > 0) * 1
    mg.fit(model, frame, labels, loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(model.parameters(), 1), epochs=20)
    axes = [
        plot.decision_boundary(model, x, labels, resolution=9, ax=Figure().subplots())
        for x in (frame, frame[["b", "a"]])
    ]
    assert [ax.get_xlabel() for ax in axes] == ["a", "a"]
    assert_equal(*[ax.collections[-1].get_offsets().data for ax in axes])


def test_a_plain_function_is_drawn_from_arrays_shaped_like_x(ax):
    def cubic(x):
        assert type(x) is np.ndarray and x.ndim == 1
        return x**3

    x, y = plot.fitted_curve(cubic, X, Y, residuals=True, ax=ax).lines[0].get_data()
    assert_equal(y, x**3)
    with pytest.raises(ShapeError, match="a row for each"):
        plot.fitted_curve(np.sum, X, Y)
    with pytest.raises(TypeError, match="Module or a function"):
        plot.fitted_curve(nn.Linear, X, Y)


@pytest.mark.parametrize(
    ("model", "y", "classes"),
    [
        (classifier([[3, 0]], [-4.5]), pd.Series(["$a", "$a", "_b", "_b"], dtype="category"), None),
        (classifier([[-3, 0]], [4.5]), ["$a", "$a", "_b", "_b"], np.array(["_b", "$a"])),
        (lambda p: 1 + (p[:, 0] > 1.5), [1, 1, 2, 2], ["$a", "_b"]),
    ],
)
def test_classes_are_shown_by_name(ax, model, y, classes):
    plot.decision_boundary(model, POINTS, y, classes=classes, resolution=9, ax=ax)
    shown = {each.get_label(): each.get_offsets()[:, 0].tolist() for each in ax.collections if each.get_gid()}
    assert shown == {"$a": [0, 0.4], "_b": [2.5, 4]}
    regions = [each.get_paths()[0] for each in ax.collections if getattr(each, "filled", False)]
    assert [region.contains_point((0.2, 0.5)) for region in regions] == [name == "$a" for name in shown]
    assert [text.get_text() for text in ax.get_legend().texts[:2]] == list(shown)


def test_names_that_do_not_match_the_classes_are_refused():
    with pytest.raises(DataError, match="3 classes apart"):
        plot.decision_boundary(nn.Linear(2, 3), POINTS, list("aabb"))
    with pytest.raises(SettingError, match="'c'"):
        plot.decision_boundary(nn.Linear(2, 2), POINTS, list("aabc"), classes=["a", "b"])


def bowl(a, b):
    return (a - 1) ** 2 + 4 * (b - 2) ** 2


def descent(lr, steps, start=(-2, 3)):
    with np.errstate(over="ignore"):
        return (1, 2) + np.subtract(start, (1, 2)) * np.power([1 - 2 * lr, 1 - 8 * lr], np.arange(steps + 1)[:, None])


@pytest.mark.parametrize(
    "paths",
    [[descent(0.26, 99)], [descent(1e3, 1)], [descent(5.0, 300)], [descent(0.3, 40), descent(0.1, 9)]],
    ids=["slowly", "at once", "to infinity", "beside a good run"],
)
def test_a_diverging_run_leaves_the_frame_and_the_bowl_stays_in_view(ax, paths):
    for path in paths:
        plot.loss_surface(bowl, path=path, resolution=8, ax=ax)
    assert ax.viewLim.contains(-2, 3) and ax.viewLim.size.max() < 12
    assert_allclose(line(ax, "minimum").get_xydata(), [[1, 2]], atol=1e-3)
    assert_equal(next(each for each in ax.lines if each.get_label() == "descent").get_xydata(), paths[0])


def test_a_run_that_climbs_without_diverging_stays_in_view(ax):
    path = [[1, 2], [9, 9], [-7, 5], [4, -6], [8, 8]]
    plot.loss_surface(bowl, path=path, resolution=8, ax=ax)
    assert all(ax.viewLim.contains(*point) for point in path)


def test_a_long_legend_does_not_squeeze_the_picture():
    ax = Figure(figsize=(4, 3), layout="constrained").subplots()
    plot.loss_surface(bowl, path=descent(0.1, 3), label="W" * 30, resolution=4, ax=ax).figure.draw_without_rendering()
    assert ax.get_position().width > 0.5


@pytest.mark.parametrize("size", [(20, 4), (7, 7)], ids=["one row", "several"])
def test_each_edge_of_a_recurrence_has_a_line_of_its_own(size):
    w, b, h = (mg.Tensor(0.5, requires_grad=True) for _ in range(3))
    for _ in range(3):
        h = np.tanh(w * h + b)
    ax = plot.graph(h * h, ax=Figure(figsize=size).subplots())
    arrows = [patch for patch in ax.patches if isinstance(patch, FancyArrowPatch)]
    corners = [arrow.get_path().vertices for arrow in arrows]
    heads = [arrow for arrow in arrows if arrow.get_arrowstyle().arrow == "-|>"]
    starts = np.array([each[0] for each in corners])
    assert len(heads) == 3 * 5 + 2
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(starts, 2)) > 0.5


@pytest.mark.parametrize(("length", "size", "rows"), [(0, (9, 5), 1), (3, (9, 5), 1), (2, (2, 5), 1), (9, (6, 4), 3)])
def test_a_graph_wraps_only_to_fit_and_never_for_one_node(length, size, rows):
    h = mg.Tensor(3.0, requires_grad=True)
    for _ in range(length):
        h = np.tanh(h)
    ax = plot.graph(h, ax=Figure(figsize=size).subplots())
    heights = [round(patch.get_y(), 3) for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    assert len(set(heights)) == rows and min(map(heights.count, heights)) >= min(2, len(heights))
    assert "= 3" in [text.get_text() for text in ax.texts]
