"""`minimize`: SciPy's optimizers, such as L-BFGS, on a model's parameters."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd import Tensor, grad
from minigrad.errors import (
    CompileError,
    DTypeError,
    GraphError,
    NonFiniteError,
    SettingError,
    needs_extra,
    raise_if_interruption,
)
from minigrad.optim.optimizer import distinct_parameters
from minigrad.state import uninterrupted

_NEED_NO_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_NEED_THE_HESSIAN = ("dogleg", "trust-exact")
_USE_ITS_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_TWENTY_MORE_STEPS = {"method": "L-BFGS-B", "tol": 0, "options": {"maxiter": 20}}
_CALLS_BEFORE_COMPILING = 25
_STAY_DEFINED = "Keep the parameters where it is defined, with bounds= or by a change of variables such as np.exp."


def minimize(closure: Callable[[], Tensor], params: Any, method: Any = "L-BFGS-B", **options: Any) -> Any:
    """Move `params` to a minimum of `closure()`, and return SciPy's result. Look at its `.success`.

    closure: returns the loss. It does not call backward(), and must give the same loss for the same weights.
    params: a Module or its parameters. Frozen ones stay as they are, and no `.grad` is touched.
    options: for `scipy.optimize.minimize`, which sees all the parameters as one vector: `options={"maxiter": 50}`.

    After an error or Ctrl-C the parameters have the lowest loss so far. With `constraints`, they are as they began.
    """
    with needs_extra("scipy"):
        import scipy.optimize
    given = distinct_parameters(params.parameters() if hasattr(params, "parameters") else params)
    problem, name = _Problem(closure, given), str(method).lower()
    derivatives: dict[str, Any] = {} if name in _NEED_NO_GRADIENT else {"jac": True}
    derivatives |= {"hess": problem.hessian} if name in _NEED_THE_HESSIAN else {}
    derivatives |= {"hessp": problem.hessian_times} if name in _USE_ITS_PRODUCTS else {}
    objective, start = problem.loss_and_gradient if derivatives else problem.loss, problem.best
    narrow = [each for each in given if each.dtype == np.float32]
    try:
        for param in narrow:  # SciPy's tolerances and line searches need the digits of float64.
            param.astype_(np.float64)
        with np.errstate(all="ignore"):  # A trial step may overflow.
            result = problem.solve(scipy.optimize.minimize, objective, {"method": method} | derivatives | options)
    except BaseException:
        # The lowest loss may have been at a point that breaks the constraints.
        uninterrupted(lambda: problem.move_to(start if options.get("constraints") else problem.best, narrow))
        raise
    uninterrupted(lambda: problem.move_to(result.x, narrow))
    return result


class _Shortcut:
    """A function that is compiled once it has been wanted often enough. It gives None where eager code must serve."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._calls = function, 0
        self._compiled: Any = None

    def __call__(self, *vectors: Array) -> Any:
        self._calls += 1
        try:
            if self._calls == _CALLS_BEFORE_COMPILING:
                from minigrad.compiler.compiled import Compiled

                self._compiled = Compiled(self._function, None, is_asked_for=False)
            if self._compiled is not None and self._compiled.traces <= 3:  # More means that something keeps changing.
                return self._compiled(*vectors)
        except Exception as error:  # Eager code will raise it again if it is real.
            raise_if_interruption(error)
            self._compiled = None if isinstance(error, CompileError) else self._compiled
        return None


class _Problem:
    """The loss and its derivatives, as functions of one float64 vector."""

    def __init__(self, closure: Callable[[], Tensor], params: list[Tensor]) -> None:
        self.closure, self.params = closure, [each for each in params if each.requires_grad]
        if not self.params:
            raise GraphError("Every parameter is frozen. Set requires_grad = True on those to be moved.")
        self.best, self.lowest = np.concatenate([each.numpy() for each in self.params], None, dtype=float), math.inf
        self.steps_back, self.undefined_at = False, np.full_like(self.best, np.nan)
        self.first: float | None = None  # The loss where the current search began.
        self._quick_loss = _Shortcut(lambda vector: self._closure_at(vector).detach())
        self._quick_both = _Shortcut(lambda vector: ((loss := self._closure_at(vector)).detach(), self._gradient(loss)))
        self._quick_product = _Shortcut(
            lambda vector, direction: next(self._products(self._closure_at(vector), [direction]))
        )

    def solve(self, search: Callable[..., Any], objective: Callable[[Array], Any], options: dict[str, Any]) -> Any:
        """SciPy reports success once progress is slow, as it also is in a narrow valley. So check, and go on."""
        tolerances = [x for key, x in (options | (options.get("options") or {})).items() if key.endswith("tol") and x]
        start, has_gradient = self.best, objective != self.loss
        for _ in range(10):
            self.steps_back = has_gradient and not options.get("constraints")
            result = search(objective, start.copy(), **options)
            self.first = None
            result.fun = self.loss(result.x)
            if not result.success or options.get("constraints"):
                return result
            self.steps_back, jac = True, has_gradient or "3-point"
            start = search(objective, result.x, jac=jac, bounds=options.get("bounds"), **_TWENTY_MORE_STEPS).x
            if has_gradient and np.allclose(start, self.undefined_at, atol=1e-10):
                raise NonFiniteError(f"The search ended right beside a loss that is not finite. {_STAY_DEFINED}")
            fall, slack = result.fun - self.loss(start), max([1e-6, *tolerances]) * max(abs(result.fun), 1)
            if fall <= min(slack, abs(result.fun) / 10):  # The second limit is for a loss in very small units.
                break
        if fall > slack:
            result.update(success=False, message="The loss still falls where SciPy stops. Standardize the inputs.")
        return result

    def move_to(self, vector: Array, back_to_float32: Iterable[Tensor] = ()) -> None:
        parts = np.split(vector, np.cumsum([each.size for each in self.params[:-1]], dtype=int))
        for param, values in zip(self.params, parts):
            param.data = values.reshape(param.shape)
        for param in back_to_float32:
            param.astype_(np.float32)

    def _closure_at(self, vector: Array) -> Tensor:
        self.move_to(vector)
        return self.closure()

    def _as_told_to_scipy(self, vector: Array, value: float, may_be_infinite: bool = False) -> float:
        if self.steps_back and self.first is not None and not value < (high := 1e6 * (abs(self.first) + 1)):
            # The step went much too far. Told of 1e300, SciPy would shrink it to nothing and call that converging.
            self.undefined_at = self.undefined_at if math.isfinite(value) else vector.copy()
            return high
        if not (math.isfinite(value) or (may_be_infinite and value == math.inf)):
            raise NonFiniteError(f"The loss is {value} at a point that SciPy tried. {_STAY_DEFINED}")
        if value < self.lowest:
            self.best, self.lowest = vector.copy(), value
        return value

    def _loss_at(self, vector: Array, may_be_infinite: bool = False) -> Tensor:
        loss = self._closure_at(vector)
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise DTypeError(f"The closure must return the loss as a Tensor of one number, not {loss!r:.60}.")
        if (value := self._as_told_to_scipy(vector, loss.item(), may_be_infinite)) != loss.item():
            return value + 0 * self.params[0].sum()
        if self.first is None:
            self.first = value
            if not math.isclose(value, again := self.closure().item(), rel_tol=1e-12):
                raise SettingError(
                    f"The closure gave the losses {value} and {again} for the same weights. Call model.eval() to turn "
                    "dropout off, and draw any batch or noise outside the closure. For a noisy loss, use SGD or Adam."
                )
        return loss

    def _gradient(self, value: Any, create_graph: bool = False, retain_graph: bool | None = None) -> Any:
        """With 0 for a parameter that the value does not depend on."""
        parts: Any = grad(value, self.params, None, retain_graph, create_graph, allow_unused=True)
        if all(part is None for part in parts):
            raise GraphError("The closure's loss was not computed from these parameters. Does it use another model?")
        return np.concatenate([np.zeros_like(p) if g is None else g for g, p in zip(parts, self.params)], None)

    def loss(self, vector: Array) -> float:
        if self.first is not None and (loss := self._quick_loss(vector)) is not None:
            return self._as_told_to_scipy(vector, loss.item(), may_be_infinite=True)
        return float(self._loss_at(vector, may_be_infinite=True).item())

    def loss_and_gradient(self, vector: Array) -> tuple[float, Array]:
        if self.first is not None and (both := self._quick_both(vector)) is not None:
            if (value := self._as_told_to_scipy(vector, both[0].item())) != both[0].item():
                return value, np.zeros_like(vector)
            if np.isfinite(slopes := both[1].numpy()).all():
                return value, slopes.astype(float)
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
        product = self._quick_product(vector, direction)
        if product is None or not np.isfinite(product.numpy()).all():
            product = next(self._products(self._loss_at(vector), [direction]))
        return product.numpy().astype(float)

    def hessian(self, vector: Array) -> Array:
        return np.array([row.numpy() for row in self._products(self._loss_at(vector), np.eye(len(vector)))], float)

    def _products(self, loss: Tensor, directions: Iterable[Array]) -> Iterator[Tensor]:
        """The Hessian times each direction. One recorded gradient serves them all."""
        gradient = self._gradient(loss, create_graph=True)
        return (self._gradient(gradient @ each.astype(gradient.dtype), retain_graph=True) for each in directions)
