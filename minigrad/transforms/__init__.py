"""Functions that turn a function into another: its gradient, its Jacobian and so on."""

from minigrad.transforms.derivatives import grad, hessian, jacobian, value_and_grad

__all__ = ["grad", "hessian", "jacobian", "value_and_grad"]
