"""A compiled scan is one loop even if its step trains, and tracing it costs no more than its program does."""

import tracemalloc

import numpy as np
import pytest
from guard_bytes import guard_bytes
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.compiler.trace import loops
from minigrad.errors import DataError, GraphError

XS = np.sin(np.arange(8 * 5 * 3.0) ** 2).reshape(8, 5, 3)
LABELS = (XS[..., 0] > 0) * 1


@pytest.fixture(params=["numpy", "llvm"])
def compile(request):
    with guard_bytes():
        yield lambda function: mg.compile(function, backend=request.param)


def network():
    mg.manual_seed(0)
    layers = [nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2)]
    return nn.Sequential(*layers).astype(float)


def everything(model, optimizer, *results):
    moments = [value for state in optimizer.state for value in state.values()]
    grads = [p.grad.numpy() for p in model.parameters() if p.grad is not None]
    results = [each.numpy() if isinstance(each, Tensor) else each for each in results]
    return np.concatenate([*model.state_dict().values(), *moments, *grads, *results, optimizer.steps], None)


def lion(param, grad, state, *, lr):
    count, mean = state.get("count", 0) + 1, 0.9 * state.get("mean", 0.0) + grad
    return param - lr * np.tanh(mean) / count, {"count": count, "mean": mean}


@pytest.mark.parametrize(
    "make_optimizer",
    [optim.Adam, lambda p: optim.SGD(p, 0.1), lambda p: optim.Optimizer(p, lion, lr=0.1)],
    ids=["Adam", "SGD", "own"],
)
def test_a_step_that_trains_is_one_loop(compile, make_optimizer):
    def trained(wrap):
        model = network()
        optimizer = make_optimizer(model.parameters())

        def step(total, batch):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return total + loss, loss

        epoch, results = wrap(lambda xs, ys: mg.scan(step, 0.0, (xs, ys))), []
        for scale in (1, 2, 3):
            optimizer.lr /= scale
            results += epoch(XS * scale, LABELS)
        before = everything(model, optimizer)
        with pytest.raises(DataError, match="label [23]"):
            epoch(XS, LABELS + (np.arange(8) == 6)[:, None] * 2)
        assert not hasattr(epoch, "traces") or (everything(model, optimizer) == before).all()
        return epoch, np.concatenate([before, *(each.numpy() for each in results)], None)

    epoch, found = trained(compile)
    assert_allclose(found, trained(lambda f: f)[1], rtol=1e-9, atol=1e-12)
    assert epoch.eager_calls == 1 and str(epoch).count("run_loop") == 1 and str(epoch).count("np.exp(") <= 6


def test_epochs_nest_around_steps_and_the_model_may_be_made_inside(compile):
    def train(w, xs):
        w = nn.Parameter(w)
        optimizer = optim.Adam([w], 0.1)

        def step(_, x):
            optimizer.zero_grad()
            ((x @ w - 1) ** 2).mean().backward()
            optimizer.step()
            return None, None

        mg.scan(lambda _, __: (mg.scan(step, None, xs)[0], None), None, length=50)
        return w.detach().copy()

    compiled = compile(train)
    assert_allclose(compiled(np.zeros(3), XS).numpy(), train(np.zeros(3), XS).numpy(), rtol=1e-9)
    assert compiled.eager_calls == 0 and len(str(compiled).splitlines()) < 200


def test_buffers_ride_in_a_loop_that_is_differentiated(compile):
    def trained(wrap):
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(xs):
            optimizer.zero_grad()
            loss = mg.scan(lambda h, x: (np.tanh(model(x + h.sum())), None), np.zeros((5, 2)), xs)[0].sum()
            loss.backward()
            optimizer.step()
            return loss

        return step, everything(model, optimizer, step(XS), step(-XS))

    step, found = trained(compile)
    assert_allclose(found, trained(lambda f: f)[1], rtol=1e-9, atol=1e-12)
    assert step.eager_calls == 0 and str(step).count("run_loop") == 2


@pytest.mark.parametrize("way", ["afterwards", "through the carry", "through the xs"])
def test_a_gradient_that_crosses_training_steps_is_as_in_the_plain_loop(compile, way):
    def trained(wrap):
        model = nn.Sequential(network()[0])
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def epoch(xs):
            optimizer.zero_grad()
            xs = Tensor(xs, requires_grad=way == "through the xs")

            def step(h, x):
                optimizer.zero_grad()
                h = np.tanh(model(x).sum() + (h if way == "through the carry" else 0))
                h.backward(retain_graph=True)
                optimizer.step()
                return h, h

            hs = mg.scan(step, np.zeros(()), xs)[1]
            if way == "afterwards":
                optimizer.zero_grad()
                hs.sum().backward()
            return hs.detach(), xs.grad if xs.requires_grad else 0.0

        return everything(model, optimizer, *epoch(XS), *epoch(-XS)), getattr(epoch, "eager_calls", 0)

    (found, eager_calls), (expected, _) = trained(compile), trained(lambda f: f)
    assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    assert eager_calls == 0


def test_a_forgotten_zero_grad_in_a_loop_still_fires(compile):
    w = nn.Parameter(1.0)
    optimizer = optim.SGD([w], 0.1)
    with pytest.raises(GraphError, match="zero_grad"):
        compile(lambda xs: mg.scan(lambda _, x: ((w * x).backward(), optimizer.step()), None, xs))(np.ones(5))
    assert w.item() == 1


def test_a_first_call_does_not_run_a_long_scan_in_numpy(monkeypatch):
    w = nn.Parameter(1.0)
    optimizer = optim.Adam([w])
    step = lambda _, x: ((optimizer.zero_grad(), (w * x).backward(), optimizer.step())[0], None)
    decayed = mg.grad(lambda rate: mg.scan(lambda y, _: (y - rate * y / 5000, None), 1.0, length=5000)[0])
    monkeypatch.setattr(loops.run_loop, "__code__", (lambda *args: 1 / 0).__code__)
    slope, epoch = mg.compile(decayed, backend="llvm"), mg.compile(lambda xs: mg.scan(step, None, xs))
    assert slope(0.5) == pytest.approx(-((1 - 0.5 / 5000) ** 4999))
    epoch(np.ones(1000))
    assert w.item() == pytest.approx(0, abs=1e-6) and slope.eager_calls == epoch.eager_calls == 0


@pytest.mark.parametrize(
    "after",
    [
        lambda total: F.binary_cross_entropy(1 / total, np.ones(())),  # A check that fails after one step.
        lambda total: np.linalg.inv(np.stack([total - 0.25])[None]),  # An error there.
        lambda total: np.flatnonzero(np.arange(9) < total),  # Another shape.
        mg.op(lambda total: np.float64(int(total) or pytest.fail("It got a value that the function never has."))),
    ],
)
def test_what_follows_a_loop_sees_its_real_result(compile, after):
    f = lambda x: after(mg.scan(lambda total, _: (total + x, None), np.zeros(()), length=20)[0])
    compiled = compile(f)
    for _ in range(2):
        assert_allclose(compiled(np.float64(0.25)), f(np.float64(0.25)))
    assert compiled.eager_calls == 0


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_tracing_keeps_no_value_that_it_has_finished_with(backend):
    def chain(x):
        for _ in range(20):
            x = np.sin(x) + x[::-1]
        return x

    x, compiled = Tensor(np.ones(300_000)), mg.compile(chain, backend=backend)
    assert peak_of(lambda: [compiled(x).sum() for _ in range(2)]) < 1.5 * peak_of(lambda: chain(x))


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2]])
def test_a_captured_array_is_guarded_with_no_copy(layout):
    table = layout(np.ones((500, 400)))
    total = mg.compile(lambda x: x @ table, backend="numpy")
    total(np.ones(500))
    assert peak_of(lambda: total(np.ones(500))) < table.nbytes / 10 or not table.flags.forc
    table[7, 9] = 2
    assert total(np.ones(500))[9] == 501


def test_a_backward_pass_in_the_step_reaches_the_xs():
    xs = mg.Tensor(np.arange(3.0), requires_grad=True)
    mg.compile(lambda: mg.scan(lambda carry, x: (carry, (x * x).backward()), None, xs))()
    assert xs.grad.tolist() == [0, 2, 4]


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:]])
def test_a_step_that_writes_into_its_xs_sees_that_in_later_rows(view):
    def ys(t):
        def step(carry, row):
            t[(row[0] + 1) % 4] += row[1]
            return carry, row[1] * 1

        return mg.scan(step, None, (np.arange(4), view(t)))[1]

    assert mg.compile(ys)(mg.Tensor(np.ones(4))).tolist() == ys(mg.Tensor(np.ones(4))).tolist() == [1, 2, 3, 4]
