"""Runs saved by minigrad 0.1.0. Those files keep no epoch to do again, so they get the checks that they can support."""

import ast
import math
from typing import Any

import numpy as np

from minigrad.nn import Module
from minigrad.train import portrait
from minigrad.train.history import History
from minigrad.train.run import Run, in_mode


def outline(function: Any) -> str | None:
    """A function's name, and the names and numbers in its code."""
    code = getattr(function, "__code__", None)
    words = code and (code.co_names, [each for each in code.co_consts if isinstance(each, int | float)])
    return None if function is None else f"{getattr(function, '__name__', type(function).__name__)} {words}"


def difference(saved: dict[str, Any], run: Run, options: dict[str, Any], has_callback: bool) -> str | None:
    """Why this call is not the one that saved the file, or None. It leaves the file's state loaded."""
    different = [name for name, value in _description(run, options).items() if saved["run"].get(name) != repr(value)]

    if "scheduler" in different and _is_same_schedule(saved, run):
        different.remove("scheduler")

    def settings(values: dict[str, Any]) -> str:
        return repr(values | ({"lr": None} if run.scheduler else {}))

    if settings(run.optimizer.settings) not in (saved["settings"], settings(saved["optimizer"]["settings"])):
        different.append("optimizer settings")
    if different:
        return f"it is from a run with different {', '.join(different)}"

    portrait.load(run, saved)
    with in_mode(run.modules, training=False), np.errstate(all="ignore"):
        probe = run.evaluated(*(array[:32] for array in run.training))[1][0]
        if not _agree(probe, saved["probe"]):
            return "its weights give a different loss here, so the model or the loss has changed"
        if not run.metrics or has_callback:  # A callback may have moved the weights after they were measured.
            return None
        run.history = History()
        run.measure()
        run.measure()  # A metric that does not even agree with itself is no evidence.
    steady = {name: first for name, (first, second) in run.history.metrics.items() if _agree(first, second)}
    changed = [name for name, value in steady.items() if not _agree(value, saved["history"]["metrics"][name][-1])]
    return f"its weights give a different value of the metric {changed[0]!r} here" if changed else None


def _is_same_schedule(saved: dict[str, Any], run: Run) -> bool:
    """`get_lr` is now called for epoch 0 too. What it changes in a schedule, it also changed during the saved run."""
    try:
        name, start = ast.literal_eval(saved["run"]["scheduler"])
    except (ValueError, TypeError, SyntaxError):
        return False
    now = run.scheduler.state_dict() if run.scheduler else {}
    constants = [key for key in start if repr(start[key]) == repr(saved["scheduler"].get(key))]
    return name == type(run.scheduler).__name__ and all(repr(now.get(key)) == repr(start[key]) for key in constants)


def _agree(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) or (math.isnan(a) and math.isnan(b))


def _description(run: Run, options: dict[str, Any]) -> dict[str, Any]:
    optimizer, scheduler, loss, tensors = run.optimizer, run.scheduler, run.loss, run.step.tensors
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    schedule = scheduler and {name: value for name, value in scheduler.state_dict().items() if name != "last_epoch"}
    return options | {
        "model": (run.model, [(t.shape, str(t.dtype), t.requires_grad) for t in tensors]),
        "loss": (loss, portrait.digest(*loss.state_dict().values())) if isinstance(loss, Module) else outline(loss),
        "optimizer": (optimizer.rule_name, [positions[id(param)] for param in optimizer.params]),
        "scheduler": scheduler and (type(scheduler).__name__, schedule),
        "data": portrait.digest(*run.training),
        "validation data": run.validation and portrait.digest(*run.validation),
        "metrics": list(run.metrics),
        "batch_size": run.batch_size,
    }
