"""minigrad: a small autograd framework on NumPy."""

from minigrad import autograd, errors, nn, optim
from minigrad.autograd.tensor import Tensor, no_grad
from minigrad.autograd.transforms import grad, hessian, jacobian, value_and_grad
from minigrad.ops.op import op
from minigrad.ops.reduce import logsumexp
from minigrad.randomness import generator, manual_seed

__all__ = [
    "Tensor",
    "autograd",
    "errors",
    "generator",
    "grad",
    "hessian",
    "jacobian",
    "logsumexp",
    "manual_seed",
    "nn",
    "no_grad",
    "op",
    "optim",
    "value_and_grad",
]
