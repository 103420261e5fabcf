"""A run as plain data for its file: what it is, how it is set, where it stands, and what its last epoch gave."""

import copy
import enum
import hashlib
from typing import Any, TypeAlias

import numpy as np

from minigrad import tree
from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.nn import Buffer, Module
from minigrad.nn.module import saved_tensors
from minigrad.ops import plain
from minigrad.randomness import generator, has_drawn_since_seeding, last_seed
from minigrad.train.data import FITTED_COLUMNS, chunks
from minigrad.train.run import Run, set_modes

Settings: TypeAlias = dict[str, dict[str, str]]  # Text by name, in a group for each object that the call was given.

_NOT_SAVED = "an object"
_APART = ("training", FITTED_COLUMNS)  # Attributes that `fit` itself sets.


def digest(*arrays: Array) -> str:
    hashed = hashlib.sha256(repr([(array.shape, array.dtype.str) for array in arrays]).encode())
    for array in arrays:
        for _, chunk in chunks(np.atleast_1d(array)):
            hashed.update(chunk.tobytes())
    return hashed.hexdigest()


def _named_modules(run: Run) -> dict[str, Module]:
    named = {f"model.{name}".rstrip("."): module for name, module in run.model.named_modules()}
    if isinstance(run.loss, Module):
        named |= {f"loss.{name}".rstrip("."): module for name, module in run.loss.named_modules()}
    return named


def _named_tensors(run: Run) -> dict[str, Tensor]:
    """Each once: the model's, then any others that the optimizer steps, then the loss's."""
    pairs = [(f"model.{name}", tensor) for name, tensor in saved_tensors(run.model).items()]
    pairs += [(f"optimizer.params[{i}]", param) for i, param in enumerate(run.optimizer.params)]
    if isinstance(run.loss, Module):
        pairs += [(f"loss.{name}", tensor) for name, tensor in saved_tensors(run.loss).items()]
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in pairs:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _attributes(owner: Any) -> dict[str, Any]:
    """The numbers, text and tuples of those that an object holds, and that come back from a file as they went in."""

    def is_plain(value: Any) -> bool:
        leaves = tree.leaves(value, is_branch=lambda each: type(each) is tuple)
        return all(type(leaf) in (int, float, bool, str, type(None)) or isinstance(leaf, np.number) for leaf in leaves)

    return {name: value for name, value in vars(owner).items() if name not in _APART and is_plain(value)}


def _described(name: str, module: Module) -> dict[str, str]:
    """Every attribute, with its value if that can be saved."""
    plain_ones = _attributes(module)
    shown = {key: value for key, value in vars(module).items() if key not in _APART}
    return {f"{name}.{key}": repr(value) if key in plain_ones else _NOT_SAVED for key, value in shown.items()}


def unrestored(now: Settings, saved: Settings) -> list[str]:
    """After loading: the attributes that the run had set to something that its file does not hold."""
    before, after = saved["model"] | saved["loss"], now["model"] | now["loss"]
    return [name for name, value in before.items() if value == _NOT_SAVED != after.get(name)]


def description(run: Run, options: dict[str, Any]) -> dict[str, str]:
    """What cannot change in the course of a run."""
    tensors = _named_tensors(run)
    names = {id(tensor): name for name, tensor in tensors.items()}
    described = options | {
        "model": [(name, t.shape, str(t.dtype)) for name, t in tensors.items() if not isinstance(t, Buffer)],
        "set of layers": list(_named_modules(run)),
        "set of buffers": [name for name, tensor in tensors.items() if isinstance(tensor, Buffer)],
        "optimizer": ([names[id(param)] for param in run.optimizer.params], list(run.optimizer.settings)),
        "scheduler": run.scheduler and list(run.scheduler.state_dict()),
        "data set": digest(*run.training),
        "validation set": run.validation and digest(*run.validation),
        "set of metrics": list(run.metrics),
        "batch_size": run.batch_size,
    }
    return {name: repr(value) for name, value in described.items()}


def settings(run: Run) -> Settings:
    """What the user chose, and resuming would overwrite. The run or its callback may go on to change any of it."""
    groups: Settings = {name: {} for name in ("model", "loss", "optimizer", "scheduler", "modes", "values", "start")}
    stream = repr(generator().bit_generator.state)
    for name, module in _named_modules(run).items():
        groups[name.partition(".")[0]] |= _described(name, module)
        groups["modes"][f"{name}.training"] = repr(module.training)
    for name, tensor in _named_tensors(run).items():
        groups[name.partition(".")[0]][f"{name}.requires_grad"] = repr(tensor.requires_grad)
        # Without a seed, a frozen layer's random weights differ each time, and the saved ones take their place.
        if isinstance(tensor, Buffer) or (not tensor.requires_grad and last_seed() is not None):
            groups["values"][name] = digest(plain(tensor))
        elif has_drawn_since_seeding():
            groups["start"] |= {f"starting value of {name}": digest(plain(tensor)), "draws": stream}
    for group, values in (
        ("optimizer", run.optimizer.settings),
        ("scheduler", run.scheduler and run.scheduler.state_dict()),
    ):
        groups[group] |= {f"{group}.{key}": repr(value) for key, value in (values or {}).items()}
    return groups | {"seed": {"seed": repr(last_seed())}}


def differences(given: Settings, start: Settings, end: Settings, left: Settings) -> list[str]:
    """The names that keep a group from matching the saved run's, at any of the three times."""
    found: list[str] = []
    for group in given:
        values = dict(given[group])
        if group == "values":  # Those that training changes are replaced like the weights.
            values = {name: value for name, value in values.items() if start[group].get(name) == end[group].get(name)}
        if group == "start" and values.pop("draws", None) != start[group].get("draws"):
            continue  # Only a call that has made the same draws from the same seed should have the same weights.
        times = [start[group], end[group], left[group]]
        lists = [[name for name, value in values.items() if then.get(name, value) != value] for then in times]
        found += lists[0] if all(lists) else []
    return found


def state(run: Run) -> dict[str, Any]:
    """All that the next epoch depends on."""
    tensors, modules = _named_tensors(run), _named_modules(run).values()
    return {
        "model": run.model.state_dict(),
        "others": [plain(tensor) for name, tensor in tensors.items() if not name.startswith("model.")],
        "trainable": [tensor.requires_grad for tensor in tensors.values()],
        "attributes": list(map(_attributes, modules)),
        "optimizer's attributes": _attributes(run.optimizer),
        "modes": [module.training for module in modules],
        "optimizer": run.optimizer.state_dict(),
        "scheduler": run.scheduler and copy.deepcopy(run.scheduler.state_dict()),
        "random": generator().bit_generator.state,
        "first_loss": run.first_loss,
    }


def load(run: Run, saved: dict[str, Any]) -> None:
    """The reverse of `state`. The first format has no modes, and only the loss's outermost attributes."""
    tensors, modules = _named_tensors(run), list(_named_modules(run).values())
    for module, values in zip(modules, saved["attributes"]):
        changed = {name: value for name, value in values.items() if not _is_same(getattr(module, name, ()), value)}
        vars(module).update(changed)
    vars(run.optimizer).update(saved.get("optimizer's attributes", {}))
    set_modes(modules, saved.get("modes", []))
    run.model.load_state_dict(saved["model"])
    for tensor, values in zip([t for name, t in tensors.items() if not name.startswith("model.")], saved["others"]):
        tensor.data = values
    for tensor, trainable in zip(tensors.values(), saved["trainable"]):
        if tensor.is_leaf:
            tensor.requires_grad = trainable
    run.optimizer.load_state_dict(saved["optimizer"] | {"rule": run.optimizer.rule_name})
    if run.scheduler:
        run.scheduler.load_state_dict(copy.deepcopy(saved["scheduler"]))
    generator().bit_generator.state, run.first_loss = saved["random"], saved["first_loss"]
    run.find_state()


def _is_same(held: Any, saved: Any) -> bool:
    """The first format stored a member of an IntEnum or a StrEnum as its bare value."""
    return isinstance(held, enum.Enum) and held == saved


def outcome(run: Run) -> dict[str, float]:
    """The last epoch's figures, and for each Tensor two numbers that almost any change to it would move."""
    history = run.history
    figures = {"loss": history.loss[-1], "learning rate": run.optimizer.lr}
    figures |= {"validation loss": history.val_loss[-1]} if history.val_loss else {}
    figures |= {f"value of the metric {name!r}": values[-1] for name, values in history.metrics.items()}
    for name, tensor in _named_tensors(run).items():
        values = tensor.numpy().reshape(-1).astype(float)
        figures[name] = float(values @ np.cos(np.arange(values.size) ** 2.0))
        figures[f"size of {name}"] = float(abs(values).sum())
    return figures
