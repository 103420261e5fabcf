"""The engine: the graph and Tensor. The names here are what a layer or an optimizer needs of it."""

# Views are Tensors, and Tensors make views. Importing this file first lets each name the other.
import minigrad.autograd.views  # noqa: F401
from minigrad.autograd.gradients import borrowed_values, grad
from minigrad.autograd.leaves import apply_update, clear_gradients, gradients_to_apply
from minigrad.autograd.mode import is_grad_enabled, no_grad
from minigrad.autograd.tensor import Tensor, as_tensor

__all__ = [
    "Tensor",
    "apply_update",
    "as_tensor",
    "borrowed_values",
    "clear_gradients",
    "grad",
    "gradients_to_apply",
    "is_grad_enabled",
    "no_grad",
]
