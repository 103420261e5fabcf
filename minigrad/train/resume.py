"""Saving a run as it goes, and picking it up again only if the call is the same.

Data and settings are compared directly. Code cannot be, so the file keeps the first and the latest epoch's starting
states and outcomes, and a resuming call must do those two epochs again with the same results.
"""

import contextlib
import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.errors import CheckpointError, SettingError
from minigrad.randomness import generator
from minigrad.state import Snapshot
from minigrad.train import checkpoint, first_format, portrait
from minigrad.train.history import History
from minigrad.train.run import Run

# For each run in this process, the settings of its objects as they were left, which may be later than its last save.
_LEFT: dict[str, portrait.Settings] = {}


class RunFile:
    def __init__(self, path: str | os.PathLike[str], run: Run, options: dict[str, Any], callback: Any) -> None:
        if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
            raise SettingError(f"The folder for the checkpoint {path} does not exist. Create it first.")
        self.path, self.run, self.options, self.saved_at = path, run, options, time.monotonic()
        self.every = max(1, options["epochs"] // 200)  # A save can cost more than many small epochs.
        self.version = checkpoint.version_of(path)
        self.description = portrait.description(run, options)
        self._schedule = ""  # The schedule's state after its last step, to see whether a callback changes it.
        self.callback = first_format.outline(callback)
        # What stays the same from one save to the next. `rates` are those that the schedule chose after each epoch.
        self.record: dict[str, Any] = {"id": uuid.uuid4().hex, "settings": portrait.settings(run), "first": None}
        self.record |= {"rates": [], "rates from": 0, "schedule": None}

    @contextlib.contextmanager
    def around_epoch(self) -> Iterator[None]:
        """Note where the epoch starts and what comes of it, in case it is the last before a save."""
        run, record = self.run, self.record
        self._before = run.snapshot(), generator().bit_generator.state, run.first_loss
        if run.scheduler and (not record["rates"] or repr(run.scheduler.state_dict()) != self._schedule):
            record |= {"rates": [], "rates from": len(run.history), "schedule": run.scheduler.state_dict()}
        yield
        self._after = run.snapshot()
        if run.scheduler:
            record["rates"].append(run.optimizer.lr)
            self._schedule = repr(run.scheduler.state_dict())
        record["first"] = record["first"] or self._latest_epoch()

    def _latest_epoch(self) -> dict[str, Any]:
        snapshot, stream, first_loss = self._before
        start = self._as_of(snapshot, lambda: portrait.state(self.run)) | {"random": stream, "first_loss": first_loss}
        return {"start": start, "outcome": self._as_of(self._after, lambda: portrait.outcome(self.run))}

    def _as_of(self, snapshot: Snapshot, describe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        now = self.run.snapshot()
        try:
            snapshot.restore()
            return describe()
        finally:
            now.restore()

    def save(self, finished: bool, stopped_by_callback: bool) -> None:
        run, rates = self.run, self.record["rates"]
        if not finished and len(run.history) % self.every and time.monotonic() < self.saved_at + 5:
            return
        history = vars(run.history) | {"path": {name: np.stack(path) for name, path in run.history.path.items()}}
        unsteered = rates[:-1] if run.scheduler else run.history.lr[:-1]
        is_steered = stopped_by_callback or run.history.lr[len(run.history) - len(unsteered) :] != unsteered
        state = portrait.state(run) | {
            "run": self.description,
            "record": self.record | {"rates": np.array(rates)},
            "latest": self._latest_epoch() if len(run.history) > 1 else None,
            "settings now": portrait.settings(run),
            "callback": self.callback if is_steered else None,
            "finished": finished,
            "history": history,
            "best": run.best,
        }
        self.version = checkpoint.replace(state, self.path, self.version)
        self.saved_at = time.monotonic()

    def close(self) -> None:
        _LEFT[self.record["id"]] = portrait.settings(self.run)

    def resume(self) -> bool:
        """Load the file, if there is one. Returns whether its run had finished. A refusal changes nothing."""
        if self.version is None:
            return False
        run, saved = (
            self.run,
            checkpoint.load(self.path, max_bytes=max(checkpoint.MAX_BYTES, os.path.getsize(self.path))),
        )
        if not isinstance(saved, dict) or not {"run", "finished", "history"} <= saved.keys():
            raise self._refusal("it was not written by mg.fit")
        untouched, stream, history = run.snapshot(), generator().bit_generator.state, run.history
        try:
            if "record" in saved:
                problem = self._other_settings(saved) or self._other_behaviour(saved, untouched)
            else:
                problem = first_format.difference(saved, run, self.options, has_callback=self.callback is not None)
            untouched.restore()
            if problem:
                raise self._refusal(problem)
            portrait.load(run, saved)
        except BaseException:
            untouched.restore()
            generator().bit_generator.state, run.history = stream, history
            raise
        path = {name: list(values) for name, values in saved["history"]["path"].items()}
        run.history, run.best = History(**saved["history"] | {"path": path}), saved["best"]
        if "record" in saved:
            self.record = saved["record"] | {"rates": saved["record"]["rates"].tolist()}
            self._schedule = repr(run.scheduler and run.scheduler.state_dict())
        state = "had finished" if saved["finished"] else "stopped"
        print(f"Resumed from {self.path}, where this run {state} after epoch {len(run.history)}.", file=sys.stderr)
        return bool(saved["finished"])

    def _other_settings(self, saved: dict[str, Any]) -> str | None:
        different = [name for name, value in self.description.items() if saved["run"].get(name) != value]
        if saved["callback"] not in (None, self.callback):
            different.append("callback")
        # New objects are as the run's were at its start. The interrupted ones are as they were left.
        start, end = saved["record"]["settings"], saved["settings now"]
        different += portrait.differences(self.record["settings"], start, end, _LEFT.get(saved["record"]["id"], end))
        return f"it is from a run with a different {', '.join(different[:5])}" if different else None

    def _other_behaviour(self, saved: dict[str, Any], untouched: Snapshot) -> str | None:
        for epoch in filter(None, [saved["record"]["first"], saved["latest"]]):
            try:
                different = self._redone(epoch, untouched)
            except Exception as error:
                return f"doing a saved epoch again raised {error!r}, so the code is different"
            if different:
                return f"doing a saved epoch again gave a different {different}, so the code or the seed has changed"
        run, record = self.run, saved["record"]
        if run.scheduler:
            run.scheduler.load_state_dict(record["schedule"])
            for run.optimizer.lr, rate in zip(saved["history"]["lr"][record["rates from"] :], record["rates"]):
                run.scheduler.step()
                if not math.isclose(run.optimizer.lr, rate, rel_tol=1e-9, abs_tol=1e-18):
                    return "the schedule now gives different learning rates"
        return None

    def _redone(self, epoch: dict[str, Any], untouched: Snapshot) -> str | None:
        """The name of a result that differs by more than rounding can explain."""
        run = self.run

        def outcome(nudge: int) -> dict[str, float]:
            untouched.restore()
            portrait.load(run, epoch["start"])
            run.history, rng = History(), np.random.default_rng(nudge)
            for param in run.optimizer.params if nudge else ():
                param.data = param.numpy() * (1 + 8 * np.finfo(param.dtype).eps * rng.standard_normal(param.shape))
            run.train_epoch()
            return portrait.outcome(run)

        found, wanted = outcome(0), epoch["outcome"]
        if repr(found) == repr(wanted):
            return None
        # Another machine rounds differently. Nudging the weights' last digits shows how much that can matter here.
        nudged, eps = [outcome(nudge) for nudge in (1, 2, 3)], max(np.finfo(p.dtype).eps for p in run.optimizer.params)
        for name, value in wanted.items():
            rounding = 20 * max(abs(each[name] - found[name]) for each in nudged) + 200 * eps * abs(value)
            if repr(found[name]) != repr(value) and not abs(found[name] - value) <= rounding:
                return str(name)
        return None

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"Cannot resume from {self.path}: {reason}. Choose another path, or delete that file.")
