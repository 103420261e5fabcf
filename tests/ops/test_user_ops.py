"""Ops that users declare."""

import math
import sys

import numpy as np
import pytest
from checking import gradient, leaf
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.errors import DTypeError, GraphError, ShapeError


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
        with pytest.raises(DTypeError, match="one array"):
            mg.op(lambda x: (x, x))(leaf(1))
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
