"""The training step that `fit` repeats: eager, compiled, or added up in pieces."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.compiler.compiled import Compiled, compile, has_fast_extra
from minigrad.errors import CompileError, SettingError
from minigrad.nn import BatchNorm1d, BatchNorm2d, Module, Sequential
from minigrad.ops.op import is_ours
from minigrad.optim import Optimizer

Loss: TypeAlias = Callable[[Any, Any], Tensor]

# How many steps repay tracing, and building kernels for a tiny model.
STEPS_FOR_REPLAY, STEPS_FOR_KERNELS = 300, 40_000


class Step:
    def __init__(self, model: Module, loss: Loss, optimizer: Optimizer) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.tensors = tensors = list({id(t): t for t in [*model._saved().values(), *optimizer.params]}.values())
        self.is_sum = getattr(loss, "reduction", None) == "sum"
        self.is_classifier = hasattr(loss, "ignore_index")
        self.has_batch_norm = any(isinstance(module, BatchNorm1d | BatchNorm2d) for module in model.modules())

        def step(x: Array, y: Array) -> Array:
            _clear_gradients(tensors)
            value = loss(model(wrap(x)), wrap(y))
            value.backward()
            optimizer.step()
            _clear_gradients(tensors)
            return value._data.reshape(())

        self._eager: Callable[[Array, Array], Array] = step
        self._compiled: Compiled | None = None
        self._must_compile = self._compiles_last_batch = False

    def compile(self, epochs: int, batches: int, wanted: bool | None) -> None:
        """Decides from the size of the run alone, so that a resumed run does the same arithmetic."""
        modules, steps = list(self.model.modules()), epochs * batches
        parts = [*modules, self.loss, self.optimizer, self.optimizer.update]
        parts += [layer for module in modules if isinstance(module, Sequential) for layer in module]
        if wanted or (wanted is None and all(map(is_ours, parts)) and steps >= STEPS_FOR_REPLAY):
            # What kernels save per step grows with the model, and they take a few seconds to build.
            is_repaid = steps * (1 + sum(tensor.size for tensor in self.tensors) / 30_000) >= STEPS_FOR_KERNELS
            self._compiled = compile(self._eager, backend="numba" if is_repaid and has_fast_extra() else "numpy")
            self._must_compile = bool(wanted)
            self._compiles_last_batch = epochs >= STEPS_FOR_REPLAY  # A short one needs a program of its own.

    def add_up_in_pieces(self, rows: int) -> None:
        """For a full batch that does not fit in memory."""
        loss = self.loss
        has_class_weights = self.is_classifier and getattr(loss, "weight", None) is not None
        if self.has_batch_norm or has_class_weights or not hasattr(loss, "reduction"):
            raise SettingError(
                "A full batch of a memory-mapped array is added up in pieces, which batch norm, class weights "
                "and a loss of your own do not allow. Give a batch_size, or load it with np.array(x)."
            )

        def counted(targets: Array) -> int:
            return int(np.count_nonzero(targets != getattr(loss, "ignore_index", np.nan)))

        def step(x: Array, y: Array) -> Array:
            total, everything = np.float64(0), counted(y)
            _clear_gradients(self.tensors)
            for start in range(0, len(x), rows):
                piece = slice(start, start + rows)
                if share := counted(y[piece]) / everything:
                    value = loss(self.model(wrap(x[piece])), wrap(y[piece])) * (1 if self.is_sum else share)
                    value.backward()
                    total += value.item()
            self.optimizer.step()
            _clear_gradients(self.tensors)
            return total

        self._eager = step

    def losses(self, batches: Iterable[tuple[Array, ...]], is_first: bool) -> Iterator[tuple[float, int]]:
        """Step on each batch, and yield its loss and its size. Nothing else may touch the model meanwhile."""
        later = self._compiled._call_unguarded if self._compiled else self._eager
        # The very first step creates the optimizer's state, so a program for it would run only once.
        step = self._eager if is_first else self._compiled or self._eager
        usual_size = 0
        for x, y in batches:
            usual_size = usual_size or len(x)
            if len(x) != usual_size and not self._compiles_last_batch:
                yield float(self._eager(x, y)), len(x)
                continue
            try:
                value = step(x, y)
            except CompileError:
                if self._must_compile or not self._compiled:
                    raise
                self._compiled, later = None, self._eager  # Nobody asked to compile, so nobody should see it fail.
                value = later(x, y)
            step = later
            yield float(value), len(x)


def _clear_gradients(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None
