"""These tests need PyTorch. Without it they are skipped, unless REQUIRE_PARITY is set, as in CI."""

import importlib.util
import os

import pytest

if os.environ.get("REQUIRE_PARITY") and importlib.util.find_spec("torch") is None:
    raise pytest.UsageError("REQUIRE_PARITY is set, but PyTorch is not installed.")
