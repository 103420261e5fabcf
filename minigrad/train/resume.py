"""Saving a run as it goes, and going on from its file. Data, options and settings are compared, and code is not."""

import os
import re
import sys
import time
import weakref
from collections import ChainMap
from typing import Any

import numpy as np

from minigrad.arrays import digest
from minigrad.errors import CheckpointError, SettingError, StateError
from minigrad.nn import Buffer, attributes
from minigrad.ops import plain
from minigrad.randomness import generator, global_streams, last_seed, set_state, state_of
from minigrad.train import checkpoint
from minigrad.train.history import History
from minigrad.train.modes import set_modes
from minigrad.train.run import Run

# The settings that a run's objects were left with, by optimizer. After Ctrl-C they may be ahead of the file.
_LEFT: weakref.WeakKeyDictionary[object, dict[str, str]] = weakref.WeakKeyDictionary()


class RunFile:
    def __init__(self, path: str | os.PathLike[str], run: Run, options: dict[str, Any]) -> None:
        if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
            raise SettingError(f"The folder for the checkpoint {path} does not exist. Create it first.")
        self.path, self.run, self.saved_at, self.version = path, run, time.monotonic(), checkpoint.version_of(path)
        self.every = max(1, options["epochs"] // 200)  # A save can cost more than many small epochs.
        self.modules, self.tensors = run.named_modules(), run.named_tensors()
        self.others = [tensor for name, tensor in self.tensors.items() if not name.startswith("model.")]
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        described = options | {
            "model": [(name, t.shape, str(t.dtype)) for name, t in self.tensors.items() if not isinstance(t, Buffer)],
            "set of layers": list(self.modules),
            "optimizer": ([names[id(param)] for param in run.optimizer.params], list(run.optimizer.settings)),
            "scheduler": run.scheduler and list(run.scheduler.state_dict()),
            "data set": digest(*run.training),
            "validation set": run.validation and digest(*run.validation),
            "set of metrics": list(run.metrics),
            "batch_size": run.batch_size,
        }
        self.description, self.first = {name: repr(value) for name, value in described.items()}, self._settings()

    def _attributes(self) -> dict[str, Any]:
        held = {name: attributes.held_by(module) for name, module in self.modules.items()}
        return {f"{name}.{key}": value for name in held for key, value in held[name].items() if key != "training"}

    def _settings(self) -> dict[str, str]:
        """All that the user may have chosen, as text. The run or its callback may go on to change any of it."""
        run, texts = self.run, {name: attributes.as_text(value) for name, value in self._attributes().items()}
        texts |= {name: digest(plain(tensor)) for name, tensor in self.tensors.items() if isinstance(tensor, Buffer)}
        values: dict[str, Any] = {"seed": last_seed(), "update rule": run.optimizer.rule_name}
        values |= {f"class of {name}": type(module).__name__ for name, module in self.modules.items()}
        values |= {f"{name}.requires_grad": tensor.requires_grad for name, tensor in self.tensors.items()}
        values |= {f"optimizer.{key}": value for key, value in run.optimizer.settings.items()}
        values |= {f"scheduler.{k}": v for k, v in run.scheduler.state_dict().items()} if run.scheduler else {}
        return texts | {name: repr(value) for name, value in values.items()}

    def _streams(self) -> dict[str, Any]:
        """The generators of `np.random`, of `random` and in the modules, by the way to each."""
        return attributes.streams_in({"global": global_streams(), **self._attributes()})

    def save(self, finished: bool, stopped_by_callback: bool) -> None:
        run = self.run
        if not finished and len(run.history) % self.every and time.monotonic() < self.saved_at + 5:
            return
        savable = {name: attributes.savable(module) for name, module in self.modules.items()}
        held = {f"{name}.{key}" for name in savable for key in savable[name]}
        state = {
            "run": self.description,
            "first": self.first,
            "last": self._settings(),
            "unsaved": [name for name in self._attributes() if name not in held],
            "model": run.model.state_dict(),
            "others": list(map(plain, self.others)),
            "trainable": [tensor.requires_grad for tensor in self.tensors.values()],
            "attributes": list(savable.values()),
            "optimizer's attributes": attributes.savable(run.optimizer),
            "modes": [module.training for module in self.modules.values()],
            "optimizer": run.optimizer.state_dict(),
            "scheduler": run.scheduler and run.scheduler.state_dict(),
            "random": generator().bit_generator.state,
            "streams": {name: state_of(stream) for name, stream in self._streams().items()},
            "first_loss": run.first_loss,
            "changed_at": run.changed_at,
            "stop rule": stopped_by_callback or None,
            "history": vars(run.history) | {"path": {name: np.stack(path) for name, path in run.history.path.items()}},
            "best": run.best,
        }
        self.version, self.saved_at = checkpoint.replace(state, self.path, self.version), time.monotonic()

    def close(self) -> None:
        _LEFT[self.run.optimizer] = self._settings()

    def open(self, resume: bool) -> bool:
        """Load the file, if there is one. Returns whether a callback had ended its run. A refusal changes nothing."""
        if self.version is None:
            return False
        if not resume:
            raise CheckpointError(f"{self.path} exists. To go on from it pass resume=True, or choose another path.")
        saved = checkpoint.load(self.path, max_bytes=max(checkpoint.MAX_BYTES, os.path.getsize(self.path)))
        untouched = self.run.snapshot()
        try:
            if not isinstance(saved, dict) or not {"run", "first_loss", "history"} <= saved.keys():
                raise StateError("it was not written by mg.fit")
            saved = saved if "first" in saved else _upgraded(saved)
            self._compare(saved)
            self._load(saved)
        except StateError as error:
            untouched.restore()
            raise CheckpointError(f"Cannot resume from {self.path}: {error}. Choose another path.") from None
        print(f"Resumed from {self.path}, after epoch {len(self.run.history)}.", file=sys.stderr)
        return saved["stop rule"] is not None

    def _compare(self, saved: dict[str, Any]) -> None:
        different, left = [], _LEFT.get(self.run.optimizer, {})
        for name, now in self.description.items():
            then = saved["run"].get(name, now)
            may_grow = name in ("epochs", "patience") and now.isdigit() and then.isdigit()
            different += [name] if (int(now) < int(then) if may_grow else now != then) else []
        for name, now in self.first.items():
            # With no seed, a random array differs each time, and the saved one takes its place as a weight's does.
            shown = _without_digests if last_seed() is None and name.startswith("model") else str
            if shown(now) not in map(shown, (saved["first"].get(name, now), saved["last"].get(name), left.get(name))):
                different.append(name)
        if different:
            raise StateError(f"it is from a run with a different {', '.join(different[:5])}")
        for name in saved["unsaved"]:
            if name not in self.tensors and self.first.get(name) != saved["last"][name]:
                raise StateError(f"{name} is not as the run left it, and cannot be saved. Use numbers or an nn.Buffer")

    def _load(self, saved: dict[str, Any]) -> None:
        run, modules = self.run, list(self.modules.values())
        run.model.load_state_dict(saved["model"])
        run.optimizer.load_state_dict(saved["optimizer"] | {"rule": run.optimizer.rule_name})
        if run.scheduler:
            run.scheduler.load_state_dict(saved["scheduler"])
        for tensor, values in zip(self.others, saved["others"]):
            tensor.data = values
        for tensor, trainable in zip(self.tensors.values(), saved["trainable"]):
            tensor.requires_grad = trainable
        for owner, values in [*zip(modules, saved["attributes"]), (run.optimizer, saved["optimizer's attributes"])]:
            attributes.load(owner, values)
        set_modes(modules, saved["modes"])
        for name, stream in self._streams().items():
            set_state(stream, saved["streams"].get(name) or state_of(stream))
        path = {name: list(values) for name, values in saved["history"]["path"].items()}
        run.history, run.best = History(**saved["history"] | {"path": path}), saved["best"]
        generator().bit_generator.state, run.first_loss = saved["random"], saved["first_loss"]
        self.first, run.changed_at = self.first | saved["first"], saved.get("changed_at")
        run.find_state()


def _without_digests(text: object) -> str:
    return re.sub("[0-9a-f]{64}", "", str(text))


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """A file from minigrad 0.2.0 or 0.1.0, with today's entries."""
    if "record" in saved:
        groups = saved["record"]["settings"], saved["settings now"]
        first, last = (dict(ChainMap(each["values"], *each.values())) for each in groups)
        unsaved = [name for name, text in last.items() if text == "an object" != first.get(name)]
        first = {name: text for name, text in first.items() if text != "an object" and not name.endswith(".training")}
        return saved | {"first": first, "last": last, "unsaved": unsaved, "streams": {}}
    old, epochs, best = saved["run"], len(saved["history"]["loss"]), saved["history"]["best_epoch"] or 0
    run = {name: old[name] for name in ("epochs", "patience", "record_path", "compile", "batch_size")}
    run |= {"data set": old["data"], "validation set": old["validation data"], "set of metrics": old["metrics"]}
    first = {f"optimizer.{key}": text for key, text in re.findall(r"'(\w+)': ([\d.e-]+|\(.*?\))", saved["settings"])}
    last = {f"optimizer.{key}": repr(value) for key, value in saved["optimizer"]["settings"].items()}
    was_stopped = saved["finished"] and old["epochs"] != str(epochs) and old["patience"] != str(epochs - best)
    new = {"run": run, "first": first, "last": last, "stop rule": was_stopped or None}
    return saved | new | {"unsaved": [], "streams": {}, "modes": [], "optimizer's attributes": {}}
