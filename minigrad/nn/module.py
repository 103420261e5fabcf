"""Module: a function together with the parameters that it owns."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from minigrad import advice, columns, loans, tree
from minigrad.arrays import to_array
from minigrad.autograd import Tensor, as_tensor, no_grad
from minigrad.errors import DataError, DTypeError, MinigradError, ShapeError, StateError
from minigrad.ops import plain
from minigrad.state import Stateful, uninterrupted
from minigrad.threads import ThreadVar

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_setting_modes: ThreadVar[frozenset[int]] = ThreadVar(frozenset())


_HAVE_NO_NAMES = (Tensor, np.ndarray)
_HOLD_NOTHING = frozenset([int, float, bool, str, type(None)])


class Parameter(Tensor):
    """A Tensor that the Module holding it trains and saves."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True, dtype: Any = None) -> None:
        values = as_tensor(plain(data), dtype)
        # In C order, as an update is ten times slower when a weight and its gradient are laid out differently.
        super().__init__(values.copy() if values.ndim > 1 else values, requires_grad)


class Buffer(Tensor):
    """A Tensor that the Module holding it saves but does not train, such as a running mean."""

    __slots__ = ()


class _HasForward(Protocol[P, R]):
    def forward(self, *args: P.args, **options: P.kwargs) -> R: ...


class Module(Stateful):
    """Subclass it, keep layers and Parameters in attributes, lists or dicts, and write `forward`."""

    state_attributes = ("training",)

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if cls.__init__ is object.__init__ or cls.__init__.__module__.startswith("minigrad.nn."):
            advice.refuse_missing_options(cls.__name__, cls.__init__, options)
            advice.refuse_data_as_settings(cls, *args)
            if cls.__init__ is object.__init__ and (args or options):  # With a __new__, Python no longer says so.
                raise TypeError(f"{cls.__name__}() takes no arguments")
        return super().__new__(cls)

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a method `forward(self, x)`.")

    def __call__(self: _HasForward[P, R], *args: P.args, **options: P.kwargs) -> R:
        try:
            if args and isinstance(args[0], _HAVE_NO_NAMES):
                return self.forward(*args, **options)
            return _call_with_matched_columns(self, list(args), options)  # type: ignore[no-any-return]
        except (DataError, ShapeError) as error:
            if type(self).__module__ == "minigrad.nn.losses" and (likelier := advice.swapped(*args)):
                raise likelier from error
            raise

    @property
    def training(self) -> bool:
        """Whether it is in training mode. See `train`."""
        loans.refuse_if_borrowed(self)
        mode = self.__dict__.get("training", True)
        loans.refuse_if_borrowed(self)  # Another thread may have taken it just then.
        return mode  # type: ignore[no-any-return]

    @training.setter
    def training(self, mode: bool) -> None:
        loans.refuse_if_borrowed(self)
        self.__dict__["training"] = mode

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name) if name != "training" else None
        if value is None or isinstance(value, Parameter | Buffer) or not isinstance(held, Parameter | Buffer):
            super().__setattr__(name, value)
        elif isinstance(held, Buffer):
            buffer = Buffer(plain(value))
            buffer[...] = value  # So that it keeps any graph.
            super().__setattr__(name, buffer)
        else:
            raise DTypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a plain value in its place would not be "
                f"trained. Write .{name}.data = values, or .{name} = nn.Parameter(values)."
            )

    def __getstate__(self) -> Any:
        """A copy must not keep a mode that another thread has borrowed. That loan may start or end meanwhile."""
        before, state = loans.modes_to_restore(), super().__getstate__()
        state = dict(state) if type(state) is dict else state
        if (mode := (loans.modes_to_restore() | before).get(id(self))) is not None and type(state) is dict:
            state["training"] = mode
        return state

    def register_buffer(self, name: str, values: Any) -> None:
        """Keep `values` as a Buffer under that name."""
        setattr(self, name, None if values is None else Buffer(values))

    # Finding what it holds.

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        """Own parameters, then own buffers, then the rest: the order that PyTorch uses."""
        held = [item for item in vars(self).items() if type(item[1]) not in _HOLD_NOTHING]
        return sorted(held, key=lambda item: (not isinstance(item[1], Parameter), not isinstance(item[1], Buffer)))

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

    def stateful_parts(self) -> Iterable[Stateful]:
        return [member for _, member in members(self, deep=False)]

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
        for _, tensor in self._named(Parameter | Buffer):
            if tensor.dtype.kind == "f":
                tensor.astype_(dtype)
        return self

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the parameters and buffers, under PyTorch's keys. Any column names are in its `_metadata`."""
        state: Any = {name: np.array(plain(tensor), order="C") for name, tensor in saved_tensors(self).items()}
        if names := {path: found for path, module in self.named_modules() if (found := _column_names(module))}:
            state = OrderedDict(state)  # Unlike a dict, it takes attributes.
            vars(state)["_metadata"] = names
        return state  # type: ignore[no-any-return]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy values in from any arrays. If anything does not fit, all of it is listed and nothing changes."""
        if not isinstance(state, Mapping):
            raise StateError(f"load_state_dict takes a dict of arrays, not {type(state).__name__}.")
        tensors = saved_tensors(self)
        problems = [f"missing: {name}" for name in tensors if name not in state]
        problems += [f"surplus: {name}" for name in state if name not in tensors]
        loaded: dict[int, tuple[str, Any]] = {}
        for name in (name for name in tensors if name in state):
            tensor = tensors[name]
            try:
                with no_grad():
                    values = to_array(state[name], tensor.dtype, name)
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

        def assign() -> None:
            for tensor in tensors.values():
                tensor.data = loaded[id(tensor)][1]

        uninterrupted(assign)
        self._take_column_names(getattr(state, "_metadata", {}))

    def _take_column_names(self, metadata: Mapping[str, Mapping[str, Any]]) -> None:
        """Names belong with the weights that they came with. Those for a layer that is not here go to its holder."""
        modules, keys = dict(self.named_modules()), (columns.FEATURES, columns.TARGETS)
        for module in modules.values():
            for key in keys:
                vars(module).pop(key, None)
        for path, entries in metadata.items():
            while path not in modules:
                path = path.rpartition(".")[0]
            vars(modules[path]).update({key: list(entries[key]) for key in keys if key in entries})

    def _features_in(self, data: Any) -> list[Any] | None:
        """The columns that it was trained on, or else that a part of it was, if those are the ones in the data."""
        own, given = getattr(self, columns.FEATURES, None), columns.labels_of(data)
        if own is not None or given is None:
            return own
        inner = list(filter(None, (getattr(module, columns.FEATURES, None) for module in self.modules())))
        return next((names for names in inner if set(names) == set(given)), None)

    # Printing.

    def extra_repr(self) -> str:
        """The settings to show in `repr`."""
        return ", ".join(f"{name}={value!r}" for name, value in settings_of(self).items() if not name.startswith("_"))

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


advice.explain_missing_methods(Module, "Module", advice.MODULE_METHODS)


def _call_with_matched_columns(module: Any, args: list[Any], options: dict[str, Any]) -> Any:
    holder: Any = args or options  # The features are the first argument, however that is passed.
    for key in [0] if args else list(options)[:1]:
        passes_it_on = type(module).forward is not Sequential.forward  # Then a layer inside will match it itself.
        wanted = getattr(module, columns.FEATURES, None) if passes_it_on else module._features_in(holder[key])
        holder[key] = columns.matched(wanted, holder[key], "The input")
    return module.forward(*args, **options)


def _column_names(module: Module) -> dict[str, list[Any]]:
    return {key: list(names) for key in (columns.FEATURES, columns.TARGETS) if (names := vars(module).get(key))}


def set_mode(module: Module, training: bool) -> None:
    """`module.train(training)`, unless its class has taken that name for something else, such as a training loop."""
    train = type(module).train
    if train is not Module.train:
        parameters = list(inspect.signature(train).parameters.values())[1:] if callable(train) else []
        if not parameters or not (parameters[0].name == "mode" or parameters[0].default is True):
            train = Module.train
    train(module, training)


def settings_of(module: Module) -> dict[str, Any]:
    """The attributes that are plain values: numbers, text, and tuples of those."""
    return {name: value for name, value in vars(module).items() if name != "training" and _is_setting(value)}


def _is_setting(value: Any) -> bool:
    return all(isinstance(leaf, int | float | str) for leaf in tree.leaves(value, is_branch=lambda x: type(x) is tuple))


def members(value: Any, deep: bool = True, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every Module, Parameter and Buffer under `value`, by dotted name. Only if `deep` are inner Modules opened."""

    def inside(item: Any) -> tree.Branches:
        if isinstance(item, Module):
            return item._attributes() if deep or item is value else None
        return None if isinstance(item, Tensor) else tree.branches(item)

    for path, item in tree.walk(value, inside, outer=outer):
        if isinstance(item, (Module, Parameter, Buffer)):
            yield ".".join(map(str, path)), item
        elif isinstance(item, set | frozenset) and any(isinstance(each, Module | Parameter) for each in item):
            raise StateError(f"{path[-1]} is a set, which has no order to save its layers in. Use a list or a dict.")


def saved_tensors(module: Module) -> dict[str, Tensor]:
    """The parameters and buffers under every name that they have in `state_dict`."""
    return {name: member for name, member in members(module) if isinstance(member, Tensor)}


def _children(module: Module, outer: tuple[int, ...] = ()) -> list[tuple[str, Module]]:
    return [(name, each) for name, each in members(module, False, outer) if name and isinstance(each, Module)]


def _outline(module: Module, within: tuple[int, ...], counts: bool = False) -> str:
    inner = (*within, id(module))
    lines = [f"({name}): {_outline(child, inner, counts)}" for name, child in _children(module, within)]
    settings = module.extra_repr()
    if not lines:
        size = sum([m.size for _, m in members(module, outer=within) if counts and isinstance(m, Parameter)])
        return f"{type(module).__name__}({settings})" + (f"  # {size:,} parameters" if size else "")
    body = "\n".join([settings, *lines] if settings else lines).replace("\n", "\n  ")
    return f"{type(module).__name__}(\n  {body}\n)"


class Container(Module):
    """Holds layers in a list or a dict, and lets their positions or keys serve as their names."""

    _layers: Any

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_layers", ()):
            return object.__getattribute__(self, name)  # This raises again, with any advice.
        return self._layers[name]

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        others = [item for item in super()._attributes() if item[0] != "_layers"]
        return [*others, *(tree.branches(self._layers) or ())]

    def __len__(self) -> int:
        return len(self._layers)


class Sequential(Container):
    """Calls its layers in turn. Pass them one by one, or as a dict to name them."""

    _layers: dict[str, Any]

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        named = layers[0].items() if len(layers) == 1 and isinstance(layers[0], Mapping) else enumerate(layers)
        self._layers = {str(name): _checked_layer(layer) for name, layer in named}

    def forward(self, x: Any) -> Tensor:
        try:
            for layer in self._layers.values():
                x = layer(x)
        except Exception as error:
            if type(x) is tuple and advice.TUPLE not in str(error):
                error.add_note(advice.TUPLE)
            raise
        return x  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_layers", ()):
            self[name] = value
        elif isinstance(value, Module) and type(self).forward is Sequential.forward:
            raise DTypeError(
                f"A Sequential would never call a layer that is set as .{name}. To add it at the end, write "
                f"model[{name!r}] = layer. To keep it beside the others, put both in a Module of your own."
            )
        else:
            super().__setattr__(name, value)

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

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers.values())


def _checked_layer(layer: Any) -> Any:
    if isinstance(layer, type):
        raise DTypeError(f"Sequential got the class {layer.__name__}. Pass a layer: {layer.__name__}().")
    if not callable(layer):
        raise DTypeError(f"Sequential takes layers, not a {type(layer).__name__}. For a list, write *layers.")
    return layer
