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
from minigrad.errors import NonFiniteError, ShapeError
from minigrad.nn import Buffer, Linear, Module, Sequential
from minigrad.nn.module import set_mode
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import LRScheduler
from minigrad.randomness import generator
from minigrad.train.data import in_batches
from minigrad.train.history import History
from minigrad.train.step import Loss, Step

# A loss this many times the first one, or than 1 if that is larger, counts as diverged though still finite.
_BLOW_UP = 1e8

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
    loss: Loss
    optimizer: Optimizer
    scheduler: LRScheduler | None
    training: Sequence[Array]
    validation: Sequence[Array] | None
    metrics: Mapping[str, Callable[[Array, Array], Any]]
    batch_size: int | None
    history: History = field(default_factory=History)
    first_loss: float | None = None
    best: dict[str, Array] | None = None  # The model's state at `history.best_epoch`.

    def __post_init__(self) -> None:
        self.step = Step(self.model, self.loss, self.optimizer)
        self.modules, self.tensors = list(self.model.modules()), self.step.tensors
        # Assigning to a buffer's attribute puts a new Buffer there.
        self.buffers = [(vars(m), name) for m in self.modules for name, v in vars(m).items() if isinstance(v, Buffer)]
        self.piece = max(2, _PIECE_BYTES // max(1, self.training[0][:1].nbytes))

    def choose_step(self, epochs: int, compile: bool | None, is_mapped: bool) -> None:
        examples = len(self.training[0])
        if is_mapped and self.batch_size is None and examples > self.piece:
            self.step.add_up_in_pieces(self.piece)
        else:
            self.step.compile(epochs, math.ceil(examples / (self.batch_size or examples)), compile)

    def _batches(self) -> Iterator[tuple[Array, ...]]:
        x, y = self.training
        if self.batch_size is None:
            yield x, y
            return
        order = generator().permutation(len(x))
        # Batch norm cannot train on one example, so a lone last one joins the batch before it.
        tail = self.batch_size + 1 if self.step.has_batch_norm and len(x) % self.batch_size == 1 else 0
        yield from in_batches(self.training, order[: max(0, len(x) - tail)], self.batch_size)
        yield from in_batches(self.training, order[-tail:], tail) if tail else ()

    def train_epoch(self) -> None:
        total, lr, is_sum = 0.0, self.optimizer.lr, self.step.is_sum
        with np.errstate(over="ignore", invalid="ignore"):  # Divergence gets an error, not warnings first.
            for value, size in self.step.losses(self._batches(), is_first=self.first_loss is None):
                total += value if is_sum else value * size
                if self.first_loss is None:
                    self.first_loss = value
            if not all(np.isfinite(param._data).all() for param in self.optimizer.params):
                raise NonFiniteError("The weights became NaN or infinite.")
            if value > _BLOW_UP * max(abs(self.first_loss or 0), 1):
                raise NonFiniteError(f"The loss grew from {self.first_loss:.3g} to {value:.3g}.")
            if self.validation or self.metrics:
                self._measure()
        self.history.lr.append(lr)
        self.history.loss.append(total if is_sum else total / len(self.training[0]))
        self.record_path()
        if self.scheduler:
            self.scheduler.step()

    def record_path(self) -> None:
        if self.history.path:
            for name, parameter in self.model.named_parameters():
                self.history.path[name].append(np.array(parameter._data))

    def predict(self, x: Array) -> Tensor:
        rows = max(self.batch_size or 1, min(self.piece, 1024))
        with no_grad(), in_mode(self.modules, training=False):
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
            self.history.metrics.setdefault(name, []).append(_one_number(metric(values, targets), name))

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


def _one_number(result: Any, name: str) -> float:
    if result is None or math.prod(np.shape(result)) != 1:
        found = "None" if result is None else f"shape {np.shape(result)}"
        raise ShapeError(f"The metric {name!r} must return one number, but returned {found}. Return its .mean(), say.")
    return float(np.asarray(result).item())


def as_features(x: Array, model: Module) -> Array:
    """A vector is one feature per example, if that is what the model's first layer takes."""
    first = next((module for module in model.modules() if not isinstance(module, Sequential)), None)
    return x[:, None] if x.ndim == 1 and isinstance(first, Linear) and first.in_features == 1 else x


@contextmanager
def in_mode(modules: Sequence[Module], training: bool) -> Iterator[None]:
    """Set the mode of a model, given as `model.modules()`, and afterwards give each module back its own."""
    before = [module.training for module in modules]
    try:
        if any(type(module).train is not Module.train for module in modules):
            set_mode(modules[0], training)
        else:  # The same, without walking the model on every epoch.
            for module in modules:
                module.training = training
        yield
    finally:
        for module, mode in zip(modules, before):
            module.training = mode
