"""Pictures of training and of graphs. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from minigrad.errors import needs_extra

with needs_extra("plot"):
    from minigrad.plot.graphs import graph
    from minigrad.plot.training import fitted_curve, loss_curve, loss_surface

__all__ = ["fitted_curve", "graph", "loss_curve", "loss_surface"]
