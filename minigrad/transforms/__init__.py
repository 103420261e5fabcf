"""Functions that turn a function into another: its gradient, its Jacobian, its batched form and so on."""

from minigrad.transforms import batch_rules  # noqa: F401
from minigrad.transforms.derivatives import grad, hessian, jacobian, value_and_grad
from minigrad.transforms.flatten import flatten
from minigrad.transforms.products import jvp, vjp
from minigrad.transforms.scan import scan
from minigrad.transforms.vmap import vmap

__all__ = ["flatten", "grad", "hessian", "jacobian", "jvp", "scan", "value_and_grad", "vjp", "vmap"]
