"""Module: a function together with the parameters that it owns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from minigrad.arrays import FLOATS, to_array
from minigrad.autograd import diagnose
from minigrad.autograd.mode import no_grad
from minigrad.autograd.tensor import Tensor, as_tensor
from minigrad.errors import DTypeError, MinigradError, StateError

_setting_modes: ContextVar[frozenset[int]] = ContextVar("setting_modes", default=frozenset())


class Parameter(Tensor):
    """A Tensor that the Module holding it trains and saves."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True, dtype: Any = None) -> None:
        super().__init__(data.detach() if isinstance(data, Tensor) else data, requires_grad, dtype)


class Buffer(Tensor):
    """A Tensor that the Module holding it saves but does not train, such as a running mean."""

    __slots__ = ()


class Module:
    """Subclass it, keep layers and Parameters in attributes, lists or dicts, and write `forward`."""

    training: bool = True

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a method `forward(self, x)`.")

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.forward(*args, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if value is None or isinstance(value, Parameter | Buffer) or not isinstance(held, Parameter | Buffer):
            super().__setattr__(name, value)
        elif isinstance(held, Buffer):
            buffer, tensor = Buffer(0), as_tensor(value)
            buffer._data, buffer._node = tensor._data, tensor.copy()._node
            super().__setattr__(name, buffer)
        else:
            raise DTypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a plain value in its place would not be "
                f"trained. Write .{name}.data = values, or .{name} = nn.Parameter(values)."
            )

    def register_buffer(self, name: str, values: Any) -> None:
        """Keep `values` as a Buffer under that name."""
        setattr(self, name, None if values is None else Buffer(values))

    # Finding what it holds.

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        """Own parameters, then own buffers, then the rest: the order that PyTorch uses."""
        return sorted(
            vars(self).items(), key=lambda item: (not isinstance(item[1], Parameter), not isinstance(item[1], Buffer))
        )

    def _named(self, kind: Any) -> Iterator[tuple[str, Any]]:
        """Each member of a kind once, under the first of its names."""
        seen: set[int] = set()
        for name, member in members(self):
            if isinstance(member, kind) and id(member) not in seen:
                seen.add(id(member))
                yield name, member

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each Parameter once, with its key in `state_dict`."""
        return self._named(Parameter)

    def parameters(self) -> Iterator[Parameter]:
        """Each Parameter once, for an optimizer."""
        return (parameter for _, parameter in self._named(Parameter))

    def named_buffers(self) -> Iterator[tuple[str, Buffer]]:
        """Each Buffer once, with its key in `state_dict`."""
        return self._named(Buffer)

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and all those inside it."""
        return self._named(Module)

    def modules(self) -> Iterator[Module]:
        """This module and all those inside it."""
        return (module for _, module in self._named(Module))

    def children(self) -> Iterator[Module]:
        """The modules directly inside this one."""
        return iter({id(child): child for _, child in _children(self)}.values())

    # Acting on all of it.

    def train(self, mode: bool = True) -> Self:
        """Turn dropout and batch statistics on. Override it to keep a part in evaluation mode."""
        self.training = bool(mode)
        outer = _setting_modes.get() | {id(self)}  # A module may refer back to one that holds it.
        token = _setting_modes.set(outer)
        try:
            for _, child in _children(self):
                if id(child) not in outer:
                    set_mode(child, mode)
        finally:
            _setting_modes.reset(token)
        return self

    def eval(self) -> Self:
        """Turn dropout and batch statistics off. Gradients are still recorded: see `no_grad`."""
        return self.train(False)

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call a function on every module, inner ones first: to set starting weights, say."""
        for module in reversed(list(self.modules())):
            function(module)
        return self

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def astype(self, dtype: Any) -> Self:
        """Convert the floating-point parameters and buffers in place."""
        if np.dtype(dtype) not in FLOATS:
            raise diagnose.cannot_require_grad(np.dtype(dtype))
        for _, tensor in self._named(Parameter | Buffer):
            if tensor.dtype.kind == "f":
                tensor._data = tensor._data.astype(dtype)
                tensor.grad = tensor.grad
        return self

    def _saved(self) -> dict[str, Tensor]:
        return {name: member for name, member in members(self) if isinstance(member, Tensor)}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the parameters and buffers, under PyTorch's keys."""
        return {name: np.array(tensor._data, order="C") for name, tensor in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy values in from any arrays. If anything does not fit, all of it is listed and nothing changes."""
        if not isinstance(state, Mapping):
            raise StateError(f"load_state_dict takes a dict of arrays, not {type(state).__name__}.")
        tensors = self._saved()
        problems = [f"missing: {name}" for name in tensors if name not in state]
        problems += [f"surplus: {name}" for name in state if name not in tensors]
        loaded: dict[int, tuple[str, Any]] = {}
        for name in (name for name in tensors if name in state):
            tensor = tensors[name]
            try:
                with no_grad():
                    values = np.asarray(to_array(state[name], tensor.dtype, name), order="C")
            except MinigradError as error:
                problems.append(f"unreadable: {error}")
                continue
            first, earlier = loaded.setdefault(id(tensor), (name, values))
            if values.shape != tensor.shape:
                hint = " (weights are outputs by inputs: pass its .T)" if values.T.shape == tensor.shape else ""
                problems.append(f"misshapen: {name} is {values.shape}, but the model has {tensor.shape}{hint}")
            elif earlier is not values and not np.array_equal(earlier, values, equal_nan=True):
                problems.append(f"conflicting: {name} and {first} are one tied weight, but their values differ")
        if problems:
            raise StateError("\n  ".join([f"This state does not fit {type(self).__name__}:", *problems]))
        for tensor in tensors.values():
            tensor._data = loaded[id(tensor)][1]

    # Printing.

    def _settings(self) -> dict[str, Any]:
        """The attributes that are plain values."""
        return {name: value for name, value in vars(self).items() if name != "training" and _is_setting(value)}

    def extra_repr(self) -> str:
        """The settings to show in `repr`."""
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items() if not name.startswith("_"))

    def __repr__(self) -> str:
        return _outline(self, ())

    def __str__(self) -> str:
        """A summary: the layers, with how many parameters each has."""
        parameters = list(self.parameters())
        if not any(module is not self for module in self.modules()):
            return repr(self)
        frozen = sum(parameter.size for parameter in parameters if not parameter.requires_grad)
        total = f"{sum(parameter.size for parameter in parameters):,} parameters"
        return f"{_outline(self, (), counts=True)}\n{total}" + (f", {frozen:,} frozen" if frozen else "")


def set_mode(module: Module, training: bool) -> None:
    """`module.train(training)`, unless its class has taken that name for something else, such as a training loop."""
    train = type(module).train
    if train is not Module.train:
        parameters = list(inspect.signature(train).parameters.values())[1:] if callable(train) else []
        if not parameters or not (parameters[0].name == "mode" or parameters[0].default is True):
            train = Module.train
    train(module, training)


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | str) or (type(value) is tuple and all(map(_is_setting, value)))


def members(value: Any, name: str = "", within: tuple[int, ...] = (), deep: bool = True) -> Iterator[tuple[str, Any]]:
    """Every Module, Parameter and Buffer under `value`, by dotted name. `within` stops it going in circles."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Parameter | Buffer):
        yield name, value
        return
    if id(value) in within:
        return
    if isinstance(value, Module):
        yield name, value
        items = value._attributes() if deep or not name else ()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    else:
        if isinstance(value, set | frozenset) and any(isinstance(item, Module | Parameter) for item in value):
            raise StateError(f"{name} is a set, which has no order to save its layers in. Use a list or a dict.")
        return
    for key, item in items:
        yield from members(item, f"{name}.{key}" if name else str(key), (*within, id(value)), deep)


def _children(module: Module, within: tuple[int, ...] = ()) -> list[tuple[str, Module]]:
    return [(name, each) for name, each in members(module, "", within, deep=False) if name and isinstance(each, Module)]


def _outline(module: Module, within: tuple[int, ...], counts: bool = False) -> str:
    inner = (*within, id(module))
    lines = [f"({name}): {_outline(child, inner, counts)}" for name, child in _children(module, within)]
    settings = module.extra_repr()
    if not lines:
        size = sum([m.size for _, m in members(module, "", within) if counts and isinstance(m, Parameter)])
        return f"{type(module).__name__}({settings})" + (f"  # {size:,} parameters" if size else "")
    body = "\n".join([settings, *lines] if settings else lines).replace("\n", "\n  ")
    return f"{type(module).__name__}(\n  {body}\n)"


class Sequential(Module):
    """Calls its layers in turn. Pass them one by one, or as a dict to name them."""

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        named = layers[0].items() if len(layers) == 1 and isinstance(layers[0], Mapping) else enumerate(layers)
        self._layers = {str(name): _checked_layer(layer) for name, layer in named}

    def forward(self, x: Any) -> Any:
        for layer in self._layers.values():
            x = layer(x)
        return x

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_layers", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._layers[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_layers", ()):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        return [*(item for item in super()._attributes() if item[0] != "_layers"), *self._layers.items()]

    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    @overload
    def __getitem__(self, key: slice) -> Sequential: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Sequential(dict(list(self._layers.items())[key]))
        return self._layers[self._name(key)]

    def __setitem__(self, key: int | str, layer: Callable[..., Any]) -> None:
        self._layers[self._name(key)] = _checked_layer(layer)

    def append(self, layer: Callable[..., Any]) -> Self:
        position = len(self)
        while str(position) in self._layers:
            position += 1
        self[str(position)] = layer
        return self

    def _name(self, key: int | str) -> str:
        return key if isinstance(key, str) else list(self._layers)[key]

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers.values())


def _checked_layer(layer: Any) -> Any:
    if isinstance(layer, type):
        raise DTypeError(f"Sequential got the class {layer.__name__}. Pass a layer: {layer.__name__}().")
    if not callable(layer):
        raise DTypeError(f"Sequential takes layers, not a {type(layer).__name__}. For a list, write *layers.")
    return layer
