"""How a Module finds, saves and loads what it holds."""

import copy
import importlib
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.errors import (
    DTypeError,
    StateError,
)


def test_a_failed_load_lists_every_problem_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    before = model.state_dict()
    with pytest.raises(StateError, match=r"(?s)missing: 1.bias.*surplus: 2.bias.*misshapen: 0.bias.*1.weight holds"):
        model.load_state_dict({"0.weight": np.ones((2, 2)), "0.bias": [1], "1.weight": "text", "2.bias": [0]})
    np.testing.assert_equal(model.state_dict(), before)


def test_sequential_is_indexed_sliced_and_named():
    model = nn.Sequential({"first": nn.Linear(2, 3), "act": np.tanh, "last": nn.Linear(3, 1)})
    model.last = nn.Linear(3, 4)
    assert model[-1] is model.last is model["last"] and model([1, 2]).shape == (4,) and model[:2]([1, 2]).shape == (3,)
    assert str(model).endswith("(last): Linear(3, 4)  # 16 parameters\n)\n25 parameters")


def test_apply_reaches_every_module_once_and_inner_ones_first():
    shared, seen = nn.Linear(2, 2), []
    model = nn.Sequential(shared, nn.Sequential(nn.ReLU(), shared))
    model.apply(lambda module: seen.append(module) or (module is shared and nn.init.ones_(module.weight)))
    assert [name for name, _ in model.named_modules()] == ["", "0", "1", "1.0"]
    assert len(seen) == 4 and seen[-1] is model and shared.weight.tolist() == [[1, 1], [1, 1]]


def test_assigning_to_a_buffer_keeps_it_saved_and_keeps_the_graph():
    module, w = nn.Module(), nn.Parameter(0.5)
    module.register_buffer("h", 0)
    old = module.h
    module.h = module.h + 3 * w
    (module.h * w).backward()
    assert (old.item(), module.state_dict()["h"], w.grad.item()) == (0, 1.5, 3)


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


def test_replacing_a_parameter_with_plain_values_is_refused():
    with pytest.raises(DTypeError, match="nn.Parameter"):
        nn.Linear(1, 1).weight = np.ones((1, 1))


def test_a_layer_that_a_sequential_would_never_call_is_refused():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(DTypeError, match=r"model\['head'\] = layer"):
        model.head = nn.Linear(2, 1)
    model["head"] = nn.Linear(2, 1)
    assert model([1, 2]).shape == (1,)


def test_objects_pickled_by_the_first_release_open_and_train_on():
    with open(Path(__file__).parents[1] / "data" / "objects1.pickle", "rb") as file:
        model, optimizer, schedule, history, column = pickle.load(file)
    x = np.sin(np.arange(24.0) ** 2).reshape(8, 3)
    later = mg.fit(model, x, x[:, 0], loss=nn.MSELoss(), optimizer=optimizer, epochs=3, scheduler=schedule)
    assert history.loss[-1] == 0.6057601755093668 and column.tolist() == [2, 4]
    assert later.loss == pytest.approx([0.5450458817974482, 0.5192315988514773, 0.49910781993982084], rel=1e-6)


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_attributes_of_a_subclass_of_parameter(clone):
    w = Tagged([1.0])
    w.scale = 3
    assert (type(clone(w)), clone(w).scale, clone(w).requires_grad) == (Tagged, 3, True)


def test_objects_that_0_2_0_pickled_still_work():
    with open(Path(__file__).parents[1] / "data" / "objects2.pickle", "rb") as file:
        model, optimizer, compiled, mapped, x, expected = pickle.load(file)
    moved = pd.DataFrame(x, columns=list("abc"))[list("cab")]
    assert mg.predict(model, moved) == pytest.approx(expected, rel=1e-5) and model.training
    for call in (model.eval(), compiled):
        assert call(moved).numpy() == pytest.approx(expected, rel=1e-5)
    assert mapped(x) == pytest.approx(np.cos(x))
    assert len(mg.fit(model, moved, x[:, 0], loss=nn.MSELoss(), optimizer=optimizer, epochs=2)) == 2


def test_every_public_function_and_class_that_0_2_0_pickled_is_still_found():
    with open(Path(__file__).parents[1] / "data" / "names2.pickle", "rb") as file:
        by_name, transformed = pickle.load(file)
    for path, pickled in by_name.items():
        module, name = path.split(":")
        found, current = pickle.loads(pickled), getattr(importlib.import_module(module), name)
        assert found is current or (module.endswith("stats") and type(found) is type(current)), path
    expected = {"grad": 1, "value_and_grad": (0, 1), "jacobian": 1, "hessian": 0, "vmap": [0], "compile": 0}
    for name, pickled in transformed.items():
        assert pickle.loads(pickled)(np.zeros(1) if name == "vmap" else np.zeros(())) == pytest.approx(expected[name])
