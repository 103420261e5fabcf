"""Imports go one way, the oracles stand alone, and importing minigrad loads only NumPy."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "minigrad"
ORDER = [
    "errors",
    "oracles",
    "tree",
    "state",
    "arrays",
    "settings",
    "randomness",
    "ops",
    "autograd",
    "transforms",
    "nn",
    "optim",
]
ORDER += ["compiler", "train", "explain", "plot", "testing"]


def imported_entries(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}.".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "minigrad")


def test_each_entry_imports_only_from_those_above_it():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        entry = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = [] if entry == "oracles" else ORDER[: ORDER.index(entry) + 1]
        assert set(imported_entries(path)) <= set(allowed) - ({"oracles"} if entry != "explain" else set()), path


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PACKAGE.parent)


def test_importing_loads_only_numpy():
    script = "import sys, numpy; old = set(sys.modules); import minigrad; print(*set(sys.modules) - old)"
    assert {name.split(".")[0] for name in python(script).stdout.split()} - sys.stdlib_module_names <= {
        "minigrad",
        "numpy",
    }


@pytest.mark.parametrize(
    ("missing", "code", "extra"),
    [
        ("hypothesis", "mg.testing", "testing"),
        ("matplotlib", "mg.plot", "plot"),
        ("numba", "mg.compile(abs, backend='numba')", "fast"),
    ],
)
def test_a_missing_extra_is_named(missing, code, extra):
    assert (
        f'pip install ".[{extra}]"'
        in python(f"import sys; sys.modules[{missing!r}] = None; import minigrad as mg; {code}").stderr
    )


def test_compile_works_without_numba():
    script = "import sys; sys.modules['numba'] = None; import minigrad as mg; print(mg.compile(abs)(mg.Tensor(-2)))"
    assert python(script).stdout == "Tensor(2)\n"
