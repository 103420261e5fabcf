"""The allow-lists: which values cannot change, and which libraries have no effects. All else is guarded or refused."""

import collections
import re
import types
from typing import Any

import numpy as np

from minigrad.errors import CompileError

# Exact types only: a subclass can have attributes and methods of its own.
_IMMUTABLE = {
    *(bool, int, float, complex, str, bytes, range, re.Pattern, np.finfo, np.iinfo, type(np.s_)),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.UnionType, types.GenericAlias),
    *(types.MemberDescriptorType, type(collections.namedtuple("Field", "field").field)),  # type: ignore[attr-defined]
    *(set(np.sctypeDict.values()) - {np.void, np.object_}),
}
# Built-in types that hold nothing that can change, and so can be the base of a class whose attributes are watched.
WATCHABLE_BASES = (object, int, float, complex, str, bytes, tuple)

_PURE_MODULES = (
    *("builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools", "collections"),
    *("typing", "abc", "copy", "contextlib", "types", "argparse", "dataclasses", "reprlib", "enum", "numbers"),
    *("fractions", "numpy", "scipy.special", "scipy.linalg", "scipy._lib", "minigrad"),
)
_IMPURE_MODULES = (
    "numpy.random",
    "minigrad.plot",
    "minigrad.testing.checks",
    "minigrad.train.checkpoint",
    "minigrad.train.fit",
    "minigrad.sklearn",
)
IMPURE_NAMES = {
    *("print", "input", "open", "eval", "exec", "globals", "locals", "__import__", "breakpoint", "id", "manual_seed"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savez", "savez_compressed", "savetxt"),
    *("datetime64", "seterr", "geterr"),
}


def is_immutable(value: Any) -> bool:
    if type(value) is np.ufunc:
        return "vectorized" not in value.__name__  # Those of np.frompyfunc run Python code.
    return type(value) in _IMMUTABLE or isinstance(value, np.dtype) or type(value).__module__ == "typing"


def _is_within(module: str | None, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in packages))


def is_pure(module: str | None) -> bool:
    return _is_within(module, _PURE_MODULES) and not _is_within(module, _IMPURE_MODULES)


def impure(path: str, module: str | None) -> CompileError:
    if "random" in str(module):
        return refusal(path, "draws random numbers that a program would freeze", "Call mg.generator() in the function")
    problem = "may have effects, or results that a program would freeze"
    return refusal(path, problem, "Call it outside, and pass the result in")


def refusal(path: str, problem: str, rewrite: str) -> CompileError:
    return CompileError(f"Cannot compile this function: {path} {problem}. {rewrite}.")
