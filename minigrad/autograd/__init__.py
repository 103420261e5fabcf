"""The engine: the graph, Tensor, and derivatives of functions."""

from minigrad.autograd.gradients import grad

__all__ = ["grad"]
