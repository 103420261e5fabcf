"""What happened in each epoch of a run, and showing that as the run goes."""

import importlib.util
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from minigrad.errors import needs_extra


@dataclass(repr=False)
class History:
    """Each list has one value per epoch.

    loss: the training loss over the epoch's batches, each taken before its step.
    val_loss, metrics: measured after the epoch, in evaluation mode.
    path: with `record_path`, each parameter's values at the start and after every epoch, or every step.
    best_epoch: with `patience`, the epoch whose weights a finished run ends with, counted from 1.
    backend: how the last epoch ran: "eager", "numpy" or "llvm". To learn why it was eager, pass `compile=True`.
    """

    loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    path: dict[str, list[NDArray[Any]]] = field(default_factory=dict)
    best_epoch: int | None = None
    backend: str = field(default="eager", compare=False)

    def __len__(self) -> int:
        return len(self.loss)

    def _columns(self) -> dict[str, list[float]]:
        return {"loss": self.loss} | ({"val_loss": self.val_loss} if self.val_loss else {}) | self.metrics

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each epoch."""
        with needs_extra("examples"):
            import pandas as pd
        return pd.DataFrame(self._columns() | {"lr": self.lr}, index=pd.RangeIndex(1, len(self) + 1, name="epoch"))

    def latest(self) -> str:
        """The last epoch's figures, as a line of text."""
        return ", ".join(f"{name} {values[-1]:.5g}" for name, values in self._columns().items() if values)

    def __repr__(self) -> str:
        return f"History({len(self)} epochs{', ' if self else ''}{self.latest()})"


_LONG_RUN_SECONDS = 2.0


class Progress:
    """A bar where one can be drawn, and otherwise ten lines. With `show=None`, only once the run is long."""

    def __init__(self, epochs: int, show: bool | None) -> None:
        self.epochs, self.show = epochs, show
        self.next_look = time.monotonic() + (0 if show else _LONG_RUN_SECONDS)
        self.lines: list[str] = []
        self.bar: Any = None
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.has_bar = show is not False and is_watched and importlib.util.find_spec("tqdm") is not None

    def update(self, history: History) -> None:
        done = len(history)
        if self.show is False:
            return
        if not self.has_bar and done * 10 // self.epochs > (done - 1) * 10 // self.epochs:
            self.lines.append(f"epoch {done}/{self.epochs}: {history.latest()}")
        if time.monotonic() < self.next_look:
            return
        if self.has_bar:
            self._draw(history)
            self.next_look = time.monotonic() + 0.1
        while self.lines:
            print(self.lines.pop(0), file=sys.stderr, flush=True)

    def _draw(self, history: History) -> None:
        if self.bar is None:
            from tqdm import tqdm

            self.bar = tqdm(total=self.epochs, initial=len(history), unit="epoch")
        self.bar.set_postfix_str(history.latest(), refresh=False)
        self.bar.update(len(history) - self.bar.n)

    def close(self, history: History) -> None:
        if self.bar is not None:
            self._draw(history)
            self.bar.close()
