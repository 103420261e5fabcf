"""Modes belong to their thread, and no thread sees what another has done to a model for a while."""

import contextlib
import contextvars
import copy
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_equal

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.errors import StateError
from minigrad.ops.stand_in import uses_stand_ins
from minigrad.testing import check_module


def in_a_thread_with_this_context(function):
    """As every new thread is on free-threaded Python, and as `asyncio.to_thread` does on any."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function).result()


def test_a_pool_that_starts_inside_no_grad_records():
    w = Tensor(1.0, requires_grad=True)
    with ThreadPoolExecutor(1) as pool, mg.no_grad():
        assert pool.submit(lambda: w * 2).result().requires_grad
        assert in_a_thread_with_this_context(lambda: w * 2).requires_grad and not (w * 2).requires_grad


def test_a_thread_that_starts_inside_a_trace_or_a_vmap_is_outside_it():
    w, seen = Tensor([1.0]), []

    def look():
        return w.tolist(), type(mg.generator()), uses_stand_ins.get()

    def on_call(frame, event, argument):
        if event == "call" and frame.f_code is doubled.__code__:
            seen.append(in_a_thread_with_this_context(look))

    doubled = lambda x: x * w
    sys.setprofile(on_call)
    try:
        mg.compile(doubled, backend="numpy")(np.ones(1))
        mg.vmap(doubled)(np.ones(2))
    finally:
        sys.setprofile(None)
    assert seen == [([1.0], np.random.Generator, False)] * 2


X = np.sin(np.arange(24.0) ** 2).reshape(8, 3)


class Gate(nn.Module):
    """Calls `meanwhile` in the middle of its next forward pass."""

    meanwhile = None

    def forward(self, x):
        if Gate.meanwhile:
            action, Gate.meanwhile = Gate.meanwhile, None
            action()
        return x


def network():
    mg.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), Gate(), nn.BatchNorm1d(4), nn.Linear(4, 1))


def fit(model, **options):
    return mg.fit(model, X, X[:, 0], loss=nn.MSELoss(), optimizer=optim.SGD(model.parameters()), epochs=3, **options)


def on_zeros(model):
    return nn.functional_call(model, {key: 0 * values for key, values in model.state_dict().items()}, X)


def outcome_beside(borrow, use, model):
    """What `use` gives in a second thread that starts while the first is inside `borrow`."""
    futures = []

    def start():
        futures.append(pool.submit(use, model))
        with contextlib.suppress(TimeoutError):
            futures[0].exception(0.05)

    with ThreadPoolExecutor(1) as pool:
        Gate.meanwhile = start
        borrow(model)
        return futures[0].exception() or futures[0].result()


USES = {
    "call": lambda model: model(X).numpy(),
    "compiled call": lambda model: mg.compile(model[0], backend="numpy")(X).numpy(),
    "weight": lambda model: model[0].weight.numpy(),
    "state_dict": lambda model: model.state_dict(),
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "write": lambda model: setattr(model[0].weight, "data", np.ones((4, 3))),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(
    "borrow", [on_zeros, lambda model: check_module(model, (3,), examples=2)], ids=["call", "check"]
)
def test_lent_weights_are_hidden_from_other_threads(borrow, name):
    model = network()
    assert "Another thread" in str(outcome_beside(borrow, USES[name], model))
    assert_equal(model.state_dict(), network().state_dict())
    assert type(model[0].weight) is nn.Parameter


def lent_ones(model):
    ones = {"0.weight": np.ones((2, 4, 3), np.float32)}
    with mg.no_grad():
        return mg.vmap(lambda state: nn.functional_call(model, state, X))(ones)


@pytest.mark.parametrize("use", [lambda model: mg.predict(model, X), lent_ones])
@pytest.mark.parametrize("borrow", [on_zeros, lambda model: mg.predict(model, X)], ids=["call", "predict"])
def test_a_second_borrower_waits_for_a_short_loan(borrow, use):
    assert_equal(outcome_beside(borrow, use, network()), use(network()))


def test_fit_waits_for_predict():
    assert outcome_beside(lambda model: mg.predict(model, X), fit, network()).loss == fit(network()).loss


def test_a_mode_that_predict_has_switched_is_hidden():
    assert isinstance(outcome_beside(lambda model: mg.predict(model, X), USES["call"], network()), StateError)


def test_threads_share_a_model_that_needs_no_switching():
    model, both_inside = network().eval(), threading.Barrier(2, timeout=30)
    model[1] = lambda x: (both_inside.wait(), x)[1]
    with ThreadPoolExecutor(2) as pool:
        assert_equal(*pool.map(mg.predict, [model] * 2, [X] * 2))


@pytest.mark.parametrize("use", [lambda model: mg.predict(model, X), lent_ones, fit, USES["call"], nn.Module.eval])
def test_a_run_is_undisturbed_and_the_second_thread_gets_the_error(use):
    model, alone = network(), network()
    assert isinstance(outcome_beside(fit, use, model), StateError)
    fit(alone)
    assert_equal(model.state_dict(), alone.state_dict())


def test_predict_in_a_loop_beside_fit():
    model, is_done = network(), threading.Event()

    def keep_predicting():
        while not is_done.is_set():
            with contextlib.suppress(StateError):
                mg.predict(model, X)
            time.sleep(1e-4)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(keep_predicting)
        try:
            fit(model, batch_size=2, validation=(X, X[:, 0]), callback=lambda history: time.sleep(0.01))
        finally:
            is_done.set()
    assert future.result() is None and model[2].num_batches_tracked.item() == 12 and model.training


def test_threads_that_would_wait_for_each_other_get_an_error():
    a, b, both_inside = nn.Sequential(nn.Linear(3, 3)), nn.Sequential(nn.Linear(3, 3)), threading.Barrier(2, timeout=30)
    for model, other in ((a, b[0]), (b, a[0])):
        model.append(lambda x, other=other: (both_inside.wait(), nn.functional_call(other, {}, x))[1])
    with ThreadPoolExecutor(2) as pool:
        errors = [future.exception(30) for future in [pool.submit(nn.functional_call, m, {}, X) for m in (a, b)]]
    assert StateError in map(type, errors)


def test_a_check_leaves_other_threads_models_alone():
    other = nn.Linear(3, 1)
    assert (
        outcome_beside(lambda model: check_module(model, (3,), examples=2), lambda _: other(X).dtype, network()) == "f"
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
def test_a_fork_gives_back_what_other_threads_had_borrowed():
    script = """
import os, signal, test_threads as t
def child_agrees(model):
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(not (model.training and (t.mg.predict(model, t.X) == expected).all()))
    statuses.append(os.waitpid(child, 0)[1])
expected, statuses = t.mg.predict(t.network(), t.X), []
for borrow in (lambda model: t.mg.predict(model, t.X), t.on_zeros):
    model = t.network()
    t.Gate.meanwhile = lambda: t.in_a_thread_with_this_context(lambda: child_agrees(model))
    borrow(model)
print(statuses)
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    assert subprocess.check_output(command, cwd=os.path.dirname(__file__), text=True) == "[0, 0]\n"


def test_a_thread_that_borrows_in_a_loop_lets_others_have_their_turn():
    model, turns, done = network(), [], threading.Event()

    def loop():
        while not done.is_set() and len(turns) < 200:
            Gate.meanwhile = lambda: turns.append(time.sleep(0.002))
            mg.predict(model, X)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(loop)
        while not turns:
            time.sleep(0.001)
        mg.predict(model, X)
        done.set()
    assert len(turns) < 200


@pytest.mark.parametrize("borrow", [lambda model: mg.predict(model, X), lambda model: fit(model.eval())])
def test_a_copy_has_the_mode_that_the_model_goes_back_to(borrow):
    model = network()
    twin = outcome_beside(borrow, copy.deepcopy, model)
    assert [each.training for each in twin.modules()] == [each.training for each in model.modules()]
