"""Saving a run as it goes, and picking the same run up again."""

import hashlib
import math
import os
import time
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.mode import no_grad
from minigrad.autograd.tensor import Tensor
from minigrad.errors import CheckpointError, SettingError
from minigrad.nn import Module
from minigrad.randomness import generator
from minigrad.train.checkpoint import MAX_BYTES, load, save
from minigrad.train.data import chunks
from minigrad.train.history import History
from minigrad.train.run import Run


class RunFile:
    def __init__(self, path: str | os.PathLike[str], run: Run, options: dict[str, Any]) -> None:
        if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
            raise SettingError(f"The folder for the checkpoint {path} does not exist. Create it first.")
        self.path, self.run, self.saved_at = path, run, time.monotonic()
        self.every = max(1, options["epochs"] // 200)  # A save can cost more than many small epochs.
        optimizer, scheduler, loss = run.optimizer, run.scheduler, run.loss
        positions = {id(tensor): position for position, tensor in enumerate(run.tensors)}
        schedule = scheduler and {name: value for name, value in scheduler.state_dict().items() if name != "last_epoch"}
        tensors = [(t.shape, str(t.dtype), t.requires_grad) for t in run.tensors]
        description = options | {
            "model": (run.model, tensors),
            "loss": (loss, _digest(*loss.state_dict().values())) if isinstance(loss, Module) else _name(loss),
            "optimizer": (optimizer._rule_name(), [positions[id(param)] for param in optimizer.params]),
            "scheduler": scheduler and (type(scheduler).__name__, schedule),
            "data": _digest(*run.training),
            "validation data": run.validation and _digest(*run.validation),
            "metrics": list(run.metrics),
            "batch_size": run.batch_size,
        }
        self.description = {name: repr(value) for name, value in description.items()}
        self.settings = self._settings(optimizer.settings)

    def _settings(self, settings: dict[str, Any]) -> str:
        """A schedule moves the learning rate, and its own description has the starting one."""
        return repr(settings | ({"lr": None} if self.run.scheduler else {}))

    def _probe(self) -> float:
        """The loss on a few examples. It tells apart code that no description would."""
        x, y = (array[:32] for array in self.run.training)
        with no_grad(), np.errstate(all="ignore"):
            stream = generator().bit_generator.state
            value = float(self.run.loss(self.run.predict(x), Tensor(y)).item())
            generator().bit_generator.state = stream
        return value

    def save(self, finished: bool) -> None:
        run = self.run
        if not finished and len(run.history) % self.every and time.monotonic() < self.saved_at + 5:
            return
        history = vars(run.history) | {"path": {name: np.stack(path) for name, path in run.history.path.items()}}
        state = {
            "run": self.description,
            "settings": self.settings,
            "probe": self._probe(),
            "finished": finished,
            # What a callback may have changed on the way.
            "trainable": [tensor.requires_grad for tensor in run.tensors],
            "attributes": [module._settings() for module in self._modules()],
            "model": run.model.state_dict(),
            "others": [tensor._data for tensor in self._outside_the_model()],
            "optimizer": run.optimizer.state_dict(),
            "scheduler": run.scheduler and run.scheduler.state_dict(),
            "random": generator().bit_generator.state,
            "history": history,
            "first_loss": run.first_loss,
            "best": run.best,
        }
        save(state, self.path)
        self.saved_at = time.monotonic()

    def _modules(self) -> list[Module]:
        return self.run.modules + ([self.run.loss] if isinstance(self.run.loss, Module) else [])

    def _outside_the_model(self) -> list[Tensor]:
        inside = {id(tensor) for tensor in self.run.model._saved().values()}
        return [tensor for tensor in self.run.tensors if id(tensor) not in inside]

    def resume(self) -> bool:
        """Load the file, if there is one. Returns whether its run had finished."""
        if not os.path.exists(self.path):
            return False
        run, saved = self.run, load(self.path, max_bytes=max(MAX_BYTES, os.path.getsize(self.path)))
        if not isinstance(saved, dict) or not {"run", "probe", "history"} <= saved.keys():
            raise self._refusal("it was not written by mg.fit")
        different = [name for name, value in self.description.items() if saved["run"].get(name) != value]
        if self.settings not in (saved["settings"], self._settings(saved["optimizer"]["settings"])):
            different.append("optimizer settings")
        if different:
            raise self._refusal(f"it is from a run with different {', '.join(different)}")

        before, attributes = run.snapshot(), [module._settings() for module in self._modules()]
        try:
            for module, values in zip(self._modules(), saved["attributes"]):
                vars(module).update(values)
            run.model.load_state_dict(saved["model"])
            for tensor, values in zip(self._outside_the_model(), saved["others"]):
                tensor.data = values
            if not math.isclose(self._probe(), saved["probe"], rel_tol=1e-4, abs_tol=1e-7):
                raise self._refusal("its weights give a different loss here, so the model or the loss has changed")
            run.optimizer.load_state_dict(saved["optimizer"])
        except BaseException:
            run.restore(before)
            for module, values in zip(self._modules(), attributes):
                vars(module).update(values)
            raise
        for tensor, trainable in zip(run.tensors, saved["trainable"]):
            tensor.requires_grad = trainable
        if run.scheduler:
            run.scheduler.load_state_dict(saved["scheduler"])
        generator().bit_generator.state = saved["random"]
        path = {name: list(values) for name, values in saved["history"]["path"].items()}
        run.history = History(**saved["history"] | {"path": path})
        run.first_loss, run.best, self.settings = saved["first_loss"], saved["best"], saved["settings"]
        return bool(saved["finished"])

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"Cannot resume from {self.path}: {reason}. Choose another path, or delete that file.")


def _name(function: Any) -> str:
    code = getattr(function, "__code__", None)
    words = code and (code.co_names, [each for each in code.co_consts if isinstance(each, int | float)])
    return f"{getattr(function, '__name__', type(function).__name__)} {words}"


def _digest(*arrays: Array) -> str:
    digest = hashlib.sha256(repr([(array.shape, array.dtype.str) for array in arrays]).encode())
    for array in arrays:
        for _, chunk in chunks(np.atleast_1d(array)):
            digest.update(chunk.tobytes())
    return digest.hexdigest()
