"""The training step that `fit` repeats: eager, compiled, or added up in pieces."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from minigrad import nn
from minigrad.arrays import Array, Function
from minigrad.autograd import Tensor, clear_gradients
from minigrad.autograd.diagnose import in_fits_loss
from minigrad.autograd.tensor import wrap
from minigrad.errors import CompileError, DataError, DTypeError, SettingError
from minigrad.nn.module import saved_tensors
from minigrad.nn.reduction import divisors
from minigrad.ops import plain
from minigrad.ops.guard import is_ours
from minigrad.optim import Optimizer
from minigrad.transforms.scan import scan_first

Loss: TypeAlias = Callable[[Any, Any], Tensor]
Weighed: TypeAlias = tuple[Any, Any]  # A batch's loss, and its weight among the batches or None if it is a sum.

# How many steps repay tracing, and building kernels for a tiny model.
STEPS_FOR_REPLAY, STEPS_FOR_KERNELS = 300, 3000


def weighed(loss: Loss, prediction: Any, target: Array) -> Weighed:
    """Call a loss. Ours say what they divided by. Any other counts as a mean over the examples, unless it says not."""
    seen: list[tuple[Tensor, Any]] = []
    tokens = divisors.set(seen), in_fits_loss.set(True)
    try:
        value = loss(prediction, wrap(target))
    finally:
        divisors.reset(tokens[0])
        in_fits_loss.reset(tokens[1])
    if not isinstance(value, Tensor):
        raise DTypeError(f"The loss must return a Tensor computed from the prediction, not {type(value).__name__}.")
    for reduced, weight in seen:
        if reduced is value:
            return value, weight
    return value, None if getattr(loss, "reduction", None) == "sum" else len(target)


def combined(batches: Iterable[Weighed]) -> float:
    """The loss of all the batches together."""
    total, weights, is_mean = 0.0, 0.0, False
    for value, weight in batches:
        if weight is None:
            total += float(value)
        else:
            is_mean = True
            total += float(value) * float(weight)
            weights += float(weight)
    if is_mean and not weights:
        raise DataError("Every label is ignored or has a weight of 0, so there is no loss. Check ignore_index.")
    return total / weights if is_mean else total


def _parts(model: nn.Module) -> list[Any]:
    modules = list(model.modules())
    return modules + [layer for module in modules if isinstance(module, nn.Sequential) for layer in module]


def may_mix_examples(model: nn.Module, training: bool) -> bool:
    """Only of our own layers can we know that an example's output does not depend on the rest of its batch."""

    def mixes(part: Any) -> bool:
        if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d) and (training or part.running_mean is None):
            return True
        return not is_ours(part) or getattr(part, "axis", -1) not in (-1, 1) or getattr(part, "start_axis", 1) < 1

    return any(map(mixes, _parts(model)))


def prediction_first(function: Any) -> Any:
    """scikit-learn and Keras write their metrics and losses as `f(y_true, y_pred)`."""
    try:
        first = next(iter(inspect.signature(getattr(function, "forward", function)).parameters), None)
    except ValueError:  # Some compiled functions do not say.
        return function
    if first != "y_true":
        return function

    def swapped(prediction: Any, target: Any) -> Any:
        return function(target, prediction)

    vars(swapped).update(reduction=getattr(function, "reduction", None), __wrapped__=function)
    return swapped


def _nothing() -> None:
    pass


class Step:
    def __init__(self, model: nn.Module, loss: Loss, optimizer: Optimizer) -> None:
        loss = prediction_first(loss)
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.tensors = tensors = list({id(t): t for t in [*saved_tensors(model).values(), *optimizer.params]}.values())
        self.has_batch_norm = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
        self.is_batch_size_free = not may_mix_examples(model, training=True) and is_ours(getattr(loss, "func", loss))

        def step(x: Array, y: Array, before_update: Callable[[], None] = _nothing) -> Weighed:
            clear_gradients(tensors)
            value, weight = weighed(loss, model(wrap(x)), y)
            value.backward()
            before_update()
            optimizer.step()
            clear_gradients(tensors)
            return plain(value).reshape(()), weight

        self.eager: Callable[..., Weighed] = step
        self._one: Function = step  # One step, compiled or not.
        self._many: Function | None = None  # A compiled scan over many.
        self._backend: str | None = "eager"
        self._must_compile = self._compiles_last_batch = False
        self._longest_stack, self._refusals = 1, 0

    @property
    def backend(self) -> str:
        """How it now takes most steps: "eager", "numpy" or "llvm"."""
        found = [getattr(each, "latest_backend", None) for each in (self._many, self._one)]
        return next(filter(None, found), "eager")

    def users_parts(self) -> list[Any]:
        parts = [*_parts(self.model), self.loss, self.optimizer.update]
        return [part for part in parts if not is_ours(part)]

    def choose_backend(self, steps: int, epochs: int, size: int, longest_stack: int, must_compile: bool) -> None:
        """For this many steps with no change of settings. Only sizes decide, so a resumed run rounds alike."""
        try:
            from minigrad.compiler import compiled
        except ImportError:
            if must_compile:
                raise
            return
        # What a kernel saves on each step grows with the model, and with the batch.
        weights = sum(tensor.size for tensor in self.tensors)
        saving = 1 + weights / 30_000 + weights * size / 100_000
        backend = None if steps * saving >= STEPS_FOR_KERNELS and compiled.has_kernels() else "numpy"
        backend = backend if must_compile or steps >= STEPS_FOR_REPLAY else "eager"
        self._must_compile, self._longest_stack = must_compile, longest_stack
        self._compiles_last_batch = epochs >= STEPS_FOR_REPLAY  # A short one needs a program of its own.
        if backend != self._backend:
            self.forget_programs()
            self._backend, eager, optimizer, tensors = backend, self.eager, self.optimizer, self.tensors

            def many(count: Any, *stacks: Array) -> Any:
                written = [optimizer, *(each for each in tensors if each.requires_grad or isinstance(each, nn.Buffer))]
                return scan_first(count, lambda _, batch: (None, eager(*map(plain, batch))), list(stacks), written)

            options = {"kernels_at_once": True, "is_asked_for": must_compile}
            self._one = eager if backend == "eager" else compiled.Compiled(eager, backend, **options)
            if backend is None and longest_stack > 1:
                self._many = compiled.Compiled(many, backend, **options)

    def forget_programs(self) -> None:
        self._backend, self._one, self._many, self._refusals = "eager", self.eager, None, 0

    def add_up_in_pieces(self, rows: int) -> None:
        """For a full batch that does not fit in memory."""
        if not self.is_batch_size_free:
            raise SettingError(
                "A full batch of a memory-mapped array is added up in pieces. Batch norm, or a layer or a loss of "
                "your own, might give another result that way. Give a batch_size, or load it with np.array(x)."
            )

        def step(x: Array, y: Array, before_update: Callable[[], None] = _nothing) -> Weighed:
            pieces = []
            clear_gradients(self.tensors)
            for start in range(0, len(x), rows):
                value, weight = weighed(self.loss, self.model(wrap(x[start : start + rows])), y[start : start + rows])
                (value if weight is None else value * float(weight)).backward()
                pieces.append((value.item(), weight))
            whole, weights = combined(pieces), [float(weight) for _, weight in pieces if weight is not None]
            for tensor in self.tensors:
                if weights and tensor.grad is not None:
                    tensor.grad = tensor.grad / sum(weights)
            before_update()
            self.optimizer.step()
            clear_gradients(self.tensors)
            return whole, None

        self.eager = self._one = step

    def losses(
        self, stacks: Iterable[tuple[Array, ...]], first_step: Function | None, one_by_one: bool
    ) -> Iterator[Weighed]:
        """Step on each batch. Unless `one_by_one`, losses between the first and the last may come combined."""
        usual_size = 0
        for xs, ys in stacks:
            usual_size = usual_size or xs.shape[1]
            if first_step:  # It creates the optimizer's state, so a program for it would run only once.
                yield first_step(xs[0], ys[0])
                xs, ys, first_step = xs[1:], ys[1:], None
            if not len(xs) or (xs.shape[1] != usual_size and not self._compiles_last_batch):
                yield from map(self.eager, xs, ys)
            elif xs.shape[1] == usual_size and not one_by_one and (stacked := self._many_steps(xs, ys)):
                yield from _rest_and_last(*stacked)
            else:
                yield from map(self._one_step, xs, ys)

    def _many_steps(self, *stacks: Array) -> list[Any] | None:
        """The losses and their weights, or None if the steps must be taken one at a time."""
        if self._many is None:
            return None
        count = len(stacks[0])
        whole = (
            stacks
            if count == self._longest_stack
            else [np.resize(x, (self._longest_stack, *x.shape[1:])) for x in stacks]
        )
        try:
            return [each if each is None else plain(each)[:count] for each in self._many(np.int64(count), *whole)]
        except CompileError:  # As when a layer that was frozen has no optimizer's state yet.
            self._refusals += 1
            self._many = self._many if self._refusals < 3 else None
            return None

    def _one_step(self, x: Array, y: Array) -> Weighed:
        try:
            return self._one(x, y)  # type: ignore[no-any-return]
        except CompileError:
            if self._must_compile or self._one is self.eager:
                raise
            self._one, self._many = self.eager, None  # Nobody asked to compile, so nobody should see it fail.
            return self.eager(x, y)


def _rest_and_last(values: Array, weights: Array | None) -> Iterator[Weighed]:
    if len(values) > 1:
        rest = values[:-1].astype(float)
        if weights is None:
            yield rest.sum(), None
        else:
            total = np.add.reduce(weights[:-1], dtype=float)
            yield np.add.reduce(rest * weights[:-1]) / (total or 1), total
    yield values[-1], None if weights is None else weights[-1]
