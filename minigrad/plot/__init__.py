"""Pictures of training and of graphs. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from minigrad.errors import needs_extra

with needs_extra("plot"):
    from minigrad.plot.graphs import graph
    from minigrad.plot.predictions import decision_boundary, fitted_curve
    from minigrad.plot.surface import loss_surface
    from minigrad.plot.training import gradient_flow, loss_curve

__all__ = ["decision_boundary", "fitted_curve", "gradient_flow", "graph", "loss_curve", "loss_surface"]
