"""The oracles against finite differences and the textbook's numbers. No autograd here."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from numpy.testing import assert_allclose
from textbook import EXERCISE, WORKED_EXAMPLE, activations, lines, networks, neurons

from minigrad import oracles


def finite_differences(f, x, step=1e-6):
    x = np.asarray(x, float)
    units = np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(f(x + step * unit) - f(x - step * unit)) / (2 * step) for unit in units], x.shape)


@given(lines())
def test_the_line_gradient_is_the_slope_of_the_summed_loss(line):
    phi, x, y = line
    slopes = finite_differences(lambda p: np.sum((p[0] + p[1] * x - y) ** 2), phi, step=1e-3)
    assert_allclose(oracles.line_gradient(phi, x, y), slopes, rtol=1e-8, atol=1e-8)
    for i, row in enumerate(oracles.line_point_gradients(phi, x, y)):
        slopes = finite_differences(lambda p, i=i: oracles.line_loss(p, x[i], y[i]), phi, step=1e-3)
        assert_allclose(row, slopes, rtol=1e-8, atol=1e-8)


@given(neurons(), activations())
def test_the_neuron_gradient_is_the_slope_of_half_the_mean_squared_error(neuron, activation):
    w, b, x, y = neuron
    assume(activation in ("sigmoid", "tanh") or abs(x @ w + b).min() > 1e-3)

    def error(w, b):
        return np.sum((y - oracles.activate(x @ w + b, activation)) ** 2) / (2 * len(x))

    for_w, for_b = oracles.neuron_gradient(w, b, x, y, activation)
    assert_allclose(for_w, finite_differences(lambda w: error(w, b), w), rtol=1e-6, atol=1e-6)
    assert_allclose(for_b, finite_differences(lambda b: error(w, b), b), rtol=1e-6, atol=1e-6)


@given(networks())
def test_the_network_gradient_is_the_slope_of_half_the_mean_squared_error(network):
    layers, x, y, names = network
    signals = oracles.network_signals(layers, x, y, names)
    assume(all("relu" not in name or abs(each.h).min() > 1e-2 for name, each in zip(names, signals)))

    def error(position, w, b):
        signal = x
        for (weights, bias), name in zip([*layers[:position], (w, b), *layers[position + 1 :]], names):
            signal = oracles.activate(signal @ weights + bias, name)
        return np.sum((y - signal) ** 2) / (2 * len(x))

    for i, ((w, b), (for_w, for_b)) in enumerate(zip(layers, oracles.network_gradient(layers, x, y, names))):
        noise = 1e-8 * (1 + error(i, w, b))
        assert_allclose(for_w, finite_differences(lambda w, i=i, b=b: error(i, w, b), w), rtol=1e-5, atol=noise)
        assert_allclose(for_b, finite_differences(lambda b, i=i, w=w: error(i, w, b), b), rtol=1e-5, atol=noise)


@pytest.mark.parametrize(("activation", "slope"), [("sigmoid", 0.25), ("tanh", 1), ("relu", 0), ("leaky_relu", 0.01)])
def test_derivatives_at_zero(activation, slope):
    assert_allclose(oracles.activation_derivative(0.0, activation), slope, rtol=1e-15)


def test_the_worked_example():
    w, x = np.array([0.4, 0.5]), [4, 2]
    for prediction, delta, increment, new_w in WORKED_EXAMPLE:
        assert_allclose(oracles.activate(w @ x - 0.6, "sigmoid"), prediction, rtol=1e-9)
        assert_allclose(oracles.delta(w @ x - 0.6, 0.5, "sigmoid"), delta, rtol=1e-9)
        assert_allclose(oracles.neuron_increment(w, -0.6, x, 0.5, "sigmoid", lr=1)[0], increment, rtol=1e-9)
        w = oracles.train_delta_rule(x, 0.5, w, -0.6, lr=1, epochs=1, train_bias=False).w
        assert_allclose(w, new_w, rtol=1e-9)


@pytest.mark.parametrize(
    ("w", "prediction", "increment"),
    [
        ([0.3116, 0.4558], 0.826, [-0.187, -0.093]),
        ([0.124, 0.362], 0.650, [-0.136, -0.068]),
        ([-0.012, 0.243], 0.459, [0.040, 0.020]),
    ],
)
def test_the_printed_rows_are_right_for_the_weights_they_start_from(w, prediction, increment):
    assert_allclose(oracles.activate(np.dot(w, [4, 2]) - 0.6, "sigmoid"), prediction, atol=1e-3)
    assert_allclose(oracles.neuron_increment(w, -0.6, [4, 2], 0.5, "sigmoid", lr=1)[0], increment, atol=1e-3)


def test_the_exercise_with_several_outputs():
    x, y, w, deltas = EXERCISE
    assert_allclose(oracles.delta(x @ w, y, "tanh"), deltas, rtol=1e-5)
    assert_allclose(oracles.neuron_increment(w, 0, x, y, "tanh", lr=2)[0], 2 * np.outer(x, deltas), rtol=1e-5)


def test_descent_on_a_line_ends_at_the_least_squares_solution():
    x = np.linspace(0, 5, 20)
    y, phi = 2 + 5 * x + np.sin(7 * x), [0, 0]
    for _ in range(3000):
        phi = oracles.line_update(phi, x, y, lr=0.002)
    assert_allclose(phi, np.linalg.lstsq(np.column_stack([x**0, x]), y)[0], rtol=1e-9)


def test_the_training_loop_takes_a_dataframe_and_reports_ten_times():
    frame, reports = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}), []
    run = oracles.train_delta_rule(frame, frame.a | frame.b, [0, 0], lr=5, epochs=205, report=reports.append)
    assert len(reports) == 10 and len(run.mse) == 205 and run.mse[-1] < 0.02


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="Unknown activation"):
        oracles.activate(1.0, "swish")
    with pytest.raises(ValueError, match="an activation for each"):
        oracles.network_gradient([(np.ones((1, 1)), 0)] * 2, [1], [1], ["tanh"])
    with pytest.raises(ValueError, match="do not match"):
        oracles.line_gradient([0, 1], [1, 2, 3], [1])
