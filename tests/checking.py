"""Small helpers that several test files share."""

import pytest

import minigrad as mg


def make(forward, *rules, **options):
    made = mg.op(**options)(forward)
    made.defvjp(*rules)
    return made


def report_of(check, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def leaf(values, dtype=float):
    return mg.Tensor(values, requires_grad=True, dtype=dtype)


def gradient(f, values):
    x = leaf(values)
    f(x).backward()
    return x.grad.tolist()
