"""Imports go one way, layers use the public API, and each part can do without those above it."""

import ast
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "minigrad"
ORDER = [
    "errors",
    "advice",
    "oracles",
    "tree",
    "threads",
    "state",
    "loans",
    "arrays",
    "settings",
    "randomness",
    "ops",
    "columns",
    "autograd",
    "transforms",
    "mistakes",
    "nn",
    "compiler",
]
ORDER += ["optim", "scipy", "train", "sklearn", "explain", "plot", "testing"]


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


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("missing", "code", "extra"),
    [
        ("hypothesis", "mg.testing", "testing"),
        ("matplotlib", "mg.plot", "plot"),
        ("scipy", "import minigrad.scipy", "scipy"),
        ("sklearn", "import minigrad.sklearn", "sklearn"),
        ("llvmlite", "mg.compile(abs, backend='llvm')", "fast"),
    ],
)
def test_a_missing_extra_is_named(missing, code, extra):
    assert (
        f'pip install ".[{extra}]"'
        in python(f"import sys; sys.modules[{missing!r}] = None; import minigrad as mg; {code}").stderr
    )


def test_compile_works_without_llvmlite():
    script = "import sys; sys.modules['llvmlite'] = None; import minigrad as mg; print(mg.compile(abs)(mg.Tensor(-2)))"
    assert python(script).stdout == "Tensor(2)\n"


def sources(*folders):
    return [path for folder in folders for path in sorted((PACKAGE / folder).rglob("*.py"))]


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("path", sources("nn", "optim"), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_layers_losses_and_optimizers_use_only_the_public_api(path):
    own = {node.name for node in nodes(path, ast.FunctionDef)}
    for node in nodes(path, ast.Attribute):
        assert not is_private(node.attr) or node.attr in own or ast.unparse(node.value) in ("self", "super()")
        assert ast.unparse(node.value) != "ops" or node.attr in importlib.import_module("minigrad.ops").__all__
    for node in nodes(path, ast.ImportFrom):
        names = {alias.name for alias in node.names}
        assert not any(map(is_private, names))
        if re.match(r"minigrad\.(ops|autograd)", node.module):
            # The base class of optimizers is where a user's update function meets the guard.
            assert names - ({"guard"} if path.name == "optimizer.py" else set()) <= set(
                importlib.import_module(".".join(node.module.split(".")[:2])).__all__
            )
            assert node.module.count(".") == 1


def test_outside_autograd_only_the_accessor_reaches_a_tensors_storage():
    allowed = {PACKAGE / "ops" / "operand.py", *sources("autograd")}
    assert [
        path for path in set(sources("")) - allowed if any(n.attr == "_storage" for n in nodes(path, ast.Attribute))
    ] == []


def test_no_other_op_layer_or_optimizer_imports_the_science_ops():
    for path in {*sources("ops", "autograd", "nn", "optim")} - {*sources("ops/science")}:
        imported = [f"{node.module}.{alias.name}" for node in nodes(path, ast.ImportFrom) for alias in node.names]
        assert not any("ops.science" in name for name in imported), path


def test_only_the_native_folder_imports_a_code_generator():
    pattern = re.compile(r"^ *(import|from) llvmlite", re.MULTILINE)
    assert {path.parent.name for path in sources("") if pattern.search(path.read_text(encoding="utf-8"))} == {"native"}


@pytest.mark.sweep
def test_without_the_compiler_everything_else_works(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "minigrad", ignore=shutil.ignore_patterns("compiler", "__pycache__"))
    script = """
import sys
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in str(finder).lower()]
import minigrad as mg
from minigrad import nn, optim, plot, testing
model = nn.Linear(1, 1)
for compile in (False, None):
    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "compile": compile, "checkpoint": f"run {compile}"}
    mg.fit(model, [0, 1], [1, 3], loss=nn.MSELoss(), epochs=400, **options)
testing.check_module(model, (1,), examples=5)
print(round(model.weight.item(), 3), mg.grad(abs)(-1.0), [name for name in sys.modules if "minigrad.compiler" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "2.0 -1.0 []\n"


@pytest.mark.sweep
def test_a_type_checker_follows_modules_and_compiled_functions(tmp_path):
    (tmp_path / "user.py").write_text("""
import minigrad as mg
from minigrad import nn

class Net(nn.Module):
    def forward(self, x: mg.Tensor) -> mg.Tensor:
        return x

    @mg.compile
    def size(self, x: mg.Tensor) -> int:
        return x.size

t = mg.Tensor(1.0)
Net()(t).backward()
Net()(t).bakward()  # wrong
nn.Sequential(nn.Linear(1, 1))(t).bakward()  # wrong
Net()("text")  # wrong
mg.compile(Net().forward)(t).backward()
mg.compile(Net().forward)(t).bakward()  # wrong
mg.compile(Net().forward)(t, t)  # wrong
Net().size(t).upper()  # wrong
""")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-error-summary", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    wrong = [n for n, line in enumerate((tmp_path / "user.py").read_text().splitlines(), 1) if line.endswith("wrong")]
    assert list(map(int, re.findall(r"user.py:(\d+): error", report))) == wrong, report
