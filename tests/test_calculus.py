"""Derivatives at the edges, assignment, and the function transforms."""

import tracemalloc

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.errors import DataError, GraphError, NonFiniteError, ShapeError

f32 = np.float32


def assigned(v):
    z = np.zeros_like(v, shape=2)
    z[[1, 1, 0]] = v
    return z.sum()


def nth(f, order):
    return f if order == 0 else nth(mg.grad(f), order - 1)


EDGES = {
    "broadcast in where": (lambda x: np.where([[True, False], [True, True]], x, 0).sum(), [1, 1], [2, 1]),
    "broadcast in einsum": (lambda x: np.einsum("i,i", x, [5]), [1, 2, 3], [5, 5, 5]),
    "negative axes": (
        lambda x: (np.transpose(x, (-1, 0, 1)) * np.arange(8).reshape(2, 2, 2)).sum(),
        np.ones((2, 2, 2)),
        [[[0, 4], [1, 5]], [[2, 6], [3, 7]]],
    ),
    "ties in max": (np.max, [4, 1, 4, 4], [1 / 3, 0, 1 / 3, 1 / 3]),
    "ties in maximum": (lambda x: np.maximum(x, x), 2, 1),
    "power at 0": (lambda x: (x ** [0, 1, 2]).sum(), 0, 1),
    "0 to a power": (lambda b: 0**b, 3, 0),
    "fourth derivative": (nth(lambda x: np.cos(x**2), 3), 0, -12),
    "mixed derivative at exponent 0": (lambda y: mg.grad(lambda x: x**y)(2.0), 0, 0.5),
    "norm at 0": (lambda x: np.linalg.norm(x) ** 2, [0, 0], [0, 0]),
    "p-norm at 0": (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "std at 0": (lambda x: np.std(x) ** 2, [2, 2, 2], [0, 0, 0]),
    "product with a 0": (np.prod, [3, 0, 5], [0, 15, 0]),
    "product that underflows": (np.prod, f32([1e-30, 1e-30]), f32([1e-30, 1e-30])),
    "tiny divisor": (lambda y: 1e-25 / y, f32(1e-25), -1e25),
    "logaddexp": (lambda x: np.logaddexp(x, 0).sum(), [-800, 0, 800], [0, 0.5, 1]),
    "logaddexp, second": (nth(lambda x: np.logaddexp(x, 0), 1), -800, 0),
    "logsumexp": (mg.logsumexp, [800, 800, -np.inf], [0.5, 0.5, 0]),
    "inner where": (lambda x: np.where(x > 0, x * np.log(np.where(x > 0, x, 1)), 0).sum(), [-1, 1], [0, 1]),
    "root of a clipped value": (lambda x: np.sqrt(np.maximum(x, 0)).sum(), [-1, 4], [0, 0.25]),
    "assignment, repeated index": (assigned, [1, 2, 3], [0, 1, 1]),
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_gradient_at_an_edge(name):
    f, x, expected = EDGES[name]
    assert_allclose(mg.grad(f)(x), expected, rtol=2e-7 if np.asarray(x).dtype == f32 else 1e-14)


def test_an_empty_axis_tuple_reduces_nothing():
    assert Tensor([1.0, 2, 3], requires_grad=True).sum(axis=()).tolist() == [1, 2, 3]


def overwritten(x):
    y = x * np.log(x)
    y[x < 0] = 0
    return y.sum()


@pytest.mark.parametrize(
    "f", [lambda x: np.where(x > 0, x * np.log(x), 0).sum(), lambda x: (x * np.log(x))[x > 0].sum(), overwritten]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_from_an_unselected_branch_shows_the_rewrite(f):
    x = Tensor([-1.0, 1.0], requires_grad=True)
    with pytest.raises(NonFiniteError, match="inner where"):
        f(x).backward()
    assert x.grad is None
    with pytest.raises(NonFiniteError, match="inner where"):
        mg.grad(f)([-1.0, 1.0])


@pytest.mark.parametrize("create_graph", [False, True])
def test_many_slices_share_one_gradient_buffer(monkeypatch, create_graph):
    x = Tensor(np.ones((300, 200)), requires_grad=True)
    loss = sum(row.sum() for row in x)
    sizes, zeros = [], np.zeros
    monkeypatch.setattr(np, "zeros", lambda shape, *rest: sizes.append(shape) or zeros(shape, *rest))
    tracemalloc.start()
    (g,) = mg.autograd.grad(loss, x, create_graph=create_graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (g.numpy() == 1).all() and sizes == [x.shape] and peak < 5 * x.numpy().nbytes


ASSIGNMENTS = [
    "z[0][1] = v",
    "z.T[1] = v",
    "z.reshape(-1)[3] = v",
    "z[:, ::-1][0][0] = v",
    "row = z[1]; row += v; row *= v",
    "z[0] += v",
    "z[0], z[1] = z[1] * v, z[0] * v",
    "z[z > 2.5] = v",
    "z[[0, 1]][0] = v",
    "z.flatten()[0] = v",
    "for row in z: row *= v",
    "np.multiply(z, v, out=z)",
    "z *= -v; z.sort()",
    "row = z[0]; z[0, 1] = v; z[1] = row",
    "top, bottom = z; top += v; bottom *= top",
    "column = z.T[0]; z *= v; z[1] = column",
    "flat = z.T.ravel(); flat *= v",
    "z[0], z[1] = z[1], z[0]",
    "np.einsum('ii->i', z)[:] = v",
    "np.clip(z, 1.5, v - 1.5, out=z)",
]


@pytest.mark.parametrize("statement", ASSIGNMENTS)
def test_assignment_changes_what_it_changes_in_numpy(statement):
    def f(x):
        z = x[:4].reshape(2, 2) * 1
        exec(statement, {"z": z, "v": x[4], "np": np})
        return z

    x = np.array([1.0, 2, 3, 4, 5])
    assert_array_equal(f(Tensor(x, requires_grad=True)).numpy(), f(x))
    slopes = np.stack([(f(x + 1e-4 * unit) - f(x - 1e-4 * unit)) / 2e-4 for unit in np.eye(5)], -1)
    assert_allclose(mg.jacobian(f)(x), slopes, atol=1e-8)


def test_an_assignment_that_cannot_reach_its_target_raises():
    z, w = Tensor([[0.0, 0], [1, 1]]), nn.Parameter(np.ones((2, 2)))
    row = w.data[0]
    w.data = np.zeros((2, 2))
    for target in (row, w[0], np.broadcast_to(z, (3, 2, 2))):
        with pytest.raises(GraphError):
            target[0] = 5
    w.data[0][1] = 1
    assert z.tolist() == [[0, 0], [1, 1]] and w.tolist() == [[0, 1], [0, 0]]


def test_questions_get_plain_answers():
    x = Tensor([1.0, 3, 2], requires_grad=True)
    answers = [np.argmax(x), x.argsort(), np.isfinite(x), np.shape(x), np.allclose(x, x), np.where(x > 1)[0]]
    assert [np.asarray(each).tolist() for each in answers] == [1, [0, 2, 1], [True] * 3, [3], True, [1, 2]]
    assert not any(isinstance(each, Tensor) for each in answers)


def test_interp_refuses_points_out_of_order():
    with pytest.raises(DataError, match="increasing"):
        mg.grad(lambda x: np.interp(x, [2, 1], [0, 1]))(1.5)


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

    def test_a_tall_jacobian_costs_a_pass_per_parameter(self):
        passes, t = [], np.linspace(0, 1, 2000)
        counted = mg.op(lambda x: x + 0)
        counted.defvjp(lambda g, out, x: passes.append(1) or counted(g))
        found = mg.jacobian(lambda p: counted(p[0] * np.exp(p[1] * t)))([2.0, -1.0])
        assert_allclose(found, np.column_stack([np.exp(-t), 2 * t * np.exp(-t)]))
        assert len(passes) == 4  # One to record, one for each parameter, and one to check a user's rule.

    @pytest.mark.parametrize(
        "same", [np.asarray, lambda g: np.array(g.tolist()), lambda g: np.clip(g / 2, -0.5, 0.5) ** 3 * 8]
    )
    def test_a_tall_jacobian_is_right_when_a_rule_cannot_be_differentiated(self, same):
        double = mg.op(lambda x: 2 * x)
        double.defvjp(lambda g, out, x: 2 * same(g))
        assert mg.jacobian(lambda p: double(p * [1, 2, 3]))(1.0).tolist() == [2, 4, 6]
