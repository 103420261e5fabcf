"""The Python objects that a function can reach.

vmap and a compiled scan call a function once where a loop would call it many times. That is the same only if the
function changes none of these, and so draws from none of them.
"""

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


_NOT_OPENED = (Sealed, Tensor, StandIn, np.ndarray, np.generic, np.ufunc, type(lru_cache(abs)), io.IOBase)
_ATOMS = frozenset([int, float, bool, str, type(None)])
_LIBRARIES = sys.stdlib_module_names | {"minigrad", "numpy", "scipy", "pandas"}


def reachable(root: Any, attributes_of: Callable[[type], Mapping[str, Any]] = vars) -> Iterator[Any]:
    """Whatever `root` holds, however deeply, and the globals that its code names. Libraries' code is not followed."""
    unvisited, seen = [root], set()
    while unvisited:
        yield (value := unvisited.pop())
        kind = type(value)
        if kind in _ATOMS or id(value) in seen or issubclass(kind, _NOT_OPENED):
            continue
        seen.add(id(value))
        if kind in (list, tuple, dict, types.CellType):
            unvisited += gc.get_referents(value)
        elif kind is types.FunctionType:
            unvisited += [value.__closure__, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
            if is_the_users(value.__globals__.get("__name__")):
                unvisited += _named(value.__globals__, names_in(value.__code__))
        elif issubclass(kind, type):
            for base in (base for base in value.__mro__ if is_the_users(base.__module__)):
                unvisited += [item for name, item in attributes_of(base).items() if _may_run_or_change(name, item)]
        elif not issubclass(kind, types.ModuleType):
            unvisited += [kind, _dict_of(value) if kind.__dictoffset__ else None, *gc.get_referents(value)]


@lru_cache(maxsize=1024)
def is_the_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def is_an_iterator(value: Any) -> bool:
    """Nothing shows whether one has been advanced. An open file, as in a logger, does not count."""
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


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


def _may_run_or_change(name: str, item: Any) -> bool:
    """False for what Python itself keeps in a class, and for `__init__`, which has run already."""
    return name != "__init__" and (type(item) is types.FunctionType or not name.startswith(("__", "_abc_")))
