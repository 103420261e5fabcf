"""Property tests for gradients: one call checks an op, a function or a layer on many generated inputs."""

from minigrad.errors import needs_extra

with needs_extra("testing"):
    from minigrad.testing import strategies
    from minigrad.testing.checks import check_gradients, check_module

__all__ = ["check_gradients", "check_module", "strategies"]
