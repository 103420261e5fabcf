"""The Python objects that a function can reach.

vmap and a compiled scan call a function once where a loop would call it many times. That is the same only if the
function changes none of these, and so draws from none of them.
"""

import array
import gc
import io
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from minigrad.autograd import Tensor
from minigrad.ops.stand_in import StandIn


class Sealed:
    """The base of a class that holds only minigrad's own bookkeeping, which there is no need to look through."""


_NOT_OPENED = (Sealed, Tensor, StandIn, np.ndarray, np.generic, np.ufunc, io.IOBase)
_CACHED = type(lru_cache(abs))
_CALLED_UNNAMED = [
    "forward",
    "__call__",
    "__next__",
    "__enter__",
    "__exit__",
    "__getattr__",
    "__get__",
    "__missing__",
    "__post_init__",
]
# With one of these, code can reach an attribute that it does not name.
_BY_TEXT = {"getattr", "attrgetter", "methodcaller", "vars", "__dict__", "children", "modules"}
_HOUSEKEEPING = {*vars(object), "__setstate__", "__deepcopy__"}
_ATOMS = frozenset([int, float, bool, str, type(None)])
_LIBRARIES = sys.stdlib_module_names | {"minigrad", "numpy", "scipy", "pandas"}


def reachable(root: Any, attributes_of: Callable[[type], Mapping[str, Any]] = vars) -> Iterator[Any]:
    """Whatever `root` holds, however deeply, and the globals that its code names. Libraries' code is not followed.

    A method, or an attribute that may lead a long way, counts only once some code on the way has named it.
    """
    unvisited, seen, mentioned = [root], set[object](), set(_CALLED_UNNAMED)
    unnamed: dict[str, list[Any]] = {}

    def open_class(kind: type) -> None:
        bases = [base for base in kind.__mro__ if is_the_users(base.__module__)]
        callers = [np.ndarray, *(base for base in kind.__mro__ if base not in bases)]
        for name, item in (pair for base in bases for pair in attributes_of(base).items()):
            if not hasattr(type(item), "__get__"):
                unvisited.extend([] if name.startswith(("__", "_abc_")) else [item])
            elif name not in _HOUSEKEEPING and any(name in vars(each) for each in callers):  # An operator, say.
                unvisited.append(item)
            else:
                unnamed.setdefault(name, []).append(item)

    def open_object(value: Any, kind: type) -> None:
        if (kind, "class") not in seen:
            seen.add((kind, "class"))
            open_class(kind)
        attributes = _dict_of(value) if kind.__dictoffset__ else {}
        known = {id(kind), id(attributes), *map(id, attributes.values())}
        unvisited.extend([each for each in gc.get_referents(value) if id(each) not in known])
        for name, item in attributes.items():
            is_long = type(item) in (list, tuple, dict) and len(item) > 1000
            is_foreign = is_the_users(home := type(item).__module__) and home != kind.__module__
            waits = (is_long or is_foreign) and is_the_users(kind.__module__) and str(name)[:1] != "_"
            (unnamed.setdefault(name, []) if waits else unvisited).append(item)

    while unvisited:
        yield (value := unvisited.pop())
        kind = type(value)
        if kind in _ATOMS or id(value) in seen or issubclass(kind, _NOT_OPENED):
            pass
        elif kind in (list, tuple, dict, types.CellType):
            unvisited += gc.get_referents(value)
        elif kind is _CACHED:
            unvisited.append(value.__wrapped__)
        elif kind is types.FunctionType:
            unvisited += [value.__closure__, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
            if is_the_users(value.__globals__.get("__name__")):
                mentioned.update(names := names_in(value.__code__))
                unvisited += _named(value.__globals__, names)
        elif issubclass(kind, type):  # It may be called.
            open_class(value)
            unvisited += [attributes_of(base).get("__init__") for base in value.__mro__]
        elif not issubclass(kind, types.ModuleType):
            open_object(value, kind)
        seen.add(id(value))
        if not unvisited:
            named = [name for name in unnamed if name in mentioned or not _BY_TEXT.isdisjoint(mentioned)]
            unvisited += [item for name in named for item in unnamed.pop(name)]


class Seen:
    """An object as it was when reached. It equals a later sight of it, unless `+=` has changed its contents."""

    def __init__(self, value: Any, contents: object) -> None:
        has_bytes = issubclass(type(value), np.ndarray | bytearray | array.array | memoryview)
        self.value, self._contents = value, np.asarray(value).tobytes() if has_bytes else id(contents)

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value and self._contents == other._contents


@lru_cache(maxsize=1024)
def is_the_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def is_an_iterator(value: Any) -> bool:
    """Nothing shows whether one has been advanced. An open file, as in a logger, does not count."""
    return hasattr(type(value), "__next__") and not issubclass(type(value), io.IOBase)


@lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Every global and attribute that the code, or a function inside it, may name."""
    inner = [name for each in code.co_consts if type(each) is types.CodeType for name in names_in(each)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _named(scope: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
    """What those names are in a module, and in the user's modules that it leads to, as for `settings.rng`."""
    scopes, found = [scope], []
    for each in scopes:
        for value in (each[name] for name in names if name in each):
            found.append(value)
            inner = _dict_of(value) if issubclass(type(value), types.ModuleType) else scope
            if is_the_users(inner.get("__name__")) and not any(inner is known for known in scopes):
                scopes.append(inner)
    return found


def _dict_of(value: Any) -> dict[str, Any]:
    """`vars`, with none of the object's own code run."""
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
