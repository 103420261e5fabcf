"""`minimize`: SciPy's optimizers, such as L-BFGS, on a model's parameters."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd import Tensor, grad
from minigrad.errors import DTypeError, GraphError, NonFiniteError, needs_extra
from minigrad.optim.optimizer import distinct_parameters
from minigrad.state import uninterrupted

_NEED_NO_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_NEED_THE_HESSIAN = ("dogleg", "trust-exact")
_USE_ITS_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")


def minimize(closure: Callable[[], Tensor], params: Any, method: Any = "L-BFGS-B", **options: Any) -> Any:
    """Move `params` to a minimum of `closure()`, and return SciPy's result. Look at its `.success`.

    closure: returns the loss. It does not call backward(), and should give the same loss for the same weights.
    params: a Module or its parameters. Frozen ones stay as they are, and no `.grad` is touched.
    options: for `scipy.optimize.minimize`, which sees all the parameters as one vector: `options={"maxiter": 50}`.

    After an error or Ctrl-C the parameters have the lowest loss so far. With `constraints`, they are as they began.
    """
    with needs_extra("scipy"):
        import scipy.optimize
    problem = _Problem(closure, params.parameters() if hasattr(params, "parameters") else params)
    name, start = str(method).lower(), problem.best
    derivatives: dict[str, Any] = {} if name in _NEED_NO_GRADIENT else {"jac": True}
    derivatives |= {"hess": problem.hessian} if name in _NEED_THE_HESSIAN else {}
    derivatives |= {"hessp": problem.hessian_times} if name in _USE_ITS_PRODUCTS else {}
    objective = problem.loss_and_gradient if derivatives else problem.loss
    try:
        result = scipy.optimize.minimize(objective, start.copy(), method=method, **derivatives | options)
    except BaseException:
        # The lowest loss may have been at a point that breaks the constraints.
        uninterrupted(lambda: problem.move_to(start if options.get("constraints") else problem.best))
        raise
    uninterrupted(lambda: problem.move_to(result.x))
    return result


class _Problem:
    """The loss and its derivatives, as functions of one float64 vector."""

    def __init__(self, closure: Callable[[], Tensor], params: Iterable[Tensor]) -> None:
        self.closure, self.params = closure, [each for each in distinct_parameters(params) if each.requires_grad]
        if not self.params:
            raise GraphError("Every parameter is frozen. Set requires_grad = True on those to be moved.")
        self.best, self.lowest = np.concatenate([each.numpy() for each in self.params], None, dtype=float), math.inf

    def move_to(self, vector: Array) -> None:
        parts = np.split(vector, np.cumsum([each.size for each in self.params[:-1]], dtype=int))
        for param, values in zip(self.params, parts):
            param.data = values.reshape(param.shape)

    def _loss_at(self, vector: Array, may_be_infinite: bool = False) -> Tensor:
        self.move_to(vector)
        loss = self.closure()
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise DTypeError(f"The closure must return the loss as a Tensor of one number, not {loss!r:.60}.")
        if not (math.isfinite(value := loss.item()) or (may_be_infinite and value == math.inf)):
            raise NonFiniteError(
                f"The loss is {value} at a point that SciPy tried. Keep the parameters where it is defined, with "
                "bounds= or by a change of variables such as np.exp."
            )
        if value < self.lowest:
            self.best, self.lowest = vector.copy(), value
        return loss

    def _gradient(self, value: Any, create_graph: bool = False, retain_graph: bool | None = None) -> Any:
        """With 0 for a parameter that the value does not depend on."""
        parts: Any = grad(value, self.params, None, retain_graph, create_graph, allow_unused=True)
        if all(part is None for part in parts):
            raise GraphError("The closure's loss was not computed from these parameters. Does it use another model?")
        return np.concatenate([np.zeros_like(p) if g is None else g for g, p in zip(parts, self.params)], None)

    def loss(self, vector: Array) -> float:
        return float(self._loss_at(vector, may_be_infinite=True).item())

    def loss_and_gradient(self, vector: Array) -> tuple[float, Array]:
        loss = self._loss_at(vector)
        if not loss.requires_grad:
            raise GraphError("The closure's loss has no graph. Compute it from the parameters, outside no_grad().")
        gradient = self._gradient(loss).numpy().astype(float)
        if not np.isfinite(gradient).all():
            raise NonFiniteError(
                "The gradient is infinite at a point that SciPy tried. Keep away from it with bounds=."
            )
        return loss.item(), gradient

    def hessian_times(self, vector: Array, direction: Array) -> Array:
        return self._products(vector, [direction])[0]

    def hessian(self, vector: Array) -> Array:
        return np.array(self._products(vector, np.eye(len(vector))))

    def _products(self, vector: Array, directions: Iterable[Array]) -> list[Array]:
        """The Hessian times each direction. One recorded gradient serves them all."""
        gradient = self._gradient(self._loss_at(vector), create_graph=True)
        slopes = (gradient @ direction.astype(gradient.dtype) for direction in directions)
        return [self._gradient(slope, retain_graph=True).numpy().astype(float) for slope in slopes]
