"""What a port from PyTorch meets: containers, sequence layers under compile, and spellings that differ."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.errors import DTypeError, MinigradError, ShapeError

T = mg.Tensor(np.ones((2, 3, 4)))


class Holder(nn.Module):
    def __init__(self):
        self.blocks = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Identity(3, dim=2)])
        self.heads = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False)})


def test_containers_have_pytorchs_keys_and_pythons_methods():
    model = Holder()
    model.blocks.insert(0, nn.Dropout())
    model.blocks += [nn.Linear(1, 1, bias=False)]
    model.heads.b = nn.Linear(1, 1, bias=False)
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert list(each.state_dict()) == ["blocks.1.weight", "blocks.3.weight", "heads.a.weight", "heads.b.weight"]
    assert not model.eval().blocks[0].training and model.blocks[1:][1](T) is T and len({model.heads, model.blocks}) == 2
    assert list(model.heads) == ["a", "b"] and model.heads.a is model.heads.pop("a") and "a" not in model.heads
    for mistake in (lambda: model.blocks(T), lambda: model.blocks.append(nn.ReLU)):
        with pytest.raises(DTypeError, match="holds"):
            mistake()


class Tagger(nn.Module):
    def __init__(self, kind):
        self.recurrent = kind(3, 4, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True, dtype=float)
        self.blocks = nn.ModuleDict({"last": nn.ModuleList([nn.MultiheadAttention(8, 2, 0.1, batch_first=True)])})

    def forward(self, x):
        x = self.recurrent(x)[0]
        for block in self.blocks["last"]:
            x = block(x, x, x, is_causal=True)[0]
        return x.sum(-1)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("llvm", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_sequence_layers_train_alike_eager_and_compiled(kind, backend):
    def losses(wrap):
        mg.manual_seed(0)
        model = Tagger(kind).astype(float)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x[..., 0])).backward()
            optimizer.step()
            return loss

        step = wrap(step)
        return step, [step(np.sin(np.arange(30.0) + i).reshape(2, 5, 3)).item() for i in range(3)]

    step, found = losses(lambda step: mg.compile(step, backend=backend))
    assert_allclose(found, losses(lambda step: step)[1], rtol=1e-10)
    assert step.eager_calls == 0 and str(step).count("run_loop") == 8


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: nn.LSTM(4, 2)(T, np.zeros((1, 3, 2))), "pair"),
        (lambda: nn.GRU(4, 2, batch_first=True)(T, np.zeros((1, 3, 2))), r"state of shape \(1, 2, 2\)"),
        (lambda: nn.RNN(3, 2)(T), r"\(time, batch, 3\)"),
        (lambda: nn.MultiheadAttention(4, 2)(T, T[:, :1], T[:, :1]), "one batch size"),
        (lambda: nn.MultiheadAttention(4, 2)(T, T, T, np.ones((2, 3), bool)), "key_padding_mask"),
    ],
)
def test_a_wrong_shape_is_named(mistake, words):
    with pytest.raises(ShapeError, match=words):
        mistake()


@pytest.mark.parametrize(
    ("spelling", "advice"),
    [
        (lambda: T.size(0), r"t.shape\[0\]"),
        (lambda: T.flatten(1), r"reshape\(len\(x\), -1\)"),
        (lambda: T.flatten(start_dim=1), r"reshape\(len\(x\), -1\)"),
        (lambda: T.sum(dim=1), "axis="),
        (lambda: T.argmax(dim=1), "axis="),
        (lambda: F.softmax(T, dim=1), "axis="),
        (lambda: nn.LogSoftmax(dim=1), "axis="),
        (lambda: nn.ReLU(inplace=True), "Leave it out"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="reflect"), "np.pad"),
        (lambda: nn.MaxPool2d(2, ceil_mode=True), "round down"),
        (lambda: F.max_pool2d(T, 2, ceil_mode=True), "round down"),
    ],
)
def test_pytorchs_spelling_says_what_to_write(spelling, advice):
    with pytest.raises((MinigradError, TypeError), match=advice):
        spelling()


def test_the_advice_is_in_nobodys_way():
    class Own(nn.Linear):
        def __init__(self, dim):
            super().__init__(dim, dim)

    assert (Own(dim=2).in_features, T.size.bit_length(), max(T.size, 1)) == (2, 5, 24)
    assert pickle.loads(pickle.dumps(F.relu)) is F.relu
    with pytest.raises(TypeError, match="no arguments"):
        nn.ReLU(3)


def test_dropout_comes_only_between_recurrent_layers_and_only_in_training():
    x = np.sin(np.arange(24.0)).reshape(3, 2, 4)
    for layer, inputs, drops in [
        (nn.GRU(4, 4, dropout=0.5), [x], False),
        (nn.GRU(4, 4, 2, dropout=0.5), [x], True),
        (nn.MultiheadAttention(4, 2, dropout=0.5), [x, x, x], True),
    ]:
        training, first, second = (layer.train(mode)(*inputs)[0].tolist() for mode in (True, False, False))
        assert first == second and (training != first) == drops
