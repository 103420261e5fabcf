"""vmap against its definition: a loop, and np.stack."""

import contextlib
import functools
import itertools
import random
import types

import numpy as np
import pytest
import scipy.special
import scipy.stats
from checking import make
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import CompileError, DataError, MinigradError, NonFiniteError, SharedWriteError
from minigrad.transforms import batched


def looped(f, in_axes=0):
    def run(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
        pick = lambda x, axis, i: x if axis is None else np.take(x, i, axis)
        return np.stack([f(*[pick(x, axis, i) for x, axis in zip(args, axes)]) for i in range(size)])

    return run


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def assert_same(found, expected):
    found, expected = (x.numpy() if isinstance(x, Tensor) else np.asarray(x) for x in (found, expected))
    scale = np.max(abs(expected), initial=1, where=np.isfinite(expected))
    precision = 1e-4 if expected.dtype == np.float32 else 1e-9
    assert_allclose(found, expected, precision, precision * scale, strict=True)


@pytest.fixture
def no_loop(monkeypatch):
    monkeypatch.setattr(batched, "one_by_one", lambda level, function, *rest: pytest.fail(f"{function} was looped"))


def weighed(f):
    return lambda *args: np.sum((out := f(*args)) * np.cos(np.arange(out.size)).reshape(out.shape))


def pulled(f, moving):
    return lambda *args: np.concatenate(mg.grad(weighed(f), moving)(*args), axis=None)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::minigrad.errors.BroadcastWarning")
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_every_op_runs_on_the_whole_batch_inside_and_outside_grad(name, data, no_loop):
    function, strategy = CASES[name]
    args = list(data.draw(strategy))
    arrays = [i for i, x in enumerate(args) if isinstance(x, np.ndarray) and x.dtype != bool]
    moving = tuple(i for i in arrays if args[i].dtype.kind == "f")
    mapped = data.draw(st.sets(st.sampled_from(arrays), min_size=1))
    axes = tuple(data.draw(st.integers(0, x.ndim)) if i in mapped else None for i, x in enumerate(args))
    for i in mapped:
        args[i] = np.stack([args[i], np.flip(args[i]), args[i] * 0.5 if i in moving else np.roll(args[i], 1)], axes[i])
    on_tensors = lambda *args: function(*[mg.autograd.as_tensor(x) if i in arrays else x for i, x in enumerate(args)])

    for way in (
        lambda over: over(on_tensors, axes),
        lambda over: over(pulled(on_tensors, moving), axes),
        lambda over: pulled(over(on_tensors, axes), moving),
    ):
        try:
            expected = way(looped)(*args)
        except (ValueError, IndexError, NonFiniteError):
            with pytest.raises((ValueError, IndexError, NonFiniteError)), pytest.MonkeyPatch.context() as patch:
                patch.setattr(batched, "one_by_one", ONE_BY_ONE)
                way(mg.vmap)(*args)
        else:
            assert_same(way(mg.vmap)(*args), expected)


ONE_BY_ONE = batched.one_by_one
PARTS = [1, -1, slice(1, None), slice(None, None, -1), None, ..., "each", "each", np.array([2, 0]), np.eye(3)[0] < 1]


@pytest.mark.sweep
@settings(max_examples=settings().max_examples * 4)
@given(
    parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=3),
    axis=st.sampled_from([0, None]),
    rank=st.integers(0, 2),
)
def test_each_example_indexes_and_assigns_with_its_own_indices(parts, axis, rank, no_loop):
    x, i = normal(4, 3, 3, 3)[0 if axis is None else ...], np.random.default_rng(0).integers(3, size=(4, *[2] * rank))
    if sum(part is ... for part in parts) > 1:
        return

    def f(x, i):
        index = tuple(i if isinstance(part, str) else part for part in parts)
        changed = np.sin(x)
        changed[index] = x[index] ** 2
        return np.concatenate(
            [changed.ravel(), x[index].ravel() * x[index].shape[0] if x[index].ndim else x[index][None]]
        )

    for way in (lambda over: over(pulled(f, (0,)), (axis, 0)), lambda over: pulled(over(f, (axis, 0)), (0,))):
        assert_same(way(mg.vmap)(x, i), way(looped)(x, i))
    assert_same(mg.vmap(f, (axis, 0))(x, i), looped(f, (axis, 0))(x, i))


LAYERS = {
    "Linear": (lambda: nn.Sequential(nn.Linear(3, 500), nn.ReLU(), nn.Linear(500, 2), nn.GELU()), (3,)),
    "Conv2d": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 2, padding=1, groups=2), nn.MaxPool2d(2), nn.AvgPool2d(1)),
        (1, 2, 4, 4),
    ),
    "Conv1d": (lambda: nn.Conv1d(2, 3, 2, stride=2, dilation=2), (2, 2, 7)),
    "norms": (lambda: nn.Sequential(nn.LayerNorm(3), nn.BatchNorm1d(3), nn.ELU(), nn.LogSoftmax()).eval(), (2, 3)),
    "GRUCell": (lambda: nn.GRUCell(3, 2), (2, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_module_and_each_of_its_weights_can_be_mapped(name, no_loop):
    build, shape = LAYERS[name]
    model, x = build(), normal(3, *shape).astype(np.float32)
    parameters = list(model.parameters())
    results = [over(model)(x) for over in (mg.vmap, looped)]
    assert_same(*results)
    for found, expected in zip(*[mg.autograd.grad((out**2).sum(), parameters) for out in results]):
        assert_same(found, expected)
    for key, parameter in model.named_parameters():
        gradient = mg.grad(lambda w, x, key=key: (nn.functional_call(model, {key: w}, x) ** 2).sum())
        ensemble = np.stack([parameter.numpy() * scale for scale in (1, -2, 3)])
        for axes, args in (((None, 0), (ensemble[1], x)), ((0, None), (ensemble, x[0]))):
            assert_same(mg.vmap(gradient, axes)(*args), looped(gradient, axes)(*args))


def test_labels_and_embeddings_differ_by_example_and_are_checked(no_loop):
    table, labels = nn.Embedding(5, 3, padding_idx=0), np.array([[0, 1], [2, 2], [1, 0]])
    loss = lambda i: F.cross_entropy(table(i), i)
    assert_same(*[mg.autograd.grad(over(loss)(labels).sum(), table.weight)[0] for over in (mg.vmap, looped)])
    with pytest.raises(DataError, match="label 3"):
        mg.vmap(loss)(labels + 2)
    with pytest.raises(DataError, match="index 5"):
        mg.vmap(loss)(labels + 3)


@pytest.mark.parametrize("axes", list(itertools.product([(0, 0), (0, None), (None, 1)], repeat=2)))
def test_vmaps_nest_with_grads_between_them(axes):
    f = lambda a, b: np.tanh(a.sum() * b).sum() * np.sin(a).sum()
    a, b = normal(3, 3, 3), normal(3, 3, 3, seed=1)
    for way in (
        lambda over: over(over(f, axes[0]), axes[1]),
        lambda over: over(pulled(over(f, axes[0]), (0, 1)), axes[1]),
        lambda over: pulled(pulled(over(over(f, axes[0]), axes[1]), (0, 1)), (0, 1)),
        lambda over: mg.hessian(weighed(over(over(f, axes[0]), axes[1]))),
    ):
        assert_same(way(mg.vmap)(a, b), way(looped)(a, b))


def test_an_inner_function_can_use_the_outer_example():
    x = normal(4, 2)
    distances = mg.vmap(lambda a: mg.vmap(lambda b: mg.vmap(lambda c: np.sum((a - b) * c))(x))(x))(x)
    assert_same(distances, np.einsum("ijd,kd->ijk", x[:, None] - x, x))


def test_trees_and_axes():
    data = {"x": normal(2, 4), "pair": (normal(4), [1.0, 2, 3, 4])}
    f = lambda d, k: {"scaled": d["x"] * d["pair"][1], "rest": (k * 2, None, 1.5)}
    out = mg.vmap(f, ({"x": 1, "pair": 0}, None), {"scaled": -1, "rest": (None, None, 0)})(data, np.ones(3))
    assert_same(out["scaled"], data["x"] * [1, 2, 3, 4])
    assert [np.shape(each) for each in out["rest"]] == [(3,), (), (4,)] and type(out["scaled"]) is np.ndarray
    assert mg.vmap(np.sum)(np.zeros((0, 3))).shape == (0,)
    assert type(mg.vmap(np.sum)(Tensor([1.0]))) is Tensor


def test_a_users_op_needs_no_work():
    opaque = make(lambda x: np.array([float(v) ** 3 for v in x]), lambda g, out, x: g * 3 * np.asarray(x) ** 2)
    erf = make(lambda x: scipy.special.erf(x), lambda g, out, x: g * np.exp(-x * x) * 2 / np.pi**0.5)
    scales_gradient = make(lambda w, x: w, lambda g, out, w, x: g * x, None)

    def through_a_view(x):
        doubled = 2 * x
        first = doubled[:1]
        first += 1
        return doubled

    aliasing = make(through_a_view, lambda g, out, x: 2 * g)
    f = lambda w, x: opaque(w * x) + erf(x) * scales_gradient(w, x) * aliasing(x)
    for way in (lambda over: pulled(over(f, (None, 0)), (0, 1)), lambda over: over(pulled(f, (0, 1)), (None, 0))):
        assert_same(way(mg.vmap)(normal(3), normal(4, 3)), way(looped)(normal(3), normal(4, 3)))
    assert_same(mg.vmap(np.linalg.eigvalsh)(normal(2, 3, 3)), np.linalg.eigvalsh(normal(2, 3, 3)))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(np.ones(40)),
        lambda x: mg.generator().normal(x, np.ones(40)),
        lambda x: mg.generator().permutation(40),
        lambda x: make(lambda x: np.asarray(x) + mg.generator().random(40), None)(x),
    ],
    ids=["dropout", "normal", "permutation", "in an opaque op"],
)
def test_each_example_draws_its_own_numbers(draw):
    rows = mg.vmap(lambda row: mg.vmap(draw)(row))(np.zeros((2, 3))).reshape(6, 40).tolist()
    assert len(set(map(tuple, rows))) == 6


def test_a_write_to_shared_state_raises_and_changes_nothing():
    norm, total, w = nn.BatchNorm1d(2), Tensor([0.0]), nn.Parameter([1.0])
    before, x = norm.state_dict(), normal(3, 4, 2)
    w.grad = [1.0]
    writes = [
        norm,
        lambda x: total.__iadd__(1),
        lambda x: total[:1].__iadd__(x.sum()),
        lambda x: (w * x).sum().backward(),
    ]
    for write in [*writes, lambda x: optim.SGD([w], lr=1).step()]:
        with pytest.raises(SharedWriteError):
            mg.vmap(write)(x)
    for key, values in norm.state_dict().items():
        assert_array_equal(values, before[key])
    assert (total.tolist(), w.tolist(), w.grad.tolist()) == ([0], [1], [1])


def test_a_function_may_write_to_its_own_tensors():
    def f(x):
        own = Tensor(np.zeros(3))
        own[1:] = x
        x[x < 0] = 0
        return own + x.sum()

    x = normal(4, 2)
    assert_same(mg.vmap(f)(x), looped(lambda x: f(Tensor(x)))(normal(4, 2)))
    assert_array_equal(x, normal(4, 2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: mg.vmap(lambda v: v if v[0] > 0 else -v)(x), "np.where"),
        (lambda x: mg.vmap(lambda v: v[v > 0])(x), "np.where"),
        (lambda x: mg.vmap(lambda v: v.sum().item())(x), "read it outside"),
        (lambda x: mg.vmap(np.add)(x, x.T), r"3 in args\[0\], 2 in args\[1\]"),
        (lambda x: mg.vmap(np.add, (0,))(x, x), "one for each"),
        (lambda x: mg.vmap(np.sin, 2)(x), "no axis 2"),
        (lambda x: mg.vmap(np.sin, None)(x), "nothing to map"),
        (lambda x: mg.vmap(np.sin, 0, None)(x), "differs between"),
        (lambda x: mg.vmap(lambda a, b: a)(x, b=x), "by position"),
        (lambda x: mg.vmap(mg.grad(lambda v: np.sqrt(v * 0).sum()))(x), "rule of multiply"),
        (lambda x: mg.vmap(np.log)(Tensor(-abs(x), requires_grad=True)).sum().backward(), "was log"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mistake_is_named(call, words):
    with pytest.raises(MinigradError, match=words):
        call(normal(3, 2))


def test_a_large_jacobian_is_taken_in_chunks(monkeypatch):
    sizes, begin = [], batched.Level.__init__
    monkeypatch.setattr(batched.Level, "__init__", lambda self, size: (sizes.append(size), begin(self, size))[1])
    weights, x = normal(5000, 300), normal(300)
    found = mg.jacobian(lambda x: weights.T @ np.tanh(weights @ x))(x)
    assert_same(found, (weights.T / np.cosh(weights @ x) ** 2) @ weights)
    assert sum(sizes) == 300 and max(sizes) * 5000 < 10**6


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mg.compile(f, backend="numpy")], ids=["eager", "compiled"])
def test_a_write_through_views_that_each_example_chose(wrap):
    def f(x, i):
        x[i].ravel()[1:3] = 0
        return x

    expected = np.ones((2, 3, 2, 2))
    expected[[0, 1], [2, 0]] = np.eye(2)
    assert_array_equal(wrap(mg.vmap(f))(np.ones((2, 3, 2, 2)), np.array([2, 0])), expected)


def test_an_ensemble_with_batch_norm_leaves_the_model_as_it_was():
    model, x = nn.BatchNorm1d(2), normal(3, 4, 2).astype(np.float32)
    before = model.state_dict()
    states = {key: np.stack([values + k for k in range(3)]) for key, values in before.items()}
    found = mg.vmap(lambda state, x: nn.functional_call(model, state, x))(states, x)
    for key, values in model.state_dict().items():
        assert_array_equal(values, before[key], strict=True)
    assert_same(found[0], model(x[0]))


@pytest.mark.parametrize("taps", [32, 33])
def test_a_convolution_with_a_long_kernel(taps):
    for mode in ("full", "same", "valid"):
        f, args = lambda a, v, mode=mode: np.convolve(a, v, mode), (normal(2, 40), normal(2, taps))
        assert_same(mg.vmap(f)(*args), looped(f)(*args))


@pytest.mark.parametrize("transform", [np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft])
def test_a_fourier_transform_keeps_its_settings(transform, no_loop):
    f = lambda x: transform(x, 5, 0, "ortho")
    assert_same(mg.vmap(f)(normal(2, 4, 3)), looped(f)(normal(2, 4, 3)))


RNG = np.random.default_rng(0)
SETTINGS = types.ModuleType("settings")
SETTINGS.rng = np.random.RandomState(0)


class Noisy(nn.Module):
    def __init__(self, rng):
        self.sources = {"rng": rng}

    def forward(self, x):
        return x + self.sources["rng"].random() if self.training else x


class Drawn:
    def __init__(self):
        self.number = np.random.normal()

    def fresh(self):
        return np.random.default_rng().normal()

    def unchanged(self, x):
        return self.Generator * x


def holding(thing, use):
    return lambda x: x + use(thing)


@pytest.mark.parametrize(
    "build",
    [
        lambda: holding(mg.generator(), lambda rng: rng.normal()),
        lambda: holding(mg.generator(), lambda rng: rng.normal() + 0 * F.dropout(1.0)),
        lambda: holding(random.Random(0).random, lambda draw: draw()),
        lambda: holding(random.SystemRandom(), lambda rng: rng.random()),
        lambda: holding(itertools.count(), next),
        lambda: lambda x: x + np.random.rand(),
        lambda: lambda x: x + random.random(),
        lambda: lambda x: x + scipy.stats.norm.rvs(),
        lambda: lambda x: x + RNG.normal(),
        lambda: lambda x: x + SETTINGS.rng.rand(),
        lambda: lambda x: x + np.random.default_rng().normal(),
        lambda: holding(np.random.default_rng, lambda make: make().normal()),
        lambda: holding(functools.cache(lambda: np.random.default_rng(0)), lambda get: get().normal()),
        lambda: holding(scipy.stats.qmc.Halton(1), lambda points: points.random(1)[0, 0]),
        lambda: lambda x: x + Drawn().number,
        lambda: lambda x: x + Drawn.__new__(Drawn).fresh(),
        lambda: lambda x: x + getattr(Drawn.__new__(Drawn), "".join("fresh"))(),
        lambda: nn.Sequential(Noisy(np.random.default_rng(0))),
        lambda: make(lambda x: x + RNG.normal(), lambda g, out, x: g),
    ],
)
def test_any_generator_gives_each_example_its_own_number(build):
    assert len(set(mg.vmap(build())(np.zeros(3)).tolist())) == 3
    assert len(set(mg.vmap(mg.vmap(build()))(np.zeros((2, 3))).ravel().tolist())) == 6


def test_the_loop_that_a_generator_needs_takes_trees_axes_and_gradients():
    def f(d, rng):
        return {"noisy": d["x"] ** 2 + rng.random(), "shared": d["w"] * 2}

    mapped = mg.vmap(f, ({"x": 1, "w": None}, None), {"noisy": 1, "shared": None})
    x = normal(2, 3)
    out = mapped({"x": x, "w": np.ones(2)}, RNG)
    assert len(set(np.round(out["noisy"] - x**2, 9).ravel())) == 3 and out["shared"].tolist() == [2, 2]
    assert_same(mg.grad(lambda x: mapped({"x": x, "w": np.ones(2)}, RNG)["noisy"].sum())(x), 2 * x)


@pytest.mark.parametrize("source", [mg.generator, np.random.default_rng, random.Random])
def test_a_generator_that_is_held_but_not_used_does_no_harm(source):
    layer, calls = Noisy(source()).eval(), []
    rows = mg.vmap(mg.vmap(lambda x: calls.append(1) or F.dropout(layer(x))))(np.ones((2, 3, 40)))
    assert len(calls) == 1 and len(set(map(tuple, rows.reshape(6, 40)))) == 6


def test_a_method_or_a_long_list_that_is_not_used_does_no_harm():
    thing, calls = Drawn(), []
    thing.Generator, thing.records = 1.0, [iter(())] * 2000
    assert mg.vmap(lambda x: calls.append(1) or thing.unchanged(x))(np.ones(2)).tolist() == [1, 1] and len(calls) == 1


def with_jitter(k):
    try:
        return np.linalg.cholesky(k)
    except np.linalg.LinAlgError:
        return np.linalg.cholesky(k + 0.1 * np.eye(2))


def with_a_default(k):
    try:
        return k * float(k[0, 1])
    except Exception:
        return k


def with_a_valid_label(k):
    try:
        return F.cross_entropy(k[0], 2 * k[0, 1])
    except DataError:
        return k.sum()


@pytest.mark.parametrize("f", [with_jitter, with_a_default, with_a_valid_label])
def test_an_error_that_the_function_catches_affects_only_its_own_example(f):
    ks, by_hand = np.stack([np.eye(2), np.ones((2, 2))]), looped(lambda k: f(Tensor(k)))
    assert_same(mg.vmap(f)(ks), by_hand(ks))
    assert_same(mg.vmap(mg.vmap(f))(np.stack([ks, ks[::-1]]))[1], by_hand(ks[::-1]))
    with pytest.raises(CompileError) if f is with_a_default else contextlib.nullcontext():
        assert_same(mg.compile(mg.vmap(f), backend="numpy")(ks), by_hand(ks))


def test_a_number_in_a_tensor_is_no_key_but_a_weight_is():
    with pytest.raises(MinigradError, match="np.where"):
        mg.vmap(lambda day: day in {0, 3})(np.arange(6))
    keys = [nn.Parameter(1.0, requires_grad=False), nn.Buffer(1.0), leaf := Tensor(1.0, True), leaf * 1, Tensor([1, 2])]
    names = {key: position for position, key in enumerate(keys)}
    leaf.requires_grad = False
    assert [names[key] for key in keys] == list(range(5))


def test_a_function_that_catches_an_error_may_write_to_its_own_tensors():
    def f(k):
        k[0, 0] = 1
        return with_jitter(k)

    matrices = np.stack([np.eye(2), np.ones((2, 2))])
    assert_same(mg.vmap(f)(matrices), np.stack([with_jitter(k) for k in matrices]))


def test_a_write_through_a_chosen_view_needs_no_loop():
    calls = []
    mg.vmap(lambda x, i: calls.append(x[i].ravel().__setitem__(0, 0)) or x)(np.ones((2, 3, 2, 2)), np.array([2, 0]))
    assert len(calls) == 1
