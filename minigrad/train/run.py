"""The state of a training run: stepping it an epoch at a time, measuring it, and putting it back."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad import mistakes, tree
from minigrad.arrays import Array, read_only
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.mode import grad_mode
from minigrad.errors import GraphError, NonFiniteError, ShapeError
from minigrad.nn import Module
from minigrad.nn.module import saved_tensors
from minigrad.ops import plain
from minigrad.ops.stand_in import all_finite
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from minigrad.randomness import drawing_from, generator
from minigrad.state import Snapshot, Stateful, with_parts
from minigrad.train import checks
from minigrad.train.data import batches_per_stack, in_stacks, one_by_one
from minigrad.train.history import History
from minigrad.train.modes import in_mode
from minigrad.train.step import Loss, Step, Weighed, combined, prediction_first, weighed
from minigrad.transforms.reachable import reachable

# A loss this many times the first one, or than 1 if that is larger, counts as diverged though still finite.
_BLOW_UP = 1e8

# A full batch of a memory-mapped array goes through the model in pieces of about this size.
_PIECE_BYTES = 4 << 20

# Where we choose the size of a batch to evaluate, this bounds the memory that the hidden layers take.
MOST_ROWS = 1024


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
    records_steps: bool = False  # Whether the path has a point for every step, and not just for every epoch.
    best: dict[str, Array] | None = None  # The model's state at `history.best_epoch`.
    changed_at: int | None = None  # The last epoch after which a callback or a schedule changed a setting.
    failed_at: tuple[float, int] = (0.0, 0)  # The learning rate then, and the epoch that the model went back to.

    def __post_init__(self) -> None:
        self.step = Step(self.model, self.loss, self.optimizer)
        self.metrics = {name: prediction_first(metric) for name, metric in self.metrics.items()}
        self.modules, self.users_parts = list(self.model.modules()), self.step.users_parts()
        self.piece = rows_per_piece(self.training[0])
        # Whether the model, and then the loss, has shown that it needs a graph even to be measured.
        self._graphs_needed = 0
        self._choose_again_at: float = 0
        self.find_state()

    def find_state(self) -> None:
        """Call this again when the objects that have state may have changed."""
        parts = (self.model, self.loss, self.optimizer, self.scheduler)
        self.stateful = with_parts(part for part in parts if isinstance(part, Stateful))
        self._first_snapshot = Snapshot(self.stateful)
        self._settings: list[Any] | None = None

    def named_modules(self) -> dict[str, Module]:
        """Those of the model and of the loss."""
        roots = {name: part for name, part in (("model", self.model), ("loss", self.loss)) if isinstance(part, Module)}
        return {f"{root}.{name}".rstrip("."): each for root in roots for name, each in roots[root].named_modules()}

    def named_tensors(self) -> dict[str, Tensor]:
        """Each once: the model's, then any others that the optimizer steps, then the loss's."""
        pairs = [(f"model.{name}", tensor) for name, tensor in saved_tensors(self.model).items()]
        pairs += [(f"optimizer.params[{i}]", param) for i, param in enumerate(self.optimizer.params)]
        if isinstance(self.loss, Module):
            pairs += [(f"loss.{name}", tensor) for name, tensor in saved_tensors(self.loss).items()]
        first_names = {id(tensor): name for name, tensor in reversed(pairs)}
        return {name: tensor for name, tensor in pairs if first_names[id(tensor)] == name}

    def snapshot(self) -> Snapshot:
        return self._first_snapshot.retaken()

    def choose_step(self, epochs: int, compile: bool | None, is_mapped: bool) -> None:
        is_in_pieces = is_mapped and self.batch_size is None and len(self.training[0]) > self.piece
        if is_in_pieces:
            self.step.add_up_in_pieces(self.piece)
        self._epochs, self._must_compile = epochs, bool(compile)
        self._may_compile = not is_in_pieces and compile is not False

    def _choose_backend(self) -> None:
        """A changed setting needs a new program. To repay that, the settings must have lasted for a while."""
        examples, epochs, self._choose_again_at = len(self.training[0]), self._epochs, math.inf
        if self.changed_at is not None:  # Count the epochs since then, this one too, down to a power of two.
            epochs = 2 ** int(math.log2(1 + len(self.history) - self.changed_at))
            self._choose_again_at = self.changed_at + 2 * epochs - 1
        size = min(self.batch_size or examples, examples)
        stack = batches_per_stack(self.training, size)
        self.step.choose_backend(epochs * math.ceil(examples / size), epochs, size, stack, self._must_compile)

    def note_any_change(self) -> None:
        """Call this after an epoch in which the user's code has run."""
        if not self._may_compile:
            return
        before, self._settings = self._settings or [], self._settings_now()
        if len(before) != len(self._settings) or not all(map(_is_same_setting, before, self._settings)):
            self.changed_at, self._choose_again_at = len(self.history), 0
            self.step.forget_programs()

    def _settings_now(self) -> list[Any]:
        """What a program takes to be fixed."""
        owners = [*self.modules, self.optimizer, *[self.loss] * isinstance(self.loss, Module)]
        values = [
            value for each in owners for key, value in vars(each).items() if key not in Optimizer.state_attributes
        ]
        if self.users_parts:  # Their code may read anything that it can reach, such as a global.
            reached = reachable(self.users_parts)
            values += [each.tobytes() if type(each) is np.ndarray and each.size < 1 << 16 else each for each in reached]
        return [*values, *(tensor.requires_grad for tensor in self.step.tensors)]

    def _stacks(self, data: Sequence[Array], size: int | None, shuffle: bool) -> Iterator[tuple[Array, ...]]:
        count = len(data[0])
        if size is None:
            yield tuple([array[None] for array in data])
            return
        order = generator().permutation(count) if shuffle else np.arange(count)
        tail = size + 1 if self._joins_the_last(count, size) else 0
        yield from in_stacks(data, order[: max(0, count - tail)], size)
        yield from in_stacks(data, order[-tail:], tail) if tail else ()

    def _joins_the_last(self, count: int, size: int) -> bool:
        """Batch norm cannot train on one example, so a lone last one joins the batch before it."""
        return self.step.has_batch_norm and count % size == 1

    def train_epoch(self) -> None:
        if self._settings is None:
            for module in self.modules:  # A module gets this attribute when its mode is first set, which is no change.
                module.training = module.training
            self._settings = self._settings_now()
        if self._may_compile and len(self.history) >= self._choose_again_at:
            self._choose_backend()
        lr, stacks = self.optimizer.lr, self._stacks(self.training, self.batch_size, shuffle=True)
        with np.errstate(over="ignore", invalid="ignore"):  # Divergence gets an error, not warnings first.
            losses = self.step.losses(stacks, self._first_step if self.first_loss is None else None, self.records_steps)
            loss = combined(self._watched(map(self._recorded, losses) if self.records_steps else losses))
            if not all(all_finite(plain(param)) for param in self.optimizer.params):
                raise NonFiniteError("The weights became NaN or infinite.")
            if self.validation or self.metrics:
                self.measure()
        self.history.backend = self.step.backend
        self.history.lr.append(lr)
        self.history.loss.append(loss)
        if not self.records_steps:
            self.record_path()
        self._step_schedule((self.history.val_loss or self.history.loss)[-1])

    def _first_step(self, x: Array, y: Array) -> Weighed:
        """It shows how the model is put together, so it looks for mistakes before it changes a weight."""

        def check() -> None:
            checks.check_what_is_trained(self.model, self.loss, self.optimizer)
            if self.batch_size is not None:
                mistakes.check_batch_axis(sequences, len(x), try_on)

        def try_on(rows: int) -> None:
            with in_mode(self.modules, training=False), drawing_from(np.random.default_rng(0)):
                self.evaluated(x[np.arange(rows) % len(x)], None)

        with mistakes.noting_sequences() as sequences:
            return self.step.eager(x, y, check)

    def _step_schedule(self, loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler:
            self.scheduler.step()

    def _watched(self, losses: Iterator[Weighed]) -> Iterator[Weighed]:
        last = next(losses)
        if self.first_loss is None:
            self.first_loss = float(last[0])
        yield last
        for last in losses:
            yield last
        if last[0] > _BLOW_UP * max(abs(self.first_loss), 1):
            raise NonFiniteError(f"The loss grew from {self.first_loss:.3g} to {float(last[0]):.3g}.")

    def _recorded(self, loss: Weighed) -> Weighed:
        self.record_path()
        return loss

    def record_path(self) -> None:
        if self.history.path:
            for name, parameter in self.model.named_parameters():
                self.history.path[name].append(np.array(plain(parameter)))

    def measure(self) -> None:
        """Add the validation loss and the metrics to the history. The batches are the size that training uses."""
        data, size = self.validation or self.training, self.batch_size
        if self.step.is_batch_size_free:  # Then the size that is quickest, within bounded memory, gives the same.
            size = max(size or 1, min(self.piece, MOST_ROWS))
        predictions, losses = [], []
        with in_mode(self.modules, training=False):
            for x, y in one_by_one(self._stacks(data, size, shuffle=False)):
                prediction, loss = self.evaluated(x, y if self.validation else None)
                predictions += [plain(as_tensor(prediction))] if self.metrics else []
                losses.append(loss)
        if self.validation:
            self.history.val_loss.append(combined(losses))
        if not self.metrics:
            return
        values, y = read_only(np.concatenate(predictions)), data[1]
        # A column against a vector would broadcast to a matrix in a metric written by hand.
        values = values[..., 0] if values.shape == (*y.shape, 1) else values
        targets = read_only(y[..., 0] if y.shape[1:] == (1,) and values.shape != y.shape else y)
        for name, metric in self.metrics.items():
            self.history.metrics.setdefault(name, []).append(_one_number(metric(values, targets), name))

    def evaluated(self, x: Array, y: Array | None) -> tuple[Any, Weighed]:
        """The prediction, and its loss. Nothing is recorded, unless the model or the loss takes gradients itself."""
        while True:
            try:
                with grad_mode(self._graphs_needed > 0):
                    prediction = self.model(Tensor(x))
                if y is None:
                    return prediction, (0.0, None)
                with grad_mode(self._graphs_needed > 1):
                    value, weight = weighed(self.step.loss, prediction, y)
                return prediction, (value.item(), weight)
            except GraphError:
                if self._graphs_needed == 2:
                    raise
                self._graphs_needed += 1

    def note_if_best(self) -> None:
        losses, best = self.history.val_loss, self.history.best_epoch
        is_first_finite = best is not None and math.isfinite(losses[-1]) and not math.isfinite(losses[best - 1])
        if best is None or is_first_finite or losses[-1] < losses[best - 1]:
            self.history.best_epoch, self.best = len(losses), self.model.state_dict()

    def forget_after(self, epoch: int) -> None:
        """Drop whatever an unfinished epoch had already added to the history."""
        history = self.history
        for values in (history.loss, history.lr, history.val_loss, *history.metrics.values()):
            del values[epoch:]
        count = len(self.training[0])
        size = self.batch_size or count
        steps = max(1, math.ceil(count / size) - self._joins_the_last(count, size))
        for path in history.path.values():
            del path[epoch * (steps if self.records_steps else 1) + 1 :]


def _is_same_setting(a: Any, b: Any) -> bool:
    is_plain = all(type(leaf) in (int, float, str, bytes) for leaf in tree.leaves((a, b))) if a is not b else False
    return a is b or (is_plain and a == b)


def _one_number(result: Any, name: str) -> float:
    if result is None or math.prod(np.shape(result)) != 1:
        found = "None" if result is None else f"shape {np.shape(result)}"
        raise ShapeError(f"The metric {name!r} must return one number, but returned {found}. Return its .mean(), say.")
    return float(np.asarray(result).item())


def rows_per_piece(x: Array) -> int:
    return max(2, _PIECE_BYTES // max(1, int(x[:1].nbytes)))
