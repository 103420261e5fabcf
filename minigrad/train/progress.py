"""Showing how a run is going."""

import importlib.util
import sys
import time
from typing import Any

from minigrad.train.history import History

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
