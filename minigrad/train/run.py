"""The state of a training run: stepping it an epoch at a time, measuring it, and putting it back."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, read_only
from minigrad.autograd.mode import no_grad
from minigrad.autograd.tensor import Tensor, as_tensor, wrap
from minigrad.compiler.compiled import compile, has_fast_extra
from minigrad.errors import CompileError, NonFiniteError, SettingError
from minigrad.nn import BatchNorm1d, BatchNorm2d, Buffer, Linear, Module, Sequential
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import LRScheduler
from minigrad.randomness import generator
from minigrad.train.data import in_batches
from minigrad.train.history import History

# A loss this many times the first one, or than 1 if that is larger, counts as diverged though still finite.
_BLOW_UP = 1e8

# How many steps repay tracing, and building kernels for a tiny model.
STEPS_FOR_REPLAY, STEPS_FOR_KERNELS = 300, 40_000

# A full batch of a memory-mapped array goes through the model in pieces of about this size.
_PIECE_BYTES = 4 << 20


class Snapshot(NamedTuple):
    """A run between two epochs. Arrays are never written to, so taking one copies nothing."""

    epoch: int
    arrays: list[Array]
    buffers: list[tuple[Tensor, Array]]
    state: list[dict[str, Any]]
    steps: int
    lr: float
    schedule: dict[str, Any] | None


@dataclass
class Run:
    model: Module
    loss: Callable[[Any, Any], Tensor]
    optimizer: Optimizer
    scheduler: LRScheduler | None
    training: Sequence[Array]
    validation: Sequence[Array] | None
    metrics: Mapping[str, Callable[[Array, Array], Any]]
    batch_size: int | None
    is_mapped: bool
    history: History = field(default_factory=History)
    first_loss: float | None = None
    best: dict[str, Array] | None = None  # The model's state at `history.best_epoch`.
    fallback: Callable[[Array, Array], Array] | None = None

    def __post_init__(self) -> None:
        model, loss, optimizer = self.model, self.loss, self.optimizer
        self.modules = list(model.modules())
        self.tensors = list({id(t): t for t in [*model._saved().values(), *optimizer.params]}.values())
        # Assigning to a buffer's attribute puts a new Buffer there.
        self.buffers = [(vars(m), name) for m in self.modules for name, v in vars(m).items() if isinstance(v, Buffer)]
        self.is_sum = getattr(loss, "reduction", None) == "sum"
        self.needs_pairs = any(isinstance(module, BatchNorm1d | BatchNorm2d) for module in self.modules)
        tensors = self.tensors

        def step(x: Array, y: Array) -> Array:
            for tensor in tensors:
                tensor.grad = None
            value = loss(model(wrap(x)), wrap(y))
            value.backward()
            optimizer.step()
            for tensor in tensors:
                tensor.grad = None
            return value._data.reshape(())

        self.step: Callable[[Array, Array], Array] = step
        self.piece = max(2, _PIECE_BYTES // max(1, self.training[0][:1].nbytes))
        self.in_pieces = self.is_mapped and self.batch_size is None and len(self.training[0]) > self.piece
        if self.in_pieces:
            is_weighted = getattr(loss, "ignore_index", None) is not None and getattr(loss, "weight", None) is not None
            if self.needs_pairs or is_weighted or not hasattr(loss, "reduction"):
                raise SettingError(
                    "A full batch of a memory-mapped array is added up in pieces, which batch norm, class weights "
                    "and a loss of your own do not allow. Give a batch_size, or load it with np.array(x)."
                )
            self.step = self._step_in_pieces

    def _step_in_pieces(self, x: Array, y: Array) -> Array:
        def counted(targets: Array) -> int:
            return int(np.count_nonzero(targets != getattr(self.loss, "ignore_index", np.nan)))

        total, everything = np.float64(0), counted(y)
        for tensor in self.tensors:
            tensor.grad = None
        for start in range(0, len(x), self.piece):
            rows = slice(start, start + self.piece)
            if share := counted(y[rows]) / everything:
                value = self.loss(self.model(wrap(x[rows])), wrap(y[rows])) * (1 if self.is_sum else share)
                value.backward()
                total += value.item()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    def compile(self, epochs: int, wanted: bool | None) -> None:
        """Decides from the size of the run alone, so that a resumed run does the same arithmetic."""
        parts = [*self.modules, self.loss, self.optimizer, self.optimizer.update]
        parts += [layer for module in self.modules if isinstance(module, Sequential) for layer in module]
        is_ours = all(str(getattr(part, "__module__", "")).startswith("minigrad.") for part in parts)
        steps = epochs * math.ceil(len(self.training[0]) / (self.batch_size or math.inf) or 1)
        if not self.in_pieces and (wanted or (wanted is None and is_ours and steps >= STEPS_FOR_REPLAY)):
            # What kernels save per step grows with the model, and they take a few seconds to build.
            repaid = steps * (1 + sum(tensor.size for tensor in self.tensors) / 30_000) >= STEPS_FOR_KERNELS
            has_numba = repaid and has_fast_extra()
            self.fallback = None if wanted else self.step
            self.step = compile(self.step, backend="numba" if has_numba else "numpy")

    def _batches(self) -> Iterator[tuple[Array, ...]]:
        x, y = self.training
        if self.batch_size is None:
            yield x, y
            return
        order = generator().permutation(len(x))
        # Batch norm cannot train on one example, so a lone last one joins the batch before it.
        tail = self.batch_size + 1 if self.needs_pairs and len(x) % self.batch_size == 1 else 0
        yield from in_batches(self.training, order[: max(0, len(x) - tail)], self.batch_size)
        yield from in_batches(self.training, order[-tail:], tail) if tail else ()

    def train_epoch(self) -> None:
        step, total, lr = self.step, 0.0, self.optimizer.lr
        again = getattr(step, "_again", step)
        if self.first_loss is None:  # The first step creates the optimizer's state, so its program would run once.
            step = getattr(step, "function", step)
        with np.errstate(over="ignore", invalid="ignore"):  # Divergence gets an error, not warnings first.
            for x, y in self._batches():
                try:
                    value, step = float(step(x, y)), again
                except CompileError:
                    if self.fallback is None:
                        raise
                    self.step = step = again = self.fallback  # Nobody asked to compile, so nobody should see it fail.
                    value = float(step(x, y))
                total += value if self.is_sum else value * len(x)
                if self.first_loss is None:
                    self.first_loss = value
            if not all(np.isfinite(param._data).all() for param in self.optimizer.params):
                raise NonFiniteError("The weights became NaN or infinite.")
            if value > _BLOW_UP * max(abs(self.first_loss or 0), 1):
                raise NonFiniteError(f"The loss grew from {self.first_loss:.3g} to {value:.3g}.")
            if self.validation or self.metrics:
                self._measure()
        self.history.lr.append(lr)
        self.history.loss.append(total if self.is_sum else total / len(self.training[0]))
        self.record_path()
        if self.scheduler:
            self.scheduler.step()

    def record_path(self) -> None:
        for name, parameter in self.model.named_parameters() if self.history.path else ():
            self.history.path[name].append(np.array(parameter._data))

    def predict(self, x: Array) -> Tensor:
        rows = max(self.batch_size or 1, min(self.piece, 1024))
        with no_grad(), modes(self.modules, training=False):
            parts = [as_tensor(self.model(Tensor(x[start : start + rows]))) for start in range(0, len(x), rows)]
        return wrap(np.concatenate([part._data for part in parts]))

    def _measure(self) -> None:
        x, y = self.validation or self.training
        prediction = self.predict(x)
        if self.validation:
            with no_grad():
                self.history.val_loss.append(self.loss(prediction, Tensor(y)).item())
        values = prediction.numpy()
        # A column against a vector would broadcast to a matrix in a metric written by hand.
        values = values[..., 0] if values.shape == (*y.shape, 1) else values
        targets = read_only(y[..., 0] if y.shape[1:] == (1,) and values.shape != y.shape else y)
        for name, metric in self.metrics.items():
            self.history.metrics.setdefault(name, []).append(float(metric(values, targets)))

    def note_if_best(self) -> None:
        losses, best = self.history.val_loss, self.history.best_epoch
        if best is None or losses[-1] < losses[best - 1] or math.isnan(losses[best - 1]):
            self.history.best_epoch, self.best = len(losses), self.model.state_dict()

    def snapshot(self) -> Snapshot:
        optimizer, arrays = self.optimizer, [tensor._data for tensor in self.tensors]
        schedule = self.scheduler.state_dict() if self.scheduler else None
        buffers = [(held[name], held[name]._data) for held, name in self.buffers]
        return Snapshot(len(self.history), arrays, buffers, optimizer.state[:], optimizer.steps, optimizer.lr, schedule)

    def restore(self, snapshot: Snapshot) -> None:
        for tensor, array in zip(self.tensors, snapshot.arrays):
            tensor._data, tensor.grad = array, None
        for (held, name), (buffer, array) in zip(self.buffers, snapshot.buffers):
            held[name], buffer._data = buffer, array
        self.optimizer.state[:], self.optimizer.steps, self.optimizer.lr = snapshot.state, snapshot.steps, snapshot.lr
        if self.scheduler and snapshot.schedule:
            self.scheduler.load_state_dict(snapshot.schedule)

    def forget_after(self, epoch: int) -> None:
        """Drop whatever an unfinished epoch had already added to the history."""
        history = self.history
        for values in (history.loss, history.lr, history.val_loss, *history.metrics.values()):
            del values[epoch:]
        for path in history.path.values():
            del path[epoch + 1 :]


def as_features(x: Array, model: Module) -> Array:
    """A vector is one feature per example, if that is what the model's first layer takes."""
    first = next((module for module in model.modules() if not isinstance(module, Sequential)), None)
    return x[:, None] if x.ndim == 1 and isinstance(first, Linear) and first.in_features == 1 else x


@contextmanager
def modes(modules: Sequence[Module], training: bool) -> Iterator[None]:
    """Set each module's mode, and afterwards put back the one that it had."""
    before = [module.training for module in modules]
    try:
        for module in modules:
            module.training = training
        yield
    finally:
        for module, mode in zip(modules, before):
            module.training = mode
