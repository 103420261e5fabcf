import os

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg

os.environ["MPLBACKEND"] = "Agg"

# Seeded and quick by default. HYPOTHESIS_PROFILE=thorough explores afresh, with fifty times the examples.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("thorough", max_examples=1500, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="how many seeds to run each gradient check with")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(autouse=True)
def _seeded():
    mg.manual_seed(0)
