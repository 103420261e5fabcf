"""The delta rule's table."""

import contextlib
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from textbook import EXERCISE, WORKED_EXAMPLE

import minigrad as mg
from minigrad import explain, nn, optim
from minigrad.errors import DTypeError


def neuron(weights, activation, bias=None):
    model = nn.Sequential(nn.Linear(*np.shape(weights), bias=bias is not None, dtype=float), activation)
    model.load_state_dict({"0.weight": np.transpose(weights)} | ({} if bias is None else {"0.bias": bias}))
    return model


def test_the_table_is_the_worked_example():
    model = neuron([[0.4], [0.5]], nn.Sigmoid(), [-0.6])
    model[0].bias.requires_grad = False
    table = explain.delta_rule(model, [4, 2], 0.5, lr=1, epochs=4)
    for column in (table.autograd, table.closed_form):
        for epoch, expected in zip(column, WORKED_EXAMPLE, strict=True):
            assert_allclose(
                np.concatenate([epoch[name] for name in ("ŷ", "δ", "Δw", "new w")], None),
                np.hstack(expected),
                rtol=1e-9,
            )
    assert str(table).count("-0.0399813") == table._repr_html_().count("-0.0399813") == 2
    assert not table.notes and model[0].weight.tolist() == [[0.4, 0.5]]
    table.title = "<b>"
    assert "<b>" not in table._repr_html_()


def test_saturated_and_dead_units_are_pointed_out():
    x, y, w, deltas = EXERCISE
    table = explain.delta_rule(neuron(w, nn.Tanh()), x, y, lr=2)
    assert_allclose(table.autograd[0]["δ"][0], deltas, rtol=1e-5)
    assert all("saturated" in note for note in table.notes)
    assert ["barely move" in note for note in table.notes] == [False, True, False, False]
    notes = explain.delta_rule(neuron(w, nn.ReLU()), x, y, lr=0.001).notes
    assert [note.split(":")[0] for note in notes] == [f"In epoch 1, output {i} is dead" for i in (1, 2, 4)]


def test_a_networks_table_ends_where_fit_does():
    hidden = nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(0.2), nn.Linear(3, 2, bias=False), nn.Tanh())
    model, x, y = nn.Sequential(hidden, nn.Linear(2, 1)).astype(float), [[0, 1], [1, 0], [1, 1]], [1, 1, 0]
    hidden[0].bias.requires_grad = False
    table = explain.delta_rule(model, x, y, lr=0.5, epochs=3)
    assert table.largest_difference < 1e-14 and "layer 1: Δb" not in table.autograd[0]
    assert {f"layer 2: {name}" for name in ("h", "activation", "f′(h)", "δ", "Δw")} <= set(table.closed_form[0])
    mg.fit(model, x, y, loss=nn.MSELoss(), optimizer=optim.SGD(model.parameters(), lr=0.25), epochs=3)
    for number, layer in enumerate([hidden[0], hidden[2], model[1]], 1):
        assert_allclose(table.closed_form[-1][f"layer {number}: new w"], layer.weight.numpy().T, rtol=1e-12)


def test_a_linear_unit_alone():
    unit = nn.Linear(1, 1)
    unit.load_state_dict({"weight": [[2]], "bias": [1]})
    assert explain.delta_rule(unit, [3], [10], lr=0.5).closed_form[0]["Δw"].item() == 0.5 * (10 - 7) * 3


def test_a_vanishing_gradient_is_pointed_out_at_its_layer():
    chain = lambda f: nn.Sequential(*[neuron([[1.0]], f(), [-0.5]) for _ in range(6)])
    (note,) = explain.delta_rule(chain(nn.Sigmoid), [0.5], [1], lr=1).notes
    assert "vanishes at layer 2" in note  # Each layer passes on a quarter, and 4⁻⁴ is the first power under 0.01.
    assert explain.delta_rule(chain(nn.ReLU), [5], [1], lr=0.01).notes == []


@pytest.mark.parametrize(
    "layers",
    [[], [nn.Tanh()], [nn.Linear(1, 1), nn.ELU()], [nn.Linear(1, 1), nn.Tanh(), nn.Tanh()], [nn.Linear(1, 1)] * 2],
)
def test_a_model_that_is_not_the_textbooks_is_refused(layers):
    with pytest.raises(DTypeError, match="delta_rule"):
        explain.delta_rule(nn.Sequential(*layers), [1], [1], lr=1)


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_the_table_prints_where_there_are_no_greek_letters(encoding):
    layers = [nn.Linear(2, 7), nn.ReLU(), nn.Linear(7, 1), nn.Sigmoid()]
    layers[0].weight.data[0] = layers[0].bias.data[0] = -1
    table = explain.delta_rule(nn.Sequential(*layers), [4, 2], 0.5, lr=1)
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as file:
        print(table, flush=True)
    text = file.buffer.getvalue().decode(encoding)
    assert all(words in text for words in ("layer 1: delta", "change in w", "dead: h <= 0", "..."))
