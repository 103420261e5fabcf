"""Where kernels cannot be had, default calls run on NumPy, and `backend="llvm"` says why."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import compiled
from minigrad.errors import CompileError

ROOT = Path(__file__).parents[2]
X = np.sin(np.arange(90.0) ** 2).reshape(30, 3)
needs_kernels = pytest.mark.skipif(not compiled.has_kernels(), reason="It takes a working llvmlite to break one.")


def trained(**options):
    mg.manual_seed(0)
    model = nn.Linear(3, 1, dtype=float)
    optimizer = optim.SGD(model.parameters(), 0.001)
    return mg.fit(model, X, X[:, 0], loss=nn.MSELoss(), optimizer=optimizer, epochs=100, batch_size=1, **options).loss


def test_a_long_fit_is_as_an_eager_one_with_whatever_llvmlite_is_here():
    assert_allclose(trained(), trained(compile=False), rtol=1e-10)


@pytest.mark.sweep
@needs_kernels
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("import llvmlite; llvmlite.__version__ = '0.44.0'", "llvmlite 0.45 to 0.50, but this is 0.44.0"),
        ("import llvmlite; llvmlite.__version__ = '0.51.0rc1'", "but this is 0.51.0rc1"),
        ("import llvmlite.binding as b; b.check_jit_execution = lambda: open('')", "cannot build or load"),
    ],
)
def test_an_llvmlite_that_will_not_do_is_an_error_only_when_asked_for(fault, words):
    script = f"{fault}; import minigrad as mg; print(mg.compile(abs)(mg.Tensor(-2))); mg.compile(abs, backend='llvm')"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "Tensor(2)\n" and words in result.stderr


@needs_kernels
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("_ADDRESS_FIELD", 0, "array's memory"),
        ("sys.getrefcount", lambda array: 1, "nothing refers to"),
        ("kernel", lambda *_: lambda *_: True, "wrong results"),
    ],
)
def test_kernels_check_what_they_assume(monkeypatch, name, value, words):
    from minigrad.compiler.native import machine

    with monkeypatch.context() as patch, pytest.raises(ImportError, match=words):
        patch.setattr(f"{machine.__name__}.{name}", value)
        machine.check_assumptions()


@needs_kernels
def test_a_program_whose_kernel_cannot_be_built_runs_on_numpy(monkeypatch):
    expected = trained()
    monkeypatch.setattr("minigrad.compiler.native.machine._machine_code", lambda *_: open(""))  # noqa: SIM115
    double = mg.compile(lambda x: 2 * x)
    assert double(X).tolist() == (2 * X).tolist() and double.eager_calls == 0
    for compile in (None, True):
        assert_allclose(trained(compile=compile), expected, rtol=1e-10)
    with pytest.raises(CompileError, match="Cannot build machine code.*No such file"):
        mg.compile(lambda x: 2 * x, backend="llvm")(X)


@needs_kernels
def test_only_fast_and_dev_bring_llvmlite_and_in_the_range_that_kernels_accept():
    from minigrad.compiler.native.machine import NEWEST, OLDEST

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert {name for name, needs in extras.items() if "llvmlite" in str(needs) or "fast" in str(needs)} == {
        "fast",
        "dev",
    }
    assert extras["fast"][0].startswith(f"llvmlite>=0.{OLDEST[1]},<0.{NEWEST[1] + 1};")
