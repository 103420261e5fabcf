"""A new layer, three ways: composed with no rule, with a rule of its own, and with a wrong rule."""

import numpy as np

import minigrad as mg
from minigrad import nn
from minigrad.testing import check_gradients, check_module


class Snake(nn.Module):
    """x + sin²(a·x) / a, with a trainable frequency for each feature. Composed from ops, it needs no rule."""

    def __init__(self, features):
        self.frequency = nn.Parameter(np.ones(features, np.float32))

    def forward(self, x):
        return x + np.sin(self.frequency * x) ** 2 / self.frequency


check_module(Snake(3), (3,))
print("Snake passes.")


@mg.op
def softsign(x):
    return x / (1 + abs(x))


softsign.defvjp(lambda g, out, x: g / (1 + abs(x)) ** 2)
check_gradients(softsign, order=2)
print("softsign passes, to second order.")

softsign.defvjp(lambda g, out, x: -g / (1 + abs(x)) ** 2)
try:
    check_gradients(softsign)
except AssertionError as report:
    print(f"With a wrong rule:\n{report}")
