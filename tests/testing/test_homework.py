"""Forty rules in the style of students' homework, twenty right and twenty wrong.

A model wrote them from the manual alone, before it read the checker or ran it on them.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from checking import report_of

import minigrad as mg
from minigrad.testing import check_gradients, strategies

pytestmark = pytest.mark.sweep


def answer(forward, *rules, inputs=(), broadcasts=False, **options):
    """A student's op, with the arguments that a marker would check it with."""
    op = mg.op(forward, broadcasts=broadcasts)
    op.defvjp(*rules)
    return op, inputs, options


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def cross_entropy(scores, y):
    return -np.mean(np.log(softmax(scores)[np.arange(len(y)), y]))


def stable_cross_entropy(scores, y):
    shifted = scores - scores.max(axis=1, keepdims=True)
    return np.mean(np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(y)), y])


def cross_entropy_in_place(g, out, scores, y):
    p = softmax(scores)
    p[np.arange(len(y)), y] -= 1
    return g * p / len(y)


def softmax_by_jacobian(g, out, x):
    return np.array([(np.diag(p) - np.outer(p, p)) @ row for p, row in zip(out, g)])


def relu_by_mask(g, out, x):
    dx = g.copy()
    dx[x <= 0] = 0
    return dx


def embedding_by_loop(g, out, table, index):
    grad = np.zeros(table.shape)
    for row, i in zip(g, index):
        grad[i] += row
    return grad


def embedding_by_assignment(g, out, table, index):
    grad = np.zeros_like(table)
    grad[index] += g
    return grad


def standardize(x, *, eps=1e-5):
    return (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + eps)


def standardize_rule(g, out, x, *, eps=1e-5):
    return (g - g.mean(axis=0) - out * (g * out).mean(axis=0)) / np.sqrt(x.var(axis=0) + eps)


def max_pool(x):
    return x.reshape(-1, 2).max(axis=1)


def max_pool_rule(g, out, x):
    dx = np.zeros(len(x))
    for i in range(len(out)):
        dx[2 * i + np.argmax(x[2 * i : 2 * i + 2])] = g[i]
    return dx


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def gelu_rule(g, out, x, cubic=0.044715):
    t = np.tanh(0.7978845608 * (x + 0.044715 * x**3))
    return g * (0.5 * (1 + t) + 0.5 * x * (1 - t**2) * 0.7978845608 * (1 + 3 * cubic * x**2))


def huber(error, *, delta=1.0):
    return np.where(np.abs(error) <= delta, 0.5 * error**2, delta * (np.abs(error) - 0.5 * delta))


def binary_cross_entropy(p, y):
    p = np.clip(p, 1e-7, 1 - 1e-7)
    return -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))


def binary_cross_entropy_rule(g, out, p, y):
    inside = (p > 1e-7) & (p < 1 - 1e-7)
    p = np.clip(p, 1e-7, 1 - 1e-7)
    return g * inside * (p - y) / (p * (1 - p)) / p.size


def cosine(a, b):
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-8)


def cosine_rule(g, out, a, b):
    return g * (b / (np.linalg.norm(a) * np.linalg.norm(b)) - out * a / np.linalg.norm(a) ** 2)


SCORES = ((4, 3), strategies.labels((4,), 3))
LOOKUP = ((5, 3), strategies.labels((4,), 5))

RIGHT = {
    "sigmoid": answer(lambda x: 1 / (1 + np.exp(-x)), lambda g, out, x: g * out * (1 - out)),
    "relu, with a float64 mask": answer(lambda x: np.maximum(x, 0), lambda g, out, x: g * (x > 0).astype(float)),
    "relu, by writing into a copy": answer(lambda x: x * (x > 0), relu_by_mask, inputs=[(3, 4)]),
    "leaky relu": answer(
        lambda x, *, alpha=0.01: np.where(x > 0, x, alpha * x),
        lambda g, out, x, *, alpha=0.01: g * np.where(x > 0, 1, alpha),
    ),
    "elu": answer(
        lambda x, *, alpha=1.0: np.where(x > 0, x, alpha * (np.exp(x) - 1)),
        lambda g, out, x, *, alpha=1.0: g * np.where(x > 0, 1.0, out + alpha),
    ),
    "tanh, by exponentials": answer(
        lambda x: (np.exp(x) - np.exp(-x)) / (np.exp(x) + np.exp(-x)),
        lambda g, out, x: g * (1 - out**2),
        dtype=np.float64,
    ),
    "softplus": answer(lambda x: np.log(1 + np.exp(x)), lambda g, out, x: g / (1 + np.exp(-x)), dtype=np.float64),
    "gelu": answer(gelu, gelu_rule),
    "softmax, by its Jacobian": answer(softmax, softmax_by_jacobian, inputs=[(4, 3)]),
    "cross-entropy, with np.eye": answer(
        stable_cross_entropy,
        lambda g, out, scores, y: g * (softmax(scores) - np.eye(3)[y]) / len(y),
        None,
        inputs=SCORES,
    ),
    "cross-entropy, in place": answer(cross_entropy, cross_entropy_in_place, None, inputs=SCORES, dtype=np.float64),
    "binary cross-entropy, clipped": answer(
        binary_cross_entropy, binary_cross_entropy_rule, None, inputs=[(4,), np.array([0.0, 1, 1, 0])]
    ),
    "mean squared error": answer(
        lambda p, y: np.mean((p - y) ** 2),
        lambda g, out, p, y: 2 * g * (p - y) / p.size,
        lambda g, out, p, y: 2 * g * (y - p) / p.size,
        inputs=[(4, 2), (4, 2)],
    ),
    "huber": answer(huber, lambda g, out, error, *, delta=1.0: g * np.clip(error, -delta, delta)),
    "affine": answer(
        lambda x, w, b: x @ w + b,
        lambda g, out, x, w, b: g @ w.T,
        lambda g, out, x, w, b: x.T @ g,
        lambda g, out, x, w, b: g.sum(axis=0),
        inputs=[(4, 3), (3, 2), (2,)],
    ),
    "embedding, by a loop": answer(lambda table, index: table[index], embedding_by_loop, None, inputs=LOOKUP),
    "batch norm": answer(standardize, standardize_rule, inputs=[(5, 3)]),
    "max pool, by a loop": answer(max_pool, max_pool_rule, inputs=[(6,)]),
    "convolution": answer(
        lambda x, w: np.correlate(x, w, "valid"),
        lambda g, out, x, w: np.convolve(g, w, "full"),
        lambda g, out, x, w: np.correlate(x, g, "valid"),
        inputs=[(7,), (3,)],
    ),
    "hinge": answer(
        lambda s, y: np.maximum(0, 1 - y * s).mean(),
        lambda g, out, s, y: -g * y * (y * s < 1) / len(s),
        None,
        inputs=[(4,), np.array([1, -1, -1, 1])],
    ),
}

WRONG = {
    "sigmoid, applied twice": answer(lambda x: 1 / (1 + np.exp(-x)), lambda g, out, x: g * x * (1 - x)),
    "tanh, without g": answer(lambda x: np.tanh(x), lambda g, out, x: 1 - out**2),
    "relu, masked by g": answer(lambda x: np.maximum(x, 0), lambda g, out, x: g * (g > 0)),
    "relu, masked by out >= 0": answer(lambda x: np.maximum(x, 0), lambda g, out, x: g * (out >= 0).astype(float)),
    "relu6, without its ceiling": answer(lambda x: np.clip(x, 0, 6), lambda g, out, x: g * (x > 0)),
    "leaky relu, in integers": answer(
        lambda x: np.where(x > 0, x, 0.01 * x), lambda g, out, x: g * np.where(x > 0, 1, 0.01).astype(int)
    ),
    "elu, right for alpha = 1": answer(
        lambda x, *, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        lambda g, out, x, *, alpha=1.0: g * np.where(x > 0, 1, out + 1),
    ),
    "gelu, with a mistyped digit": answer(gelu, lambda g, out, x: gelu_rule(g, out, x, cubic=0.044175)),
    "softmax, diagonal only": answer(softmax, lambda g, out, x: g * out * (1 - out), inputs=[(4, 3)]),
    "softmax, summed over the batch": answer(softmax, lambda g, out, x: out * (g - np.sum(g * out)), inputs=[(4, 3)]),
    "cross-entropy, without g": answer(
        stable_cross_entropy, lambda g, out, scores, y: (softmax(scores) - np.eye(3)[y]) / len(y), None, inputs=SCORES
    ),
    "mean squared error, over rows": answer(
        lambda p, y: np.mean((p - y) ** 2), lambda g, out, p, y: 2 * g * (p - y) / len(p), None, inputs=[(4, 2), (4, 2)]
    ),
    "huber, right for delta = 1": answer(
        huber, lambda g, out, error, *, delta=1.0: g * np.where(np.abs(error) <= delta, error, np.sign(error))
    ),
    "matmul, not transposed": answer(
        lambda a, b: a @ b, lambda g, out, a, b: g @ b, lambda g, out, a, b: a.T @ g, inputs=[(3, 3), (3, 3)]
    ),
    "matmul, left unfinished": answer(
        lambda a, b: a @ b, lambda g, out, a, b: g @ b.T, None, inputs=[(4, 3), (3, 2)], argnums=(0, 1)
    ),
    "bias, averaged": answer(
        lambda x, b: x + b, lambda g, out, x, b: g, lambda g, out, x, b: g.mean(axis=0), inputs=[(4, 3), (3,)]
    ),
    "embedding, losing repeats": answer(
        lambda table, index: table[index], embedding_by_assignment, None, inputs=LOOKUP
    ),
    "batch norm, with fixed statistics": answer(
        standardize, lambda g, out, x, *, eps=1e-5: g / np.sqrt(x.var(axis=0) + eps), inputs=[(5, 3)]
    ),
    "norm, NaN at zero": answer(lambda x: np.sqrt(np.sum(x**2)), lambda g, out, x: g * x / out, inputs=[(3,)]),
    "cosine, forgetting its epsilon": answer(
        cosine, cosine_rule, lambda g, out, a, b: cosine_rule(g, out, b, a), inputs=[(3,), (3,)]
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_answer_passes(name, seed):
    op, inputs, options = RIGHT[name]
    check_gradients(op, *inputs, seed=seed, **options)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_fails(name, seed):
    op, inputs, options = WRONG[name]
    report = report_of(check_gradients, op, *inputs, seed=seed, **options)
    assert "the gradient is wrong" in report
    names = {"check_gradients": check_gradients, "np": np, "f": op, op.name: op}
    assert "the gradient is wrong" in report_of(exec, report.splitlines()[-1].strip(), names)


@pytest.mark.parametrize("name", [name for name, (_, _, options) in RIGHT.items() if "dtype" in options])
def test_an_answer_that_needs_float64_is_told_so(name, seed):
    op, inputs, _ = RIGHT[name]
    assert "pass dtype=np.float64" in report_of(check_gradients, op, *inputs, seed=seed)


def test_the_manuals_marking_passes_the_answer_and_fails_half_of_it():
    page = (Path(__file__).parents[2] / "docs" / "add-a-layer.md").read_text(encoding="utf-8")
    section = page.partition("## Mark homework with pytest")[2].partition("\n## ")[0]
    names = {"np": np, "mg": mg, "check_gradients": check_gradients, "strategies": strategies}
    exec("".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), names)
    names["test_forward"]()
    names["test_gradients"]()
    names["dense"].defvjp(lambda g, out, x, w: g @ w.T, None)
    assert "its rule is None" in report_of(names["test_gradients"])
