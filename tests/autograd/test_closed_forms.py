"""Autograd equals the closed forms."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from textbook import EXERCISE, WORKED_EXAMPLE, lines, networks, neurons, numbers

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim, oracles

LAYERS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}
every_activation = pytest.mark.parametrize("activation", oracles.ACTIVATIONS)


def assert_same(found, expected):
    assert_allclose(found.numpy(), expected, rtol=1e-11, atol=1e-13)


def model_of(w, b, activation):
    weight = np.reshape(w, (len(w), -1)).T
    model = nn.Sequential(nn.Linear(len(w), len(weight), dtype=np.float64), LAYERS[activation]())
    model.load_state_dict({"0.weight": weight, "0.bias": np.broadcast_to(b, len(weight))})
    return model


@given(lines())
def test_the_gradient_of_each_point_is_twice_its_residual_times_one_and_x(line):
    phi, x, y = line
    assert_allclose(mg.jacobian(lambda p: (p[0] + p[1] * x - y) ** 2)(phi), oracles.line_point_gradients(phi, x, y))


@given(lines())
def test_the_gradient_of_the_line_is_the_sum_over_its_points(line):
    phi, x, y = line
    p = mg.Tensor(phi, requires_grad=True)
    ((p[0] + p[1] * x - y) ** 2).sum().backward()
    assert_same(p.grad, oracles.line_gradient(phi, x, y))


@given(lines(), st.data())
def test_sgd_on_a_line_follows_the_closed_form_step_by_step(line, data):
    phi, x, y = line
    model = model_of(phi[1:], phi[0], "relu")[0]
    optimizer = optim.SGD(model.parameters(), lr=0.002)
    for _ in range(10):
        batch = data.draw(st.lists(st.integers(0, len(x) - 1), min_size=1, unique=True))
        optimizer.zero_grad()
        nn.MSELoss(reduction="sum")(model(x[batch, None]), y[batch]).backward()
        optimizer.step()
        phi = oracles.line_update(phi, x[batch], y[batch], lr=0.002)
        assert_same(np.append(model.bias, model.weight), phi)


@every_activation
@given(numbers(5))
def test_the_activation_derivatives_match_also_at_zero(activation, values):
    h = mg.Tensor([0, *values], requires_grad=True)
    out = getattr(F, activation)(h)
    out.sum().backward()
    assert_same(out, oracles.activate(h.numpy(), activation))
    assert_same(h.grad, oracles.activation_derivative(h.numpy(), activation))


@every_activation
@given(neurons())
def test_weight_gradient_is_minus_delta_times_input(activation, neuron):
    w, b, x, y = neuron
    weights, bias = mg.Tensor(w, requires_grad=True), mg.Tensor(b, requires_grad=True)
    h = np.dot(x, weights) + bias
    h.retain_grad()
    (((y - getattr(F, activation)(h)) ** 2).sum() / (2 * len(x))).backward()
    assert_same(-len(x) * h.grad, oracles.delta(x @ w + b, y, activation))
    for found, expected in zip((weights.grad, bias.grad), oracles.neuron_gradient(w, b, x, y, activation)):
        assert_same(found, expected)


@every_activation
@given(neurons())
def test_training_follows_the_delta_rule_epoch_by_epoch(activation, neuron):
    w, b, x, y = neuron
    model, rate = model_of(w, b, activation), 1 / 32
    # MSELoss averages over the outputs too and has no ½, so it is 2E / outputs.
    optimizer = optim.SGD(model.parameters(), lr=rate * b.size / 2)
    for epoch in range(1, 7):
        optimizer.zero_grad()
        nn.MSELoss()(model(x), y).backward()
        optimizer.step()
        run = oracles.train_delta_rule(x, y, w, b, lr=rate, epochs=epoch, activation=activation)
        assert_same(model[0].weight.T.reshape(w.shape), run.w)
        assert_same(model[0].bias.reshape(b.shape), run.b)
        assert_same(nn.MSELoss()(model(x), y), run.mse[-1])


def test_the_worked_example():
    model = model_of([0.4, 0.5], -0.6, "sigmoid")
    model[0].bias.requires_grad = False
    optimizer = optim.SGD(model.parameters(), lr=1)
    for *_, new_w in WORKED_EXAMPLE:
        optimizer.zero_grad()
        (nn.MSELoss()(model([4, 2]), 0.5) / 2).backward()
        optimizer.step()
        assert_allclose(model[0].weight.numpy()[0], new_w, rtol=1e-9)


def test_the_exercise_with_several_outputs():
    x, y, w, deltas = EXERCISE
    gradient = mg.grad(lambda w: np.sum((y - np.tanh(x @ w)) ** 2) / 2)(w)
    assert_allclose(-gradient, np.outer(x, deltas), rtol=1e-5)


@given(networks())
def test_each_layers_gradient_is_minus_its_delta_times_its_input(network):
    layers, x, y, names = network
    kinds = {
        "sigmoid": nn.Sigmoid,
        "tanh": nn.Tanh,
        "relu": nn.ReLU,
        "leaky_relu": nn.LeakyReLU,
        "linear": nn.Sequential,
    }
    linears = [nn.Linear(*w.shape, dtype=float) for w, _ in layers]
    for linear, (w, b) in zip(linears, layers):
        linear.load_state_dict({"weight": w.T, "bias": b})
    model = nn.Sequential(*[part for linear, name in zip(linears, names) for part in (linear, kinds[name]())])
    # Past the first layer h is rounded, so at a corner the two might fall on different sides of 0.
    signals = oracles.network_signals(layers, x, y, names)
    assume(all("relu" not in name or abs(each.h).min() > 1e-9 for name, each in list(zip(names, signals))[1:]))
    (((y - model(x)) ** 2).sum() / (2 * len(x))).backward()
    for linear, (for_w, for_b) in zip(linears, oracles.network_gradient(layers, x, y, names)):
        assert_allclose(linear.weight.grad.numpy().T, for_w, rtol=1e-9, atol=1e-10)
        assert_allclose(linear.bias.grad.numpy(), for_b, rtol=1e-9, atol=1e-10)
