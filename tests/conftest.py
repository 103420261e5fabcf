import os

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg

os.environ["MPLBACKEND"] = "Agg"

# Seeded and quick by default. HYPOTHESIS_PROFILE=thorough explores afresh, with a hundred times the examples.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("thorough", max_examples=3000, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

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
