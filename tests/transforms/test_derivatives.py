"""grad, value_and_grad, jacobian and hessian."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.errors import GraphError, ShapeError

f32 = np.float32


class TestTransforms:
    def test_arrays_in_and_arrays_out(self):
        value, (for_a, for_b) = mg.value_and_grad(lambda a, b, *, c: np.sum(a * b) * c, (0, -1))([1, 2], f32(3), c=2)
        assert value == 18 and not isinstance(value, Tensor)
        assert_array_equal(for_a, np.array([6.0, 6]), strict=True)
        assert for_b == 6 and for_b.dtype == f32 and for_a.flags.writeable

    def test_nested_transforms_keep_their_variables_apart(self):
        assert mg.grad(lambda x: x * mg.grad(lambda y: x + y)(x))(1.0) == 1
        assert mg.grad(lambda x: x * mg.grad(lambda y: x * y)(2.0))(3.0) == 6

    def test_a_tensor_argument_keeps_the_result_in_the_graph(self):
        w = nn.Parameter(3.0)
        mg.grad(lambda x: w * x * x)(Tensor(2.0)).backward()
        assert w.grad.item() == 4

    def test_they_work_under_no_grad_and_touch_no_grad_attribute(self):
        w = nn.Parameter(3.0)
        with mg.no_grad():
            assert mg.grad(lambda x: w * x)(1.0) == 3 and w.grad is None

    def test_a_constant_has_zero_derivatives_and_a_vector_has_no_grad(self):
        assert mg.hessian(lambda x: 3.0)([1, 2]).tolist() == [[0, 0], [0, 0]]
        with pytest.raises(ShapeError, match="jacobian"):
            mg.grad(lambda x: x)([1, 2])

    def test_unpacking_and_list_results(self):
        def f(params):
            a, b = params
            return [a * b, a + 1, 7]

        assert mg.jacobian(f)([2, 3]).tolist() == [[3, 2], [1, 0], [0, 0]]

    def test_hessian_blocks(self):
        assert mg.hessian(lambda x, y: x**2 * y**3, (0, 1))(1.0, 2.0) == ((16, 24), (24, 12))

    def test_newton_on_the_rosenbrock_function(self):
        def rosenbrock(x):
            return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

        start = np.array([1.3, 0.7, 0.8, 1.9])
        assert_allclose(mg.hessian(rosenbrock)(start), scipy.optimize.rosen_hess(start))
        options = {"jac": True, "hess": mg.hessian(rosenbrock), "method": "trust-exact", "tol": 1e-10}
        assert_allclose(scipy.optimize.minimize(mg.value_and_grad(rosenbrock), start, **options).x, 1, rtol=1e-8)

    def test_a_tall_jacobian_goes_by_columns(self):
        passes, t = [], np.linspace(0, 1, 2000)
        counted = mg.op(lambda x: x + 0)
        counted.defvjp(lambda g, out, x: passes.append(1) or counted(g))
        found = mg.jacobian(lambda p: counted(p[0] * np.exp(p[1] * t)))([2.0, -1.0])
        assert_allclose(found, np.column_stack([np.exp(-t), 2 * t * np.exp(-t)]))
        assert len(passes) == 3  # One to record, one for all the parameters, and one to check a user's rule.

    @pytest.mark.parametrize(
        "same", [np.asarray, lambda g: np.array(g.tolist()), lambda g: np.clip(g / 2, -0.5, 0.5) ** 3 * 8]
    )
    def test_a_tall_jacobian_is_right_when_a_rule_cannot_be_differentiated(self, same):
        double = mg.op(lambda x: 2 * x)
        double.defvjp(lambda g, out, x: 2 * same(g))
        assert mg.jacobian(lambda p: double(p * [1, 2, 3]))(1.0).tolist() == [2, 4, 6]


def test_a_result_that_depends_on_a_captured_parameter_keeps_its_graph():
    w = nn.Parameter(2.0)
    slope = mg.grad(lambda x: w * x**2)
    (slope(3.0) ** 2 + w).backward()
    assert w.grad.item() == 145
    with mg.no_grad():
        assert slope(3.0) == 12 and not isinstance(slope(3.0), Tensor)
    with pytest.raises(GraphError, match="SciPy.*no_grad"):
        scipy.optimize.minimize(mg.value_and_grad(lambda x: np.sum(w * x**2)), [1.0], jac=True)


def test_so_does_one_that_depends_on_a_parameter_made_on_first_use():
    made = []
    mg.grad(lambda x: made.append(nn.Parameter(2.0)) or made[0] * x**2)(3.0).backward()
    assert made[0].grad.item() == 6


def test_a_graph_that_begins_and_ends_inside_the_function_leaves_the_result_an_array():
    def f(x):
        t = Tensor(1.0, requires_grad=True)
        return mg.autograd.grad(x * t**2, t, create_graph=True)[0] + mg.grad(lambda y: x * y)(1.0)

    assert mg.grad(f)(1.0) == 3 and not isinstance(mg.grad(f)(1.0), Tensor)


def test_a_physics_loss_built_on_grad_trains():
    rate = nn.Parameter(0.0)
    optimizer = optim.SGD([rate], lr=0.2)
    for _ in range(60):
        optimizer.zero_grad()
        ((mg.grad(lambda t: rate * t)(1.0) - 2) ** 2).backward()
        optimizer.step()
    assert rate.item() == pytest.approx(2)


def test_a_list_of_arrays_stays_a_list_and_a_list_of_numbers_is_one_array():
    f = lambda arrays: sum((w**2).sum() for w in arrays + [np.ones(2)])  # noqa: RUF005
    value, gradient = mg.value_and_grad(f)([np.ones(2)] * 2)
    assert value == 6 and type(gradient) is list and np.array(gradient).tolist() == [[2, 2], [2, 2]]
    assert mg.grad(lambda x: (x + x).sum())([[1, 2], (3, 4)]).tolist() == [[2, 2], [2, 2]]


def test_a_work_tensor_that_is_reused_does_not_turn_later_results_into_tensors():
    work = Tensor(np.zeros(2))

    def f(x):
        work[:] = x - 3
        return (work**2).sum()

    assert_allclose(scipy.optimize.minimize(mg.value_and_grad(f), np.ones(2), jac=True).x, 3)
