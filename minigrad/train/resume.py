"""Saving a run as it goes, and picking it up again only if the call is the same.

Data and settings are compared directly. Code cannot be, so the file keeps the first and the latest epoch's starting
states and outcomes, and a resuming call must do those two epochs again with the same results.
"""

import contextlib
import copy
import math
import os
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.errors import CheckpointError, SettingError
from minigrad.randomness import generator
from minigrad.state import Snapshot, copy_own_data
from minigrad.train import checkpoint, first_format, portrait
from minigrad.train.history import History
from minigrad.train.run import Run

# For each run in this process, the settings of its objects as they were left, which may be later than its last save.
_LEFT: dict[str, portrait.Settings] = {}


_TWO_CAUSES = (
    "Either the code has changed, or it reads something that changed during the run and is not saved. "
    "To have such a value saved, keep it in a Module, as a number or an nn.Buffer"
)


class RunFile:
    def __init__(self, path: str | os.PathLike[str], run: Run, options: dict[str, Any], callback: Any) -> None:
        if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
            raise SettingError(f"The folder for the checkpoint {path} does not exist. Create it first.")
        self.path, self.run, self.options, self.saved_at = path, run, options, time.monotonic()
        self.every = max(1, options["epochs"] // 200)  # A save can cost more than many small epochs.
        self.version = checkpoint.version_of(path)
        self.description = portrait.description(run, options)
        self._schedule = ""  # The schedule's state after its last step, to see whether a callback changes it.
        self._callback = callback
        self.callback, self.stop_rule = first_format.outline(callback), _with_its_values(callback)
        # What stays the same from one save to the next. `rates` are those that the schedule chose after each epoch.
        self.record: dict[str, Any] = {"id": uuid.uuid4().hex, "settings": portrait.settings(run), "first": None}
        self.record |= {"rates": [], "rates from": 0, "schedule": None, "is steered": False}

    @contextlib.contextmanager
    def around_epoch(self) -> Iterator[None]:
        """Note where the epoch starts and what comes of it, in case it is the last before a save."""
        run, record = self.run, self.record
        schedule = run.scheduler and copy.deepcopy(run.scheduler.state_dict())  # It may hold a list that it appends to.
        rest = {"random": generator().bit_generator.state, "first_loss": run.first_loss, "scheduler": schedule}
        self._before = run.snapshot(), rest
        if run.scheduler and (not record["rates"] or repr(run.scheduler.state_dict()) != self._schedule):
            record |= {"rates": [], "rates from": len(run.history), "schedule": schedule}
        yield
        self._after = run.snapshot()
        if run.scheduler:
            record["rates"].append(run.optimizer.lr)
            self._schedule = repr(run.scheduler.state_dict())
        record["first"] = record["first"] or self._latest_epoch()

    def _latest_epoch(self) -> dict[str, Any]:
        snapshot, rest = self._before
        start = self._as_of(snapshot, lambda: portrait.state(self.run)) | rest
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
        self.record["is steered"] |= self.callback is not None and not self._after.is_current()
        if not finished and len(run.history) % self.every and time.monotonic() < self.saved_at + 5:
            return
        history = vars(run.history) | {"path": {name: np.stack(path) for name, path in run.history.path.items()}}
        state = portrait.state(run) | {
            "run": self.description,
            "record": self.record | {"rates": np.array(rates)},
            "latest": self._latest_epoch() if len(run.history) > 1 else None,
            "settings now": portrait.settings(run),
            "callback": self.callback if self.record["is steered"] else None,
            "stop rule": self.stop_rule if stopped_by_callback else None,
            "finished": finished,
            "history": history,
            "best": run.best,
        }
        self.version = checkpoint.replace(state, self.path, self.version)
        self.saved_at = time.monotonic()

    def close(self) -> None:
        _LEFT[self.record["id"]] = portrait.settings(self.run) | {"callback": {"": _with_its_values(self._callback)}}

    def resume(self) -> bool:
        """Load the file, if there is one. Returns whether its run had finished. A refusal changes nothing."""
        if self.version is None:
            return False
        run, limit = self.run, max(checkpoint.MAX_BYTES, os.path.getsize(self.path))
        saved = checkpoint.load(self.path, max_bytes=limit)
        if not isinstance(saved, dict) or not {"run", "finished", "history"} <= saved.keys():
            raise self._refusal("it was not written by mg.fit")
        untouched, stream, history = run.snapshot(), generator().bit_generator.state, run.history
        other_streams = np.random.get_state(), random.getstate()
        try:
            copy_own_data(run.stateful)
            pristine = run.snapshot()
            if "record" in saved:
                problem = self._other_settings(saved) or self._other_behaviour(saved, pristine)
            else:
                problem = first_format.difference(saved, run, self.options, has_callback=self.callback is not None)
            untouched.restore()
            if problem:
                raise self._refusal(problem)
            portrait.load(run, saved)
            if "record" in saved and (lost := portrait.unrestored(portrait.settings(run), saved["settings now"])):
                raise self._refusal(
                    f"the run set {lost[0]} to an object that is not saved. Keep arrays in an nn.Buffer"
                )
        except BaseException:
            untouched.restore()
            generator().bit_generator.state, run.history = stream, history
            raise
        finally:
            np.random.set_state(other_streams[0])
            random.setstate(other_streams[1])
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
        left = _LEFT.get(saved["record"]["id"], {})
        is_same_rule = saved["stop rule"] in (None, self.stop_rule) or left.get("callback") == {"": self.stop_rule}
        if saved["callback"] not in (None, self.callback) or not is_same_rule:
            different.append("callback")
        # New objects are as the run's were at its start. The interrupted ones are as they were left.
        start, end = saved["record"]["settings"], saved["settings now"]
        different += portrait.differences(self.record["settings"], start, end, left or end)
        return f"it is from a run with a different {', '.join(different[:5])}" if different else None

    def _other_behaviour(self, saved: dict[str, Any], untouched: Snapshot) -> str | None:
        for epoch in filter(None, [saved["record"]["first"], saved["latest"]]):
            try:
                different = self._redone(epoch, untouched)
            except Exception as error:
                return f"doing a saved epoch again raised {error!r}, so the code is different"
            if different:
                return f"doing a saved epoch again gave a different {different}. {_TWO_CAUSES}"
        run, record, wrong = self.run, saved["record"], []
        if run.scheduler:
            run.scheduler.load_state_dict(copy.deepcopy(record["schedule"]))
            history, first = saved["history"], record["rates from"]
            losses = (history["val_loss"] or history["loss"])[first:]
            for run.optimizer.lr, rate, loss in zip(history["lr"][first:], record["rates"], losses):
                run.step_schedule(loss)
                wrong.append(not math.isclose(run.optimizer.lr, rate, rel_tol=1e-9, abs_tol=1e-18))
        # The first and the last rate were right when their whole epochs were done again. If they are wrong now, the
        # schedule reads the model or draws random numbers, and stepping it alone tells nothing.
        return "the schedule now gives different learning rates" if any(wrong) and not (wrong[0] or wrong[-1]) else None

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


def _with_its_values(callback: Any) -> str:
    """A callback's code, with the numbers in its closure or its attributes."""
    held = [cell.cell_contents for cell in getattr(callback, "__closure__", None) or ()]
    held += [*getattr(callback, "__dict__", {}).values(), *getattr(callback, "keywords", {}).values()]
    return f"{first_format.outline(callback)} {[value for value in held if type(value) in (int, float)]}"
