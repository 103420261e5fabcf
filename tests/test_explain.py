"""The delta rule's table."""

import numpy as np
from numpy.testing import assert_allclose
from textbook import EXERCISE, WORKED_EXAMPLE

from minigrad import explain, nn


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
