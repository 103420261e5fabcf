"""Ops that users declare."""

import functools
import math
import sys

import numpy as np
import pytest
from checking import gradient, leaf
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.errors import DTypeError, GraphError, ShapeError
from minigrad.testing import check_gradients, strategies


class TestUserOps:
    def test_settings_and_higher_derivatives(self):
        @mg.op
        def softplus(x, *, beta=1.0):
            return np.logaddexp(0, beta * x) / beta

        softplus.defvjp(lambda g, out, x, *, beta=1.0: -g * np.expm1(-beta * out))
        assert_allclose(softplus([0.0]), [math.log(2)])
        assert_allclose(mg.grad(mg.grad(lambda x: softplus(x, beta=3)))(0.0), 3 / 4)

    def test_only_a_declared_op_is_summed_over_broadcast_axes(self):
        declared, undeclared = mg.op(broadcasts=True)(lambda a, b: a + b), mg.op(lambda a, b: a + b)
        for each in (declared, undeclared):
            each.defvjp(lambda g, out, a, b: g, None)
        assert gradient(lambda x: declared(x, np.ones((3, 2))).sum(), [1, 1]) == [3, 3]
        with pytest.raises(ShapeError, match="broadcasts=True"):
            gradient(lambda x: undeclared(x, np.ones((3, 2))).sum(), [1, 1])

    @pytest.mark.parametrize("read", [np.asarray, lambda x: x.item(), lambda x: x.tolist()])
    def test_a_rule_that_cannot_run_on_tensors_raises(self, read):
        square = mg.op(lambda x: x * x)
        square.defvjp(lambda g, out, x: 2 * g * read(x))
        assert mg.grad(square)(3.0) == 6
        with pytest.raises(GraphError):
            mg.grad(mg.grad(square))(3.0)

    def test_mistakes_in_declaring_one(self):
        with pytest.raises(GraphError, match="defvjp"):
            gradient(mg.op(lambda x: x), 1)
        with pytest.raises(TypeError, match="one rule or None per input"):
            mg.op(lambda a, b: a).defvjp(None)
        with pytest.raises(TypeError, match="by position"):
            mg.op(lambda x: x)(x=leaf(1))
        with pytest.raises(DTypeError, match="an array or a tuple"):
            mg.op(lambda x: [x, x])(leaf(1))
        with pytest.raises(GraphError, match="as a setting"):
            mg.op(lambda x, *, scale: x * scale)(leaf(1), scale=leaf(2))

    def test_a_buffer_that_an_op_reuses_does_not_change_earlier_results(self):
        buffer = np.zeros(2)
        double = mg.op(lambda x: np.multiply(x, 2, out=buffer))
        double.defvjp(lambda g, out, x: np.multiply(g, 2, out=buffer))
        x = leaf([1, 2])
        first = double(x)
        first.sum().backward()
        double(leaf([5, 5]))
        assert first.tolist() == [2, 4] and x.grad.tolist() == [2, 2]

    def test_a_failing_rule_writes_no_gradient(self):
        broken = mg.op(lambda x: x)
        broken.defvjp(lambda g, out, x: sys.no_such_thing)
        a, b = leaf(1), leaf(1)
        with pytest.raises(AttributeError):
            (broken(a) + b).backward()
        assert a.grad is None and b.grad is None


@pytest.mark.parametrize("size", [16, 17])
def test_an_op_that_saves_no_values_still_sees_their_shapes(size):
    total = mg.op(saves=False)(lambda x: x.sum())
    total.defvjp(lambda g, out, x: g * np.ones(x.shape))
    assert gradient(lambda x: total(2 * x), np.ones(size)) == [2] * size


def polar(rule=None):
    @mg.op
    def polar(x, y):
        return np.hypot(x, y), np.arctan2(y, x), x > 0

    right = lambda g, out, x, y: (g[0] * x - g[1] * y / out[0]) / out[0]
    polar.defvjp(rule or right, lambda g, out, x, y: (g[0] * y + g[1] * x / out[0]) / out[0])
    return polar


class TestSeveralOutputs:
    def test_each_is_a_tensor_and_an_unused_one_has_a_gradient_of_zeros(self):
        x = leaf(3)
        radius, angle, is_right = polar()(x, 4.0)
        assert (radius.item(), angle.requires_grad, is_right.requires_grad) == (5, True, False)
        radius.backward()
        assert x.grad.item() == 0.6 and type(polar()(3.0, 4.0)) is tuple

    def test_the_checker_passes_right_rules_and_finds_one_that_forgets_an_output(self):
        away_from_0 = strategies.arrays((2,), low=0.5)
        check_gradients(polar(), away_from_0, order=2, examples=20)
        with pytest.raises(AssertionError, match="wrong"):
            check_gradients(polar(lambda g, out, x, y: g[0] * x / out[0]), away_from_0)

    @pytest.mark.parametrize("wrap", [lambda f: f, mg.compile], ids=["eager", "compiled"])
    def test_under_every_transform(self, wrap):
        def results(to_polar):
            spiral = lambda x, y: np.sum(np.multiply(*to_polar(x, y)[:2]))
            walk = lambda x, ys: mg.scan(lambda x, y: (spiral(x, y) + 1, None), x, ys)[0]
            shared = lambda x, ys: mg.vmap(spiral, (None, 0))(x, ys).sum()
            each = mg.vmap(mg.grad(spiral), (None, 0))
            tangent = lambda x, ys: mg.jvp(walk, (x, ys), (x, ys))[1]
            ways = (mg.grad(walk), mg.hessian(walk), mg.grad(shared), each, tangent)
            return np.concatenate([wrap(f)(np.array(0.7), np.array([0.4, 1.5, -2])) for f in ways], axis=None)

        assert_allclose(results(polar()), results(lambda x, y: (np.hypot(x, y), np.arctan2(y, x))), rtol=1e-12)


@pytest.mark.parametrize("ours", [mg.ops.relu, mg.nn.functional.relu, mg.ops.relu.forward])
def test_an_op_that_takes_the_name_of_one_of_ours_is_guarded_all_the_same(ours):
    @functools.wraps(ours)
    def doubled(x):
        x *= 2
        return x

    w = leaf([1.0])
    for function in (doubled, mg.no_grad()(doubled)):
        with pytest.raises(ValueError, match="read-only"):
            mg.op(function)(w)
    assert w.tolist() == [1]


def test_the_array_inside_a_tensor_cannot_be_written_to():
    w = leaf([1.0])
    with pytest.raises(ValueError, match="read-only"):
        mg.ops.plain(w)[0] = 2
