"""What a Module holds beside its layers and weights: settings, counters, logs and objects of the user's own."""

import enum
import functools
import re
import uuid
from collections.abc import Set
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import column_names, digest
from minigrad.autograd import Tensor
from minigrad.ops import plain
from minigrad.randomness import stream_of
from minigrad.state import Stateful
from minigrad.transforms.reachable import is_an_iterator, is_the_users, reachable

_PLAIN = (int, float, bool, str, type(None), tuple)


def parts(value: Any) -> list[tuple[tree.Path, Any]]:
    """A value and all that is inside it, but for what is inside layers and libraries' objects."""

    def inside(part: Any) -> tree.Branches:
        if type(part) is FunctionType:
            cells = [cell.cell_contents for cell in part.__closure__ or () if cell != CellType()]
            return enumerate([*cells, part.__defaults__]) if is_the_users(part.__module__) else None
        if type(part) in (MethodType, BuiltinMethodType) and not isinstance(part.__self__, ModuleType):
            return [("__self__", part.__self__)]
        if type(part) is functools.partial:
            return enumerate([part.func, part.args, part.keywords])
        is_opened = type(part) is SimpleNamespace or is_the_users(type(part).__module__)
        if not is_opened or isinstance(part, Stateful | type) or tree.branches(part) is not None:
            return tree.branches(part)
        slots = [
            name
            for base in type(part).__mro__
            for name, item in vars(base).items()
            if type(item) is MemberDescriptorType
        ]
        return [
            *getattr(part, "__dict__", {}).items(),
            *((name, getattr(part, name, None)) for name in slots if name != "__dict__"),
        ]

    return list(tree.walk(value, inside))


def held_by(owner: Stateful) -> dict[str, Any]:
    """Its attributes, and the numbers and containers that the user's classes keep for it."""
    classes = [base for base in type(owner).__mro__ if is_the_users(base.__module__)]
    shared = [(f"{base.__name__}.{key}", key, value) for base in classes for key, value in vars(base).items()]
    kinds = (*_PLAIN, list, dict, np.ndarray)
    return vars(owner) | {name: value for name, key, value in shared if type(value) in kinds and key[:2] != "__"}


def streams_in(value: Any) -> dict[str, Any]:
    """The generators in it, by the way to each. One may be deep inside a library's object."""
    found: dict[str, Any] = {}
    for path, part in parts(value):
        is_closed = not (isinstance(part, Stateful | type | FunctionType) or is_the_users(type(part).__module__))
        inner = reachable(part) if is_closed and hasattr(part, "__dict__") else [part]
        found |= {str((path, i)): each for i, each in enumerate(filter(None, map(stream_of, inner)))}
    return found


def as_text(value: Any) -> str:
    """The same for equal values, in any process."""
    if all(type(part) in _PLAIN or isinstance(part, np.number) for _, part in parts(value)):
        return repr(value)
    return repr([(path, _own_text(part)) for path, part in parts(value)])


def _own_text(part: Any) -> str:
    if isinstance(part, np.ndarray) or (type(part) is Tensor and not (part.requires_grad and part.is_leaf)):
        return digest(np.asarray(plain(part)))
    if callable(part) or isinstance(part, Stateful) or stream_of(part) or tree.branches(part) is not None:
        return type(part).__name__
    if hasattr(part, "__array__") and not isinstance(part, np.generic):  # A table's repr leaves rows out.
        values = np.asarray(part)
        return repr(column_names(part)) + digest(values.astype(str) if values.dtype.hasobject else values)
    if is_an_iterator(part):  # Nothing shows how far it has gone, so it equals no other.
        return uuid.uuid4().hex
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(sorted(map(repr, part)) if isinstance(part, Set) else part))


def savable(owner: Stateful) -> dict[str, Any]:
    """The attributes that come back from a checkpoint as they went in, and that are not saved as state."""

    def comes_back(path: tree.Path, part: Any) -> bool:
        is_numbers = (type(part) is np.ndarray or isinstance(part, np.generic)) and part.dtype.kind in "biufc"
        return (is_numbers or type(part) in (*_PLAIN, list, dict)) and all(type(key) in (int, str) for key in path)

    others = {name: value for name, value in vars(owner).items() if name not in owner.state_attributes}
    return {name: value for name, value in others.items() if all(comes_back(*each) for each in parts(value))}


def load(owner: Stateful, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        vars(owner)[name] = _refilled(vars(owner).get(name), value)


def _refilled(held: Any, saved: Any) -> Any:
    """A list, a dict or an array stays the same object, as code outside may hold it too."""
    if type(held) is type(saved) is list:
        held[:] = [*map(_refilled, held, saved), *saved[len(held) :]]
    elif type(held) is type(saved) is dict:
        items = {key: _refilled(held.get(key), item) for key, item in saved.items()}
        held.clear()
        held.update(items)
    elif (
        type(held) is type(saved) is np.ndarray
        and (held.shape, held.dtype) == (saved.shape, saved.dtype)
        and held.flags.writeable
    ):
        held[...] = saved
    elif not (isinstance(held, enum.Enum) and held == saved):  # 0.1.0 saved a member of an IntEnum as its bare value.
        return saved
    return held
