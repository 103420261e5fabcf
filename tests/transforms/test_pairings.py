"""Every pairing of transforms, eager and compiled, against the same pairing built from grad and plain loops."""

import itertools
from collections import namedtuple

import numpy as np
import pytest
import scipy.optimize
from checking import make
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.errors import GraphError, KinkError, MinigradError, NonFiniteError

V = np.array([0.3, -0.7])


def rows(f):
    return lambda x: np.stack([mg.grad(lambda x, i=i: f(x)[i])(x) for i in range(2)])


def plain_scan(f, x):
    carry, ys = x, []
    for each in np.stack([x, V * x, x * x]):
        carry = np.tanh(f(carry) * x + each)
        ys.append(carry * each)
    return carry + sum(ys)


def scanned(f, x):
    def step(carry, each):
        carry = np.tanh(f(carry) * x + each)
        return carry, carry * each

    carry, ys = mg.scan(step, x, np.stack([x, V * x, x * x]))
    return carry + ys.sum(0)


# Each turns a function of two numbers into another: by the transform, and by its definition.
TRANSFORMS = {
    "grad": (lambda f: mg.grad(lambda x: f(x) @ V), lambda f: lambda x: V @ rows(f)(x)),
    "vjp": (lambda f: lambda x: mg.vjp(f, x)[1](x * V)[0], lambda f: lambda x: (x * V) @ rows(f)(x)),
    "jvp": (lambda f: lambda x: mg.jvp(f, (x,), (x * V,))[1], lambda f: lambda x: rows(f)(x) @ (x * V)),
    "jacobian": (
        lambda f: lambda x: mg.jacobian(f)(x) @ V,
        lambda f: lambda x: rows(f)(x) @ V,
    ),
    "vmap": (
        lambda f: lambda x: V @ mg.vmap(lambda row: f(row) * x)(np.stack([x, x * V])),
        lambda f: lambda x: V @ np.stack([f(x) * x, f(x * V) * x]),
    ),
    "scan": (lambda f: lambda x: scanned(f, x), lambda f: lambda x: plain_scan(f, x)),
}


def base(x):
    return np.sin(x * x[::-1]) + np.exp(x) * x.sum()


def check_nesting(names, backend="numpy"):
    ours = definition = base
    for name in names:
        ours, definition = TRANSFORMS[name][0](ours), TRANSFORMS[name][1](definition)
    compiled = mg.compile(ours, backend=backend)
    for x in (np.array([0.4, -0.2]), np.array([-0.5, 0.9])):
        expected = definition(x)
        assert_allclose(ours(x), expected, 1e-9, strict=True)
        assert_allclose(compiled(x), expected, 1e-9, strict=True)
    assert (compiled.traces, compiled.eager_calls) == (1, 0)
    assert str(compiled).count("def Step") + str(compiled).count("def c") >= names.count("scan")


@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=2)), ids="-".join)
def test_two_transforms(names):
    check_nesting(names)


@pytest.mark.sweep
@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=3)), ids="-".join)
def test_three_transforms(names):
    check_nesting(names)


@pytest.mark.sweep
@pytest.mark.parametrize("names", [("scan", "grad"), ("grad", "vmap"), ("scan", "vmap", "jacobian")], ids="-".join)
def test_with_kernels(names):
    check_nesting(names, "llvm")


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::minigrad.errors.BroadcastWarning")
@settings(max_examples=settings().max_examples // 5)
@given(st.data())
def test_every_op_under_jvp_and_in_a_compiled_scan(name, data):
    function, strategy = CASES[name]
    args = data.draw(strategy)
    first = next(i for i, x in enumerate(args) if isinstance(x, np.ndarray) and x.dtype.kind == "f")
    x, f = args[first], lambda x: function(*args[:first], x, *args[first + 1 :])
    tangent = np.cos(np.arange(x.size)).reshape(x.shape)
    through_a_loop = mg.value_and_grad(lambda xs: sum(np.sum(np.sin(f(x))) for x in xs))
    through_scan = mg.value_and_grad(lambda xs: mg.scan(lambda c, x: (c + np.sum(np.sin(f(x))), None), 0.0, xs)[0])
    try:
        out = mg.autograd.as_tensor(f(Tensor(x)))
        jacobian = np.array([mg.grad(lambda x, i=i: f(x)[i])(x) for i in np.ndindex(out.shape)])
        expected = through_a_loop(xs := np.stack([x, np.flip(x), x / 2]))
    except (ValueError, IndexError, NonFiniteError, KinkError):
        return
    if np.isfinite(jacobian).all() and np.isfinite(out.numpy()).all():
        jacobian, floor = jacobian.reshape(out.size, x.size), 1e-9 * np.max(abs(jacobian), initial=1)
        assert_allclose(mg.jvp(f, (x,), (tangent,))[1].ravel(), jacobian @ tangent.ravel(), 1e-9, floor)
        assert_allclose(mg.jacobian(f)(x).reshape(jacobian.shape), jacobian, 1e-9, floor)
    for found, wanted in zip(through_scan(xs), expected):
        assert_allclose(found, wanted, 1e-9, 1e-9 * np.max(abs(wanted), initial=1, where=np.isfinite(wanted)))
    if "mask" not in name:
        for found, wanted in zip(mg.compile(through_scan, backend="numpy")(xs), expected):
            assert_allclose(found, wanted, 1e-9, 1e-9 * np.max(abs(wanted), initial=1, where=np.isfinite(wanted)))


Point = namedtuple("Point", "x y")


def test_trees_go_in_and_come_out():
    params = {"point": Point(2.0, np.array([1.0, 3.0])), "layers": [np.ones(1), None]}
    f = lambda p: {"a": p["point"].x * p["point"].y, "b": (p["layers"][0] ** 2, 7.0)}
    out, pullback = mg.vjp(f, params)
    (g,) = pullback({"b": ([5.0], 1.0), "a": [1.0, 10.0]})
    assert (g["point"].x, g["point"].y.tolist(), g["layers"][0].tolist(), g["layers"][1]) == (31, [2, 20], [10], None)
    assert type(g["point"]) is Point and out["b"][1] == 7
    tangent = mg.jvp(f, (params,), (params,))[1]
    assert (tangent["a"].tolist(), tangent["b"][0].tolist(), tangent["b"][1]) == ([4, 12], [2], 0)
    assert mg.jacobian(f)(params)["a"]["point"].y.tolist() == [[2, 0], [0, 2]]
    assert mg.hessian(lambda p: p["u"] ** 2 * p["v"])({"u": 3.0, "v": 5.0}) == {
        "u": {"u": 10, "v": 6},
        "v": {"u": 6, "v": 0},
    }
    with pytest.raises(MinigradError, match=r"\['a'\] must be an array of shape \(2,\)"):
        pullback({"a": 1.0, "b": ([5.0], 1.0)})


def test_has_aux():
    f = lambda x: (np.sum(x**2), {"double": 2 * x, "note": "text"})
    g, aux = mg.grad(f, has_aux=True)([1.0, 2.0])
    assert (g.tolist(), aux["double"].tolist(), aux["note"], type(aux["double"])) == (
        [2, 4],
        [2, 4],
        "text",
        np.ndarray,
    )
    (value, aux), g = mg.value_and_grad(f, has_aux=True)(3.0)
    assert (value, aux["double"], g) == (9, 6, 6)
    assert mg.grad(lambda x: mg.grad(f, has_aux=True)(x)[1]["double"])(1.0) == 2
    with pytest.raises(MinigradError, match="must return a pair"):
        mg.grad(np.sum, has_aux=True)([1.0, 2.0])


def test_flatten_takes_a_tree_to_scipy_and_back():
    vector, unflatten = mg.flatten({"w": np.zeros((2, 1)), "rest": (0, None, np.zeros(1, np.float32))})
    loss = lambda p: np.sum((p["w"] - [[1], [2]]) ** 2) + (p["rest"][0] - 3) ** 2 + np.sum((p["rest"][2] - 4) ** 2)
    best = unflatten(scipy.optimize.minimize(mg.value_and_grad(lambda v: loss(unflatten(v))), vector, jac=True).x)
    assert_allclose(mg.flatten(best)[0], [1, 2, 3, 4], 1e-4)
    assert best["rest"][1] is None and best["rest"][2].dtype == np.float32
    with pytest.raises(MinigradError, match="4 numbers"):
        unflatten(np.zeros(5))


def test_jvp_refuses_a_rule_that_is_not_linear_or_does_not_take_tensors():
    clipped = make(lambda x: x * 1, lambda g, out, x: np.clip(g, -2, 2))
    opaque = make(lambda x: x * 1, lambda g, out, x: np.asarray(g))
    in_a_scan = lambda x: mg.scan(lambda c, _: (clipped(c), None), x, length=3)[0]
    for f in (clipped, opaque, in_a_scan):
        push = lambda x, f=f: mg.jvp(f, (x,), (x,))
        for call in (push, mg.compile(push, backend="numpy")):
            with pytest.raises(GraphError):
                call(V)
    assert_array_equal(mg.jvp(make(np.square, lambda g, out, x: 2 * g * x), (V,), (V,))[1], 2 * V * V)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mg.compile(f, backend="numpy")], ids=["eager", "compiled"])
def test_functional_call_reaches_the_weights_and_changes_nothing(wrap):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh()), np.float32([[1, 2], [0, -1], [3, 1]])
    before, weights = model.state_dict(), {name: p.numpy() + 1 for name, p in model.named_parameters()}
    found = wrap(mg.grad(lambda weights, x: np.sum(nn.functional_call(model, weights, x) ** 3)))(weights, x)
    for name, values in model.state_dict().items():
        assert_array_equal(values, before[name])
    assert all(p.grad is None and p.is_leaf and p.requires_grad for p in model.parameters())
    model.load_state_dict(before | weights)
    np.sum(model(x) ** 3).backward()
    for name, parameter in model.named_parameters():
        assert_allclose(found[name], parameter.grad.numpy(), 1e-5, 1e-5, strict=True)
    for state, words in (({"weight": 1}, "has no 'weight'"), ({"0.bias": [1.0]}, r"shape \(3,\)")):
        with pytest.raises(MinigradError, match=words):
            nn.functional_call(model, state, x)


def test_a_float_that_is_differentiated_is_data_to_the_compiler():
    def f(p, pair, power):
        return (p["a"] * pair[0] + pair[1]) ** power if power > 1 else p["a"]

    compiled = mg.compile(lambda *args: mg.grad(f, (0, 1))(*args), backend="numpy")
    for a in np.linspace(1, 2, 40).tolist():
        by_p, by_pair = compiled({"a": a}, (a + 1, a + 2), 2.5)
        slope = 2.5 * (a * (a + 1) + a + 2) ** 1.5
        assert_allclose([by_p["a"], *by_pair], [slope * (a + 1), slope * a, slope])
    assert (compiled.traces, compiled.eager_calls) == (1, 0)
