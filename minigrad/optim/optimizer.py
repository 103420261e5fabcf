"""Optimizer: applies an update rule to parameters, and keeps the rule's state."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minigrad import settings
from minigrad.arrays import FLOATS, Array, Shape, to_array
from minigrad.autograd import Tensor, apply_update, clear_gradients, gradients_to_apply
from minigrad.errors import DataError, DTypeError, GraphError, SettingError, ShapeError, StateError, UnsupportedError
from minigrad.ops import guard, plain
from minigrad.optim.updates import Job, State, Update
from minigrad.state import Stateful, tidy_now_and_then, uninterrupted


class Optimizer(Stateful):
    """Steps parameters by a pure function `update(param, grad, state, *, lr, **settings) -> (param, state)`.

    `param` and `grad` are arrays. `state` is a dict of arrays and numbers, one for each parameter, that
    starts empty. Each setting becomes an attribute that can be changed between steps: `opt.lr = 0.01`.
    """

    lr: float
    state_attributes = ("lr", "steps", "state")
    _setting_names: tuple[str, ...] = ()

    def __init__(self, params: Iterable[Tensor], update: Update, *, lr: float, **options: Any) -> None:
        self.params = distinct_parameters(params)
        self.update = update
        self.state: list[State] = [{} for _ in self.params]
        self.steps = 0
        self._setting_names = ("lr", *options)
        for name, value in {"lr": lr, **options}.items():
            if hasattr(self, name):
                raise SettingError(f"A setting cannot be called {name!r}: the optimizer uses that name.")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names:
            value = guard.call(_rate, (value,), {}) if name == "lr" else self._checked(name, value)
        object.__setattr__(self, name, value)

    def _checked(self, name: str, value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value  # A NumPy scalar would promote float32.

    def stateful_parts(self) -> Iterable[Stateful]:
        return self.params

    @property
    def settings(self) -> dict[str, Any]:
        """The learning rate and the rule's other settings, by name."""
        return {name: getattr(self, name) for name in self._setting_names}

    @property
    def param_groups(self) -> None:
        raise AttributeError("minigrad has no param_groups. Use opt.lr, and one optimizer for each group.")

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        clear_gradients(self.params)

    def step(self) -> None:
        """Update every parameter that has a gradient. If anything fails, none is changed."""
        grads = gradients_to_apply(self.params)
        if not grads and any(param.requires_grad for param in self.params):
            raise GraphError(
                "None of this optimizer's parameters has a gradient. Call zero_grad(), backward() and step() "
                "in that order, and make the optimizer from the model that computed the loss."
            )
        params, states, steps = self.params, list(self.state), self.steps + 1
        results = self._updated([(plain(params[i]), grad, states[i]) for i, grad in grads.items()])

        def take_the_step() -> None:
            for position, (new, state) in zip(grads, results):
                states[position] = state
                apply_update(params[position], new)
            object.__setattr__(self, "state", states)
            object.__setattr__(self, "steps", steps)

        uninterrupted(take_the_step)
        tidy_now_and_then(self._flush_subnormals, steps)

    def _updated(self, jobs: list[Job]) -> list[tuple[Array, State]]:
        update, options = guard.Guarded(self.update), self.settings
        return [_checked_update(update, *job, **options) for job in jobs]

    def _flush_subnormals(self) -> None:
        """A dead unit's running means decay into subnormal floats, where arithmetic can be 45 times slower."""
        self.state = [{name: _flushed(value) for name, value in each.items()} for each in self.state]

    def state_dict(self) -> dict[str, Any]:
        """Copies of the settings and of each parameter's state, ready for `mg.save`."""
        return {
            "rule": self.rule_name,
            "settings": {name: _copied(value) for name, value in self.settings.items()},
            "steps": self.steps,
            "shapes": [param.shape for param in self.params],
            "state": [{name: _copied(value) for name, value in each.items()} for each in self.state],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned. If it does not fit, nothing changes."""
        ours = {"rule", "settings", "steps", "shapes", "state"}
        if not isinstance(saved, Mapping) or set(saved) != ours:
            raise StateError(f"An optimizer's state is a dict with the keys {sorted(ours)}, and this is not.")
        shapes = [param.shape for param in self.params]
        comparisons = {
            "update rule": (saved["rule"], self.rule_name),
            "settings": (sorted(saved["settings"]), sorted(self._setting_names)),
            "parameter shapes": ([tuple(shape) for shape in saved["shapes"]], shapes),
            "number of states": (len(saved["state"]), len(shapes)),
        }
        problems = [f"{what}: {found}, but here {own}" for what, (found, own) in comparisons.items() if found != own]
        for position, (shape, state) in enumerate(zip(shapes, saved["state"])):
            for name in self._misfits(state, shape):
                problems.append(f"misshapen: {name} of parameter {position} is not {shape}")
        if problems:
            raise StateError("\n  ".join([f"This state does not fit {type(self).__name__}:", *problems]))
        values = {name: self._checked(name, _copied(value)) for name, value in saved["settings"].items()}
        states = [{name: _copied(value) for name, value in each.items()} for each in saved["state"]]
        steps = settings.count("steps", saved["steps"], 0)
        vars(self).update(values, lr=_rate(values["lr"]), steps=steps, state=states)

    def _misfits(self, state: State, shape: Shape) -> list[str]:
        """The entries of a saved state that cannot belong to a parameter of this shape."""
        return []

    @property
    def rule_name(self) -> str:
        return getattr(self.update, "__name__", type(self.update).__name__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"


def _rate(value: Any) -> float:
    return settings.number("lr", value, 0, settings.FINITE)


def distinct_parameters(params: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(params, Tensor) or hasattr(params, "parameters") or not isinstance(params, Iterable):
        raise DTypeError("An optimizer takes an iterable of Tensors: pass model.parameters(), or [w, b].")
    distinct = list({id(param): param for param in params}.values())
    if not distinct:
        raise SettingError("The optimizer got no parameters. Does the model hold its weights as nn.Parameter?")
    for param in distinct:
        if isinstance(param, dict):
            raise UnsupportedError("minigrad has no parameter groups. Make one optimizer for each group.")
        if not isinstance(param, Tensor):
            raise DTypeError(f"An optimizer steps Tensors, not {type(param).__name__}. Pass model.parameters().")
        if not param.is_leaf:
            raise GraphError("An optimizer steps leaves, but this Tensor was computed. Use nn.Parameter(values).")
    return distinct


def _checked_update(update: Update, param: Array, grad: Array, state: State, /, **options: Any) -> tuple[Array, State]:
    try:
        result: Any = update(param, grad, state, **options)
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise DataError(
            "An update's arguments are read-only, so return new arrays: `param = param - u`, not `param -= u`."
        ) from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise DTypeError("An update function returns a pair: the new parameter, and its state as a dict.")
    new, state = result
    if not isinstance(new, (np.ndarray, np.generic)) or new.shape != param.shape:
        raise ShapeError(f"The update must return an array of shape {param.shape}, not {new!r:.60}.")
    return new, state


def _flushed(value: Any) -> Any:
    if getattr(value, "dtype", None) in FLOATS:
        return value * (abs(value) >= np.finfo(value.dtype).tiny)
    return value


def _copied(value: Any) -> Any:
    return np.asarray(to_array(value), order="C") if isinstance(value, np.ndarray | np.generic) else value
