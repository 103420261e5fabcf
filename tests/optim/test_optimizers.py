"""Optimizers, schedules and clipping."""

import copy
import itertools
import math
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from interrupts import interrupted
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.errors import (
    GraphError,
    SettingError,
    StateError,
)

f32 = np.float32


def test_clipping_does_not_overflow():
    w = nn.Parameter(f32([0, 0]))
    w.grad = [3e20, 4e20]
    assert nn.utils.clip_grad_norm_([w, w], 1).item() == pytest.approx(5e20)
    assert_allclose(w.grad.numpy(), f32([0.6, 0.8]), rtol=2e-7, strict=True)
    w.grad = [1.5e38, 2e38]
    nn.utils.clip_grad_norm_(w, 1e-7)
    assert_allclose(w.grad.numpy(), f32([0.6e-7, 0.8e-7]), rtol=2e-7, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, mg.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("order", "norm"), [(2, 13), (1, 19), (np.inf, 12)])
def test_clipping_at_every_scale(wrap, order, norm):
    a, b = nn.Parameter(f32([[0, 0]])), nn.Parameter(f32(0))
    clip = wrap(lambda: nn.utils.clip_grad_norm_([a, b], 2, order))
    for scale in (1, 1e-3, 0, 1e-30, 1e30, 1):
        a.grad, b.grad = [[3 * scale, -4 * scale]], 12 * scale
        assert_allclose(clip().item(), norm * scale, rtol=2e-7)
        assert_allclose(b.grad.numpy(), f32(12 * min(scale, 2 / norm)), rtol=1e-6, strict=True)


def test_a_step_leaves_grad_alone():
    w = nn.Parameter([1.0])
    w.grad = [2]
    optimizer = optim.SGD([w], lr=0.1, momentum=0.9, weight_decay=0.5, nesterov=True)
    optimizer.step()
    optimizer.step()
    assert w.grad.item() == 2


def test_a_loaded_optimizer_shares_nothing():
    w = nn.Parameter([1.0])
    w.grad = [2]
    a, b = optim.Adam([w]), optim.Adam([w])
    a.step()
    saved = a.state_dict()
    b.load_state_dict(saved)
    before = copy.deepcopy(saved)
    a.step()
    saved["state"][0]["exp_avg"][:] = 9
    np.testing.assert_equal(b.state_dict(), before)
    for other in (optim.SGD([w]), optim.Adam([nn.Parameter([1.0, 2])])):
        with pytest.raises(StateError):
            other.load_state_dict(before)


@pytest.mark.parametrize("wrap", [lambda step: step, mg.compile], ids=["eager", "compiled"])
def test_the_moments_of_dead_units_do_not_stay_subnormal(wrap):
    w = nn.Parameter(f32([1]))
    optimizer = optim.Adam([w])
    step = wrap(optimizer.step)
    for count in range(1100):
        w.grad = [count == 0]
        step()
    assert optimizer.state[0]["exp_avg"] == 0 < optimizer.state[0]["exp_avg_sq"]


@pytest.mark.parametrize(
    "make",
    [optim.AdamW, partial(optim.SGD, momentum=0.9), partial(optim.RMSprop, centered=True, momentum=0.5)],
    ids=["AdamW", "SGD", "RMSprop"],
)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["", "", "weights", "state", "skip", "copy"])), max_size=8)
)
def test_parameters_stepped_together_move_as_each_would_alone(make, changes):
    def trained(groups):
        params = [nn.Parameter(np.full(shape, 0.5, f32)) for shape in [(2, 3), (), (0, 2), (3,)]]
        optimizers = [make(params[group], lr=0.1) for group in groups]
        for step, (position, change) in enumerate([(0, ""), (0, ""), *changes, (0, "")]):
            if change == "copy":
                params, optimizers = pickle.loads(pickle.dumps((params, optimizers)))
            for i, param in enumerate(params):
                param.grad = np.cos(step + i + np.arange(param.size).reshape(param.shape)) * param.numpy()
            state = [state for optimizer in optimizers for state in optimizer.state][position]
            if change == "weights":
                params[position].data *= 0.5
            elif change == "state":
                state.update({name: value * 2 for name, value in state.items()})
            params[position].requires_grad = change != "skip"
            for optimizer in optimizers:
                optimizer.step()
            params[position].requires_grad = True
        return [param.numpy() for param in params], [state for each in optimizers for state in each.state]

    np.testing.assert_equal(trained([slice(4)]), trained([slice(i, i + 1) for i in range(4)]))


@pytest.mark.parametrize("make", [optim.Adam, partial(optim.SGD, momentum=0.9), partial(optim.RMSprop, momentum=0.5)])
def test_a_step_keeps_the_dtype_that_the_model_was_converted_to(make):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = make(model.parameters())
    for dtype in (f32, f32, np.float64, np.float64, f32, f32, f32):
        model.astype(dtype).zero_grad()
        model([1, 2]).backward()
        optimizer.step()
        assert {param.dtype for param in model.parameters()} == {np.dtype(dtype)}


def test_an_update_that_writes_in_place_is_stopped_before_anything_changes():
    def update(param, grad, state, *, lr):
        if param.size == 2:
            param -= lr * grad
        return param - lr * grad, state

    a, b = nn.Parameter([1.0]), nn.Parameter([1.0, 1])
    (a + b).sum().backward()
    with pytest.raises(ValueError, match="read-only"):
        optim.Optimizer([a, b], update, lr=1).step()
    assert (a.tolist(), b.tolist()) == ([1], [1, 1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_that_keeps_its_last_activation_is_copied_with_its_optimizer(clone):
    model = nn.Sequential(nn.Linear(2, 1))
    model.last = model([1, 2])
    twin, optimizer = clone((model, optim.SGD(model.parameters(), lr=1)))
    twin([1, 2]).backward()
    optimizer.step()
    assert_allclose(model[0].weight.numpy() - twin[0].weight.numpy(), [[1, 2]])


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


@pytest.mark.parametrize(("nesterov", "path"), [(False, [-1, -2.5]), (True, [-1.5, -3.25])])
def test_momentum_by_hand(nesterov, path):
    w = nn.Parameter(0.0)
    optimizer = optim.SGD([w], lr=1, momentum=0.5, nesterov=nesterov)
    for expected in path:
        w.grad = 1
        optimizer.step()
        assert w.item() == expected


class WarmUp(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, epochs):
        super().__init__(optimizer)
        self.epochs = epochs

    def get_lr(self):
        return self.base_lr * min(1, (self.last_epoch + 1) / self.epochs)


def test_a_schedule_applies_from_epoch_0_and_a_second_cosine_does_not_stay_at_0():
    optimizer = optim.SGD([nn.Parameter(0.0)], lr=1)
    WarmUp(optimizer, 4)
    assert optimizer.lr == 0.25
    cosine = optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    cosine.step(), cosine.step()
    with pytest.raises(SettingError, match="set optimizer.lr first"):
        optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)


def test_ctrl_c_at_any_point_leaves_a_whole_step_or_none():
    def stepped(interrupt_at):
        params = [nn.Parameter([1.0]), nn.Parameter([2.0])]
        optimizer = optim.Adam(params, lr=0.5)
        params[0].grad = params[1].grad = [1]
        was_hit = interrupted(optimizer.step, interrupt_at)
        return was_hit, repr((params, optimizer.state_dict()))

    whole, none = stepped(math.inf)[1], stepped(0)[1]
    outcomes = list(itertools.takewhile(lambda outcome: outcome[0], map(stepped, itertools.count())))
    assert {state for _, state in outcomes} == {whole, none} and whole != none


def test_adagrads_rate_decays_from_its_second_step():
    w = nn.Parameter([0.0])
    optimizer = optim.Adagrad([w], lr=1, lr_decay=0.5, eps=0)
    for _ in range(2):
        w.grad = [3.0]
        optimizer.step()
    assert w.item() == pytest.approx(-1 - 1 / (1.5 * 2**0.5))


def test_a_second_schedule_starts_from_the_current_rate():
    optimizer = optim.SGD([nn.Parameter(1.0)], lr=1.0)
    first = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    first.step(), first.step()
    optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0).step()
    assert optimizer.lr == 0.25
