"""A compiled function matches eager, retraces, or raises."""

import copy
import gc
import itertools
import math
import random
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
import scipy.special
from hypothesis import settings
from interrupts import interrupted
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import CompileError, DataError, GraphError, NonFiniteError
from minigrad.ops import plain
from minigrad.ops.stand_in import uses_stand_ins
from minigrad.randomness import drawing_from

X, LABELS = np.sin(np.arange(24.0)).reshape(6, 4), np.array([0, 1, 2, 0, 1, 2])
SCALE = 2.0


@pytest.fixture(params=["numpy", "llvm"])
def compile(request):
    return lambda function: mg.compile(function, backend=request.param)


def trainer(model=None, make_optimizer=lambda params: optim.Adam(params, lr=0.01), forgetful=False):
    mg.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    optimizer = make_optimizer(model.parameters())

    def step(x, y):
        if not forgetful:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def test_results_are_not_overwritten_by_later_calls(compile):
    double = compile(lambda x: (2 * x, 2 * Tensor(x), Tensor(x)[::-1]))
    buffer, results = np.zeros(2), []
    for value in range(4):
        buffer[:] = value
        results.append(double(buffer))
    assert [[each[0].item() for each in result] for result in results] == [[2 * v, 2 * v, v] for v in range(4)]


def test_snapshots_of_the_weights_do_not_follow_later_steps(compile):
    def path_of(wrap):
        model, _, step = trainer()
        step, path = wrap(step), []
        for i in range(12):
            step(X, LABELS)
            path += [model[0].weight.numpy()[0], model[0].weight.grad, model[2].bias.detach()] if i % 3 else []
        return np.concatenate([each.ravel() for each in path])

    assert_allclose(path_of(compile), path_of(lambda step: step), rtol=1e-4, atol=1e-6)


def test_dropout_draws_the_masks_that_eager_would_and_follows_the_mode(compile):
    layer = nn.Dropout()
    compiled = compile(layer)
    found = [compiled(X).tolist() for _ in range(3)]
    mg.manual_seed(0)
    assert found == [layer(X).tolist() for _ in range(3)] and found[0] != found[1]
    layer.eval()
    assert compiled(X).tolist() == X.tolist()


@dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class ClassLevel:
    scale = 2.0

    @property
    def doubled(self):
        return self.scale


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: SimpleNamespace(scale=2.0), lambda c: c.scale, lambda c: setattr(c, "scale", 5.0)),
        (Slotted, lambda c: c.scale, lambda c: setattr(c, "scale", 5.0)),
        (ClassLevel, lambda c: c.doubled, lambda c: setattr(c, "scale", 5.0)),
        (lambda: type("Fresh", (ClassLevel,), {})(), lambda c: c.scale, lambda c: setattr(type(c), "scale", 5.0)),
        (lambda: SimpleNamespace(scale=2.0), lambda c: getattr(c, "sca" + "le"), lambda c: setattr(c, "scale", 5.0)),
        (lambda: {"a": {"scale": 2}}, lambda c: c["a"]["scale"], lambda c: c["a"].update(scale=5)),
        (lambda: {}, lambda c: c.get("scale", 2), lambda c: c.update(scale=5)),
        (lambda: [2.0], lambda c: c[-1], lambda c: c.append(5.0)),
        (lambda: np.array([2.0]), lambda c: c, lambda c: c.fill(5)),
        (lambda: Tensor([2.0]), lambda c: c, lambda c: c.__iadd__(3)),
        (lambda: None, lambda c: SCALE, lambda c: globals().update(SCALE=5.0)),
    ],
    ids=["attribute", "slot", "shadowed", "class", "getattr", "dict", "new key", "list", "ndarray", "Tensor", "global"],
)
def test_a_changed_setting_is_followed(make, read, change, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    config = make()
    scaled = mg.compile(lambda x: x * read(config), backend="numpy")
    assert scaled(np.ones(1)).item() == scaled(np.ones(1)).item() == 2 and scaled.traces == 1
    change(config)
    assert scaled(np.ones(1)).item() == 5


def test_what_the_function_never_names_may_change_or_be_anything():
    class Net(nn.Module):
        def __init__(self):
            self.layer, self.log, self.rng = nn.Linear(4, 1), [], np.random.default_rng()

        def forward(self, x):
            return self.layer(x)

        def report(self):
            print(self.log, self.rng.random())

    net = Net()
    forward = mg.compile(net, backend="numpy")
    for i in range(3):
        net.log.append(i)
        assert_allclose(forward(X).numpy(), net(X).numpy())
    assert forward.traces == 1


class Counting(nn.Module):
    def __init__(self):
        self.n = 0

    def forward(self, x):
        self.n += 1
        return x * self.n


def branching(x):
    return 2 * x if x.sum().item() > 1.5 else x + 10


def forgiving(x):
    try:
        return x / x.max().item()
    except Exception:
        return x


def test_what_cannot_be_repeated_is_refused_by_name_and_nothing_changes():
    log, counting, rng, frame, items = [], Counting(), np.random.default_rng(), pd.DataFrame(X), iter(range(9))
    path = Path("scale.txt")
    refusals = {
        r"line \d+:\n +return 2 \* x if .*\n.*np.where": branching,
        "Indexing with a mask": lambda x: x[x > 0],
        "Conversion to an ndarray": lambda x: x.numpy(),
        r"changes Counting\.n": counting,
        "changes log": lambda x: log.append(x),
        r"np.random.rand draws random numbers.*mg.generator": lambda x: x + np.random.rand(),
        "rng draws random": lambda x: x + rng.random(),
        "andom.random draws random": lambda x: x + random.random(),
        r"time\.time may have effects": lambda x: x + time.time(),
        "print may have effects": lambda x: print("step"),
        "read_text may have effects": lambda x: x * float(path.read_text()),
        "Conversion to a Python number|.item needs": forgiving,
        "frame is a DataFrame": lambda x: x + frame,
        "items is a range_iterator": lambda x: x + next(items),
    }
    for words, function in refusals.items():
        with pytest.raises(CompileError, match=words):
            mg.compile(function, backend="numpy")(Tensor(X))
    assert log == [] and counting.n == 0


def test_a_change_to_an_argument_is_refused_and_a_list_may_be_a_shape():
    with pytest.raises(CompileError, match="changes a list or a dict"):
        mg.compile(lambda params: params.update(w=params["w"] + 1))({"w": X})
    reshaped = mg.compile(lambda x, shape: x.reshape(shape) * (shape == [3, 8]), backend="numpy")
    assert reshaped(X, [3, 8]).any() and not reshaped(X, [8, 3]).any()


def test_an_op_that_runs_whole_draws_once():
    noisy = mg.op(lambda x: x + mg.generator().normal(size=x.shape) * float(x.max()))
    compiled = mg.compile(noisy, backend="numpy")
    found = [compiled(X).tolist() for _ in range(2)]
    mg.manual_seed(0)
    assert found == [noisy(X).tolist() for _ in range(2)]


def test_methods_no_grad_and_a_rate_set_inside_compile():
    class Trainer:
        def __init__(self):
            self.w = nn.Parameter(1.0)
            self.optimizer = optim.SGD([self.w])

        @mg.compile
        def step(self, lr):
            self.optimizer.lr = lr
            self.optimizer.zero_grad()
            (self.w * self.predict()).backward()
            self.optimizer.step()

        @mg.compile
        @mg.no_grad()
        def predict(self):
            return self.w * 2

    trainer = Trainer()
    for lr in np.array([0.25, 0.125]):
        trainer.step(lr)
    assert (trainer.predict().item(), trainer.optimizer.lr, Trainer.step.traces) == (0.75, 0.125, 1)


def test_retracing_on_every_call_is_stopped_with_the_culprit():
    config = SimpleNamespace(beta=0.0)
    scaled = mg.compile(lambda x: x * config.beta, backend="numpy")
    with pytest.raises(CompileError, match=r"config\.beta keeps changing"):
        for config.beta in range(100):
            scaled(X)


@pytest.mark.parametrize(
    ("x", "y", "error"), [(X * np.nan, LABELS, NonFiniteError), (X, LABELS + 1, DataError), (X, LABELS - 1, DataError)]
)
def test_safety_checks_still_fire_and_change_nothing(compile, x, y, error):
    model, optimizer, step = trainer(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    step = compile(step)
    for _ in range(3):
        step(X, LABELS)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with pytest.raises(error):
        step(x, y)
    np.testing.assert_equal((model.state_dict(), optimizer.state_dict()), before)
    step(X, LABELS)
    assert step.eager_calls == 1


def test_a_forgotten_zero_grad_still_fires(compile):
    _, optimizer, step = trainer(forgetful=True)
    step = compile(step)
    step(X, LABELS)
    with pytest.raises(GraphError, match="zero_grad"):
        step(X, LABELS)
    optimizer.zero_grad()
    step(X, LABELS)


def test_gradients_add_up_across_calls_also_on_an_argument(compile):
    w, x = nn.Parameter([1.0, 2]), Tensor([3.0, 4], requires_grad=True)
    backward = compile(lambda x: (w * x).sum().backward())
    for argument in (x, x, x, w):
        backward(argument)
    assert w.grad.tolist() == [11, 16] and x.grad.tolist() == [3, 6] and backward.eager_calls == 0


def test_going_back_through_a_compiled_result_is_right_or_raises(compile):
    layer = nn.Linear(4, 1, dtype=float)
    with pytest.raises(CompileError, match="whole step"):
        (compile(layer)(X).sum() + layer.weight.sum()).backward()
    assert mg.grad(compile(lambda x: x * x))(3.0) == 6


def test_value_and_grad_goes_into_scipy(compile):
    t = np.linspace(0, 1, 30)
    data = 2 * np.exp(-t)
    objective = compile(mg.value_and_grad(lambda p: np.sum((p[0] * np.exp(p[1] * t) - data) ** 2)))
    assert_allclose(scipy.optimize.minimize(objective, [1.0, 0.0], jac=True, tol=1e-10).x, [2, -1], rtol=1e-6)
    assert (objective.traces, objective.eager_calls) == (1, 0)


def test_lists_and_pandas_are_data_not_settings(compile):
    step, eager = compile(trainer()[2]), trainer()[2]
    for shift in range(3):
        for x, y in [(pd.DataFrame(X + shift), pd.Series(LABELS)), ((X - shift).tolist(), LABELS.tolist())]:
            assert step(x, y).item() == pytest.approx(eager(x, y).item(), rel=1e-5)
    assert step.traces == 3


def test_a_users_own_op_layer_and_optimizer_compile(compile):
    @mg.op
    def bent(x):
        out = np.array(x)
        out[x < 0] = scipy.special.erf(x[x < 0])
        return out

    bent.defvjp(lambda g, out, x: g * np.where(x < 0, np.exp(-x * x) * (2 / np.pi**0.5), 1))

    def signum(param, grad, state, *, lr):
        count = state.get("count", 0) + 1
        return param - lr * np.sign(grad) / (count if count < 3 else 3), {"count": count}

    def losses(wrap):
        mg.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), bent, nn.Linear(5, 3))
        step = wrap(trainer(model, lambda params: optim.Optimizer(params, signum, lr=0.05))[2])
        return [step(X, LABELS).item() for _ in range(6)], step

    found, step = losses(compile)
    assert_allclose(found, losses(lambda step: step)[0], rtol=1e-5)
    assert step.eager_calls == 0


@pytest.mark.sweep
def test_convolution_attention_and_second_derivatives_compile(compile):
    def results(wrap):
        mg.manual_seed(0)
        embed, cell = nn.Embedding(3, 4, dtype=float), nn.GRUCell(4, 4, dtype=float)
        net = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.GELU(), nn.MaxPool2d(2), nn.Flatten()).astype(float)
        params = [*embed.parameters(), *cell.parameters(), *net.parameters()]
        optimizer = optim.SGD(params, lr=0.1, momentum=0.9)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            x = Tensor(x, requires_grad=True)
            h = cell(x, F.layer_norm(embed(y), 4))
            out = net(F.scaled_dot_product_attention(h, h, h, is_causal=True)[None, None])
            loss = (mg.autograd.grad(out.sum(), x, create_graph=True)[0] ** 2).sum() + out.mean()
            loss.backward()
            nn.utils.clip_grad_norm_(params, 0.5)
            optimizer.step()
            return loss

        return [step(X * i, LABELS).item() for i in range(1, 5)], step

    found, step = results(compile)
    assert_allclose(found, results(lambda step: step)[0], rtol=1e-9)
    assert step.eager_calls == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_products_and_long_sums_keep_their_digits(compile, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.random((300, 1000), dtype), rng.random((1000, 20), dtype)
    f = lambda a, b: (np.tanh(a @ b / 250).T @ a, (Tensor(a) * a).sum(), np.exp(-b).max(0))
    for found, expected in zip(compile(f)(a, b), f(a, b)):
        assert_allclose(found, expected, rtol=20 * np.finfo(dtype).eps, strict=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_over_millions_of_short_rows_keep_their_digits(compile, dtype):
    x = (100 + np.random.default_rng(0).random((3_000_000, 3))).astype(dtype)
    exact = math.fsum(x[:, :2].ravel().tolist()) / (2 * len(x))
    mean = compile(lambda x: Tensor(x)[:, :2].mean())(x)
    error_in_numpy = abs(x[:, :2].mean(dtype=float) - exact)
    assert_allclose(mean.item(), exact, rtol=2 * np.finfo(dtype).eps, atol=error_in_numpy)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_long_sum_with_infinities_is_numpys(compile):
    x = np.ones((4, 700))
    x[1, 3], x[2, 600], x[3, [5, 699]] = np.inf, -np.inf, (np.inf, -np.inf)
    np.testing.assert_array_equal(compile(lambda x: np.add.reduce(x, 1))(x), [700, np.inf, -np.inf, np.nan])


def test_a_program_keeps_none_of_the_traced_values():
    compiled, x = mg.compile(lambda x: np.sin(np.sin(x) * 2).sum(), backend="numpy"), np.ones(1_000_000)
    tracemalloc.start()
    compiled(x)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < x.nbytes / 4


def test_the_program_prints_as_numpy():
    layer = nn.Linear(4, 2)
    forward = mg.compile(lambda x: F.relu(layer(x)), backend="numpy")
    forward(X.astype(np.float32))
    assert "weight_2 = layer.weight  # float32[2, 4]" in str(forward)
    assert "np.maximum((args_1 @ weight_2.T) + bias_3, 0)" in str(forward)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [5, 37])
def test_the_kernels_extremes_are_numpys_for_every_kind_of_value(dtype, width):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, width)).astype(dtype) + np.linspace(-5, 5, 40, dtype=dtype)[:, None]
    x[np.arange(12), rng.integers(width, size=12)] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, 1e-40] * 2
    x[12], x[13] = -np.inf, np.inf

    def extremes(x):
        whole = np.isnan(x).astype(np.int8) - (x > 1)
        reductions = [f.reduce(a, axis) for f in (np.maximum, np.minimum) for a in (x, whole) for axis in (0, 1, None)]
        return [*reductions, np.maximum.reduce(x, 1, initial=2), np.clip(x, -1, x[0]), np.clip(x, 1, -1)]

    for found, expected in zip(mg.compile(extremes, backend="llvm")(x), extremes(x), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_results_in_any_layout_outlive_later_calls(compile):
    def layouts(x):
        t = Tensor(x).transpose(2, 0, 1) * 2
        return t, t[1:, ::-1], t.sum(0), t.sum()[None], np.exp(t).reshape(-1)

    compiled, inputs = compile(layouts), [np.sin(X + i).reshape(2, 3, 4) for i in range(3)]
    for found, x in zip([compiled(x) for x in inputs], inputs):
        for a, b in zip(found, layouts(x)):
            assert_allclose(a, b, atol=1e-14, strict=True)


def test_a_failed_check_takes_back_what_a_callback_drew(compile):
    def noisy(x):
        noise = np.apply_along_axis(lambda row: row + mg.generator().random(), 0, x)
        return nn.functional.binary_cross_entropy_with_logits(noise, x)

    def draw_after_failing(function):
        mg.manual_seed(0)
        function(abs(X))
        with pytest.raises(DataError):
            function(X)
        return mg.generator().random()

    assert draw_after_failing(compile(noisy)) == draw_after_failing(noisy)


def test_eager_steps_in_between_cause_no_retrace():
    step = trainer()[2]
    compiled = mg.compile(step, backend="numpy")
    for function in (compiled, compiled, step, step, compiled):
        function(X, LABELS)
    assert compiled.traces == 2


def test_overlapping_slices_and_joins_match_eager(compile):
    def f(x):
        joined = np.concatenate([x[::-1, 1:], np.ones((6, 1)), x.T[:2].T], -1)
        rows = np.stack([joined[1:] * joined[:-1], joined[:5], np.sin(joined[None, 1:][0])], 1)
        return (rows**2).sum() * x[2, 3] + np.stack([x[0, 0], x[2, 3]]).prod() + x[:0].sum()

    compiled = compile(mg.value_and_grad(f))
    for x in (X, X[::-1] + 1):
        for found, expected in zip(compiled(x), mg.value_and_grad(f)(x)):
            assert_allclose(found, expected, rtol=1e-13)
    assert compiled.eager_calls == 0


def test_a_bias_with_a_constant_gradient_compiles(compile):
    def weights(wrap):
        mg.manual_seed(0)
        critic = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
        optimizer = optim.Adam(critic.parameters())

        @wrap
        def step(fake, real):
            optimizer.zero_grad()
            (critic(fake).mean() - critic(real).mean()).backward()
            optimizer.step()

        for _ in range(3):
            step(X, -X)
        return critic[0].weight.numpy(), getattr(step, "eager_calls", 0)

    (found, eager_calls), (expected, _) = weights(compile), weights(lambda step: step)
    assert_allclose(found, expected, rtol=1e-5)
    assert eager_calls == 0


def test_other_threads_never_see_a_tracer():
    model, optimizer, step = trainer()
    expected, seen, compiled_model = model(X).tolist(), [], mg.compile(model, backend="numpy")
    compiled_model(X)

    def look():
        seen.append((model(X).tolist(), model[0].weight.grad, optimizer.steps, type(plain(model[0].weight))))
        seen.append(compiled_model(X).tolist())

    def on_call(frame, event, argument):
        if uses_stand_ins.get() and frame.f_code.co_name == "tidy_now_and_then":  # The step is all traced.
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()

    sys.settrace(on_call)
    try:
        mg.compile(step, backend="numpy")(X, LABELS)
    finally:
        sys.settrace(None)
    assert seen[0] == (expected, None, 0, np.ndarray)
    assert_allclose(seen[1], expected, rtol=1e-5)


def test_threads_that_trace_at_once_each_get_their_own_result():
    def losses(wrap):
        with drawing_from(np.random.default_rng(0)):
            step = wrap(trainer()[2])
            return [step(X, LABELS).item() for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(losses, [partial(mg.compile, backend="numpy")] * 8))
    assert_allclose(found, [losses(lambda step: step)] * 8, rtol=1e-5)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_of_a_first_call_leaves_a_whole_step_or_none():
    def state_after(interrupt_at):
        w = nn.Parameter([1.0, 2])
        optimizer = optim.SGD([w], lr=0.25, momentum=0.5)

        @partial(mg.compile, backend="numpy")
        def step(x):
            optimizer.zero_grad()
            (w * x).sum().backward()
            optimizer.step()

        was_hit = interrupted(lambda: step(np.ones(2)), interrupt_at)
        state = repr(
            (w, optimizer.state_dict(), vars(Tensor)["_storage"], "steps" in vars(optim.SGD), uses_stand_ins.get())
        )
        step(np.ones(2))
        assert step.eager_calls == 0
        return was_hit, state

    whole, none = state_after(math.inf)[1], state_after(0)[1]
    stride = max(1, 1800 // settings().max_examples)  # A first call runs some twenty thousand lines.
    outcomes = list(itertools.takewhile(lambda outcome: outcome[0], map(state_after, itertools.count(0, stride))))
    assert {state for _, state in outcomes} == {whole, none}


def test_floating_point_errors_raise_where_numpy_is_told_to(compile):
    inverse = compile(lambda x: 1 / x)
    assert inverse(np.ones(2)).tolist() == [1, 1]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        inverse(np.zeros(2))
    assert inverse(np.ones(2)).tolist() == [1, 1] and inverse.eager_calls == 1


def test_a_kernel_library_that_fails_to_import_is_an_error_only_when_asked_for(tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('Its library is missing')")
    script = "import minigrad as mg; print(mg.compile(abs)(mg.Tensor(-2))); mg.compile(abs, backend='llvm')"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "Tensor(2)\n" and "library is missing" in result.stderr


def test_views_across_the_edge_of_a_compiled_function_are_right_or_raise(compile):
    table = Tensor(np.zeros((2, 2)))
    row, total = table[0], compile(lambda part: part.sum())
    for value in range(3):
        table += 1
        assert total(row).item() == total(table[1]).item() == 2 * (value + 1)
    for writes in (lambda part: part.zero_(), lambda part: part[:1].zero_(), lambda part: (table.zero_(), part * 1)):
        with pytest.raises(CompileError, match="view made outside"):
            compile(writes)(row)
    with pytest.raises(GraphError, match="copy of a view"):
        compile(lambda: table[0])().zero_()
    clears = compile(lambda part: (table.zero_(), part * 1))
    clears(Tensor(np.ones((2, 2)))[0])
    with pytest.raises(CompileError, match="view made outside"):
        clears(row)


def test_a_drawn_python_number_does_not_promote_float32(compile):
    scaled = compile(lambda x: x * mg.generator().random())
    assert scaled(Tensor(np.float32([1, 2]))).dtype == np.float32 and scaled.eager_calls == 0


def test_a_gradient_may_pass_beside_a_compiled_result_but_not_through_it():
    given, captured, other = (Tensor([2.0], requires_grad=True) for _ in range(3))
    product = mg.compile(lambda x: (x * captured).sum(), backend="numpy")
    for x in (given, captured):
        with pytest.raises(CompileError, match="keeps no graph"):
            mg.autograd.grad(product(given) + x.sum(), x)
    assert mg.autograd.grad(product(given) * other.sum(), other)[0].item() == 4


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda t: t.mean(0), np.full((200_000, 2), 0.1, np.float32)),
        (lambda t: t.prod(), np.tile(np.float32([1e10, 1e-10]), 20)),
        (lambda t: t.prod(1), np.tile([2, 0.5], (3, 6000))),
        (lambda t: t**0.5, np.array([-np.inf, 4])),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_order_of_the_arithmetic_loses_nothing(f, x, backend):
    compiled = mg.compile(f, backend=backend)
    assert_allclose(compiled(Tensor(x)).numpy(), f(Tensor(x)).numpy(), rtol=1e-5)
    assert compiled.eager_calls == 0


def test_a_function_that_follows_memory_order_is_traced_for_each():
    compiled, x = mg.compile(lambda x: np.ravel(x * 1, "K")), np.arange(6.0).reshape(2, 3)
    for laid_out in (x, np.asfortranarray(x)):
        assert compiled(laid_out).tolist() == laid_out.ravel("K").tolist()


def test_a_write_by_repeated_indices_has_one_answer_and_its_own_gradient(compile):
    def total(v, index):
        a = Tensor(np.zeros(3))
        a[index.T] = v.T
        return a.sum()

    both, v, index = mg.value_and_grad(total), np.array([[1.0, 10], [100, 1000]]), np.array([[0, 1], [1, 2]])
    for f, layout in itertools.product((both, compile(both)), (np.array, np.asfortranarray)):
        value, gradient = f(layout(v), layout(index))
        assert (value, gradient.tolist()) == (1011, [[1, 1], [0, 1]])


def test_a_view_follows_a_base_whose_memory_is_used_again(compile):
    t = Tensor(np.zeros(100))
    step = compile(lambda: t.__setitem__(..., t + 1))
    step()
    view = t[:3]
    step(), step()
    assert view.tolist() == [3] * 3


@pytest.mark.parametrize("error", [TimeoutError, ValueError])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_an_error_from_a_signal_handler_is_raised(compile, error, calls_before, request):
    def handler(*args):
        raise error("Time is up")

    previous, alarms = signal.signal(signal.SIGINT, handler), []
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    slow = mg.op(lambda x: x + 0 * bool(alarms and signal.raise_signal(alarms.pop())))
    f = compile(lambda x: slow(x) * 2)
    for _ in range(calls_before):
        f(X)
    alarms.append(signal.SIGINT)
    with pytest.raises(error, match="Time is up"):
        f(X)
    assert f(X).tolist() == (2 * X).tolist() and f.eager_calls == 0


SPARSE = scipy.sparse.csc_matrix(np.diag([1.0, 2, 4]))
SOLVERS = {
    "brentq": lambda b: np.array([scipy.optimize.brentq(lambda x, v=v: x**3 - v, 0, 9) for v in b]),
    "fsolve": lambda b: scipy.optimize.fsolve(lambda x: x**3 - b, np.ones(3)),
    "solve_ivp": lambda b: scipy.integrate.solve_ivp(lambda t, y: -y, (0, 1), b).y[:, -1],
    "quad": lambda b: np.array([scipy.integrate.quad(np.sin, 0, v)[0] for v in b]),
    "spsolve": lambda b: scipy.sparse.linalg.spsolve(SPARSE, b),
    "pandas": lambda b: pd.Series(b).rolling(2, min_periods=1).mean().to_numpy(),
    "every module": lambda b: b * (len(sys.modules) > 0),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_an_op_that_cannot_be_traced_runs_as_one_call(compile, name):
    solve = SOLVERS[name]
    solved = mg.op(solve)
    solved.defvjp(lambda g, out, b: solve(abs(g)))

    def total(b):
        looped = mg.scan(lambda c, _: (solved(c) + 1, None), b, length=2)[0]
        return (looped + mg.vmap(solved)(np.stack([b, 2 * b]))).sum()

    eager = mg.value_and_grad(total)
    compiled = compile(eager)
    for b in (np.ones(3), np.arange(1.0, 4)):
        assert_allclose(np.hstack(compiled(b)), np.hstack(eager(b)), rtol=1e-12)
    assert (compiled.traces, compiled.eager_calls) == (1, 0)


def test_such_an_op_sees_what_changes_and_may_keep_a_log(compile):
    log, settings, w = [], {"scale": 2.0}, nn.Parameter(1.0)

    @mg.op
    def logged(x):
        log.append(time.time())
        return x * settings["scale"] * w.item()

    counted = mg.op(lambda x: log.append(None) or x)
    f = compile(lambda x: logged(x) + logged(np.ones(1)))
    assert f(np.ones(1)) == 4
    settings["scale"], w.data, log[:] = 3.0, 2.0, []
    assert f(np.ones(1)) == 12 and len(log) == 2 and (f.traces, f.eager_calls) == (1, 0)
    compile(counted)(X)
    assert len(log) == 3
    with pytest.raises(CompileError, match="An op reads w after"):
        compile(lambda x: (setattr(w, "data", x[0]), logged(x))[1])(np.ones(1))


def test_such_an_op_and_the_function_cannot_pass_values_through_python_objects(compile):
    shared = {"k": 3.0}
    scaled = mg.op(lambda x: x.item() * shared["k"])
    with pytest.raises(CompileError, match="t changes"):
        compile(lambda x: [shared.update(k=k) or scaled(x) for k in (2.0, 3.0)])(np.ones(1))

    square = mg.op(lambda x: shared.update(k=2 * x.item()) or x * x)
    square.defvjp(lambda g, out, x: g * shared["k"])
    slope = compile(mg.grad(square))
    assert [slope(np.float64(x)) for x in (1, 2, 3, 4)] == [2, 4, 6, 8]


def test_a_function_that_can_reach_sys_does_not_crash(compile):
    modules = [sys, sys.modules["minigrad.compiler.capture.hooks"]]
    f = compile(lambda x: x * len(modules) * SimpleNamespace(k=modules[0].maxsize > 0).k)
    assert f(X).tolist() == (2 * X).tolist() and f.eager_calls == 0


def test_scipys_pure_functions_compile_through_their_decorators(compile):
    f = compile(lambda x: x * scipy.linalg.solve(np.eye(1), np.ones(1)) * scipy.special.logsumexp([0.0]))
    assert not f(X).any() and f.eager_calls == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("call", "x"),
    [
        (lambda x: np.select([x > 0, x < 0], [x, 1]), np.ones(2, np.float32)),
        (lambda x: np.linalg.norm(x, 0), np.array([np.nan, np.inf, 1])),
        (np.linalg.norm, np.float16([300, 400])),
        (lambda x: np.polyval([1, 2], x), np.array([np.inf])),
        (np.angle, np.array([True])),
        (lambda x: np.inner(x, x), np.ones(2, np.float32)),
        (np.nan_to_num, np.array(1.0)),
    ],
)
def test_a_call_on_a_bare_array_gives_what_numpy_does(call, x):
    compiled = mg.compile(call, backend="numpy")
    compiled(np.ones_like(x))
    assert type(compiled(x)) is type(call(x))
    np.testing.assert_array_equal(compiled(x), call(x), strict=True)


def test_a_call_on_a_bare_array_raises_what_numpy_does():
    with pytest.raises(TypeError):
        mg.compile(np.gradient)(np.array([True, False, True]))
