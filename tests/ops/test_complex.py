"""Complex values between real inputs and a real loss: each op is right for them, or refuses."""

import warnings

import numpy as np
import pytest
from checking import leaf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpy_cases import CASES

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor
from minigrad.errors import DTypeError, GraphError, MinigradError
from minigrad.testing import check_gradients

MUST_WORK = ["add", "subtract", "multiply", "divide", "power", "exp", "log", "sqrt", "absolute", "conjugate", "matmul"]
MUST_WORK += ["sum", "mean", "prod", "cumsum", "cumprod", "dot", "outer", "kron", "einsum ij,jk", "reshape", "stack"]
MUST_WORK += ["transpose", "concatenate", "roll", "index [2, 0, 2]", "assign 1", "fft2", "irfftn", "cov", "convolve"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=max(2, settings().max_examples // 10))
@given(data=st.data())
def test_every_function_is_right_for_complex_values_or_refuses_them(name, data):
    """The oracle is NumPy's value, and a central difference of it along one direction."""
    function, strategy = CASES[name]
    args, rng = data.draw(strategy), np.random.default_rng(0)
    moving = [i for i, x in enumerate(args) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    point, direction = ([rng.uniform(0.3, 1, (2, *args[i].shape)) for i in moving] for _ in range(2))

    def value(pairs):
        return function(*(dict(enumerate(args)) | {i: x[0] + x[1] * 1j for i, x in zip(moving, pairs)}).values())

    def loss(pairs):
        out = value(pairs)
        return np.sum(np.real(out * np.exp(1j * np.arange(out.size)).reshape(out.shape)))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            found, gradients = value([leaf(x) for x in point]), mg.grad(loss)(point)
        except (MinigradError, TypeError, ValueError):
            assert name not in MUST_WORK or min(x.size for x in point) == 0
            return
        assert_allclose(found.numpy(), value(point), rtol=1e-10, atol=1e-12, strict=True)
        ahead, behind = (loss([x + h * d for x, d in zip(point, direction)]) for h in (1e-6, -1e-6))
    if np.isfinite(ahead):
        assert_allclose(sum(np.sum(g * d) for g, d in zip(gradients, direction)), (ahead - behind) / 2e-6, 1e-5, 1e-6)


def test_the_list_of_what_must_work_names_real_cases():
    assert set(MUST_WORK) <= set(CASES)


def test_the_gradient_of_a_power_spectrum_is_parsevals():
    x = np.sin(np.arange(1.0, 13) ** 2)
    assert_allclose(mg.grad(lambda x: np.sum(abs(np.fft.fft(x)) ** 2))(x), 2 * len(x) * x)


def test_a_python_complex_on_the_left_of_one_number_still_gives_numpys_kind():
    assert mg.grad(lambda x: np.imag(1j * x[0] + 2j / x[0]))([2.0]) == [0.5]


def test_single_precision_stays_single():
    x = Tensor(np.float32([1, 2, 4]), requires_grad=True)
    z = np.fft.rfft(x) * 1j + np.exp(2j * x[:2])
    assert (z.dtype, abs(z).dtype, np.angle(z).dtype, np.linalg.norm(z).dtype) == ("F", "f", "f", "f")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda z: z.sum().backward(),
        lambda z: z.backward([1, 1]),
        lambda z: z.retain_grad(),
        lambda z: mg.autograd.grad(abs(z).sum(), z),
        lambda z: Tensor(z.numpy(), requires_grad=True),
        lambda z: mg.grad(lambda z: abs(z).sum())(z.numpy()),
        lambda z: mg.jacobian(lambda x: x * 1j)(np.ones(2)),
        lambda z: mg.jvp(lambda x: x * 1j, (1.0,), (1.0,)),
        lambda z: np.var(z),
        lambda z: np.maximum(z.real, 1j),
        lambda z: np.linalg.cholesky(np.diag(z)),
        lambda z: F.relu(z),
    ],
)
def test_leaves_and_losses_are_real_and_other_ops_refuse(mistake):
    with pytest.raises(DTypeError, match="real"):
        mistake(leaf([1, 2]) * (1 + 1j))


def test_a_users_op_opts_in_and_is_checked():
    def cube(complex, conjugated=False):
        declared = mg.op(complex=complex)(lambda z: z**3)
        declared.defvjp(lambda g, out, z: g * 3 * (np.conjugate(z) if conjugated else z) ** 2)
        return lambda x, y: declared(x + 1j * y)

    with pytest.raises(DTypeError, match=r"complex=True"):
        cube(complex=False)(leaf(1), 2.0)
    check_gradients(cube(complex=True), order=2, examples=20)
    with pytest.raises(AssertionError, match="wrong"):
        check_gradients(cube(complex=True, conjugated=True))


def test_a_part_follows_its_base_and_refuses_a_write():
    x = leaf([1, 2])
    z = np.zeros_like(x, complex)
    part = z.imag
    z[:] = x * 3j
    assert part.tolist() == [3, 6]
    with pytest.raises(GraphError, match="read-only"):
        z.real[0] = 1


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_a_compiled_scan_carries_complex_values(backend):
    def loss(x):
        turn = np.exp(1j * x[0])
        last, path = mg.scan(lambda z, push: (z * turn + push, z * z), x[1] + 0j, x * 1j)
        return abs(last) + np.sum(path.imag)

    x = np.array([0.3, 0.5, -1.2, 2.0])
    for derivative in (mg.grad(loss), mg.hessian(loss)):
        compiled = mg.compile(derivative, backend=backend)
        assert_allclose(compiled(x), derivative(x), rtol=1e-12)
        assert "run_loop" in str(compiled) and compiled.eager_calls == 0


@pytest.mark.parametrize(
    "mistake",
    [
        mg.nn.Linear(2, 2),
        mg.nn.LayerNorm(2),
        lambda z: mg.nn.functional.mse_loss(z.real, z),
        lambda z: mg.Tensor(z.detach(), dtype=float),
        lambda z: mg.jvp(np.sin, (z.real,), (z,)),
        lambda z: mg.vjp(np.sin, z.real)[1](z),
    ],
)
def test_no_conversion_drops_an_imaginary_part(mistake):
    with pytest.raises(DTypeError, match="complex"):
        mistake(leaf([1, 2]) * (1 + 1j))
