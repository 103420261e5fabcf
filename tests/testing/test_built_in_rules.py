"""The checker lets a rule return float64 for float32 inputs. Ours must not, as the cast back costs time and memory."""

import numpy as np
import pytest
from checking import make, report_of
from nn.test_layers import LAYERS
from numpy_cases import CASES

from minigrad.errors import KinkError
from minigrad.ops.outputs import Outputs, parts_of
from minigrad.testing import check_gradients, check_module, conduct

pytestmark = pytest.mark.sweep


def shares_of(node):
    """What the rules return, before the engine casts it."""
    op, ones = node.op, [np.ones(part.shape, part.dtype) for part in parts_of(node.out)]
    arguments = (Outputs(dict(enumerate(ones))) if type(node.out) is Outputs else ones[0], node.out, *node.inputs)
    try:
        if op.joint_rule:
            return [share for share, parent in zip(op.joint_rule(*arguments, **node.settings), node.parents) if parent]
        return [rule(*arguments, **node.settings) for rule, parent in zip(op.rules, node.parents) if rule and parent]
    except KinkError:  # From an output that the function does not use, such as ambiguous eigenvectors.
        return []


def promotion_by_a_rule(point):
    try:
        nodes = conduct._in_float32(point).nodes()
    except Exception:
        return None
    for node in nodes:
        for share in shares_of(node) if node.out.dtype in (np.float32, np.complex64) else ():
            if str(getattr(getattr(share, "values", share), "dtype", None)) in ("float64", "complex128"):
                return conduct.Fault(f"rule of {node.op.name} returns float64")
    return None


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    monkeypatch.setattr(conduct, "promotion", promotion_by_a_rule)


def test_a_rule_that_promotes_would_be_found():
    relu = make(lambda x: np.maximum(x, 0), lambda g, out, x: g * ((x > 0) * 1.0))
    assert "returns float64" in report_of(check_gradients, relu, np.ones(2))


@pytest.mark.parametrize("name", CASES)
def test_the_rules_of_a_numpy_function_keep_float32(name):
    check_gradients(*CASES[name], examples=12)


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: type(case[0]).__name__)
def test_the_rules_of_a_layer_keep_float32(case):
    check_module(*case, examples=5)
