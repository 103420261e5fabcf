import os

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg
from minigrad.compiler import compiled

os.environ["MPLBACKEND"] = "Agg"

# Seeded and quick by default. HYPOTHESIS_PROFILE=thorough explores afresh, with a hundred times the examples.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("thorough", max_examples=3000, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Without a working llvmlite, each test that asks for kernels is skipped.
if not compiled.has_kernels():
    collect_ignore = ["compiler/test_kernels.py", "train/test_fit_in_kernels.py"]
    compiled._import_kernels = lambda: pytest.skip("There are no kernels here.")

_CPU_FEATURES = {"generic": "", "x86-64-v3": "+avx2"}


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="how many seeds to run each gradient check with")
    parser.addoption("--cpu", choices=list(_CPU_FEATURES), help="build kernels for this CPU, and not for the host")


def pytest_configure(config):
    if name := config.getoption("cpu"):
        from minigrad.compiler.native import machine

        machine.CPU = machine.Cpu(name, _CPU_FEATURES[name])


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(autouse=True)
def _seeded():
    mg.manual_seed(0)


@pytest.fixture(params=["pandas.DataFrame", "polars.DataFrame", "pyarrow.table"])
def table(request):
    """Each library's way to make a table from a dict of columns. Under emulation, some do not load."""
    library, name = request.param.split(".")
    return getattr(pytest.importorskip(library), name)
