"""The allow-list: which values cannot change, and which libraries have no effects. All else is refused."""

import enum
import numbers
import pathlib
import types

import numpy as np

from minigrad.errors import CompileError

IMMUTABLE = (
    *(numbers.Number, str, bytes, range, slice, frozenset, enum.Enum, pathlib.PurePath),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo),
    *(type(np.s_), types.UnionType, types.GenericAlias),
)
_PURE_MODULES = (
    *("builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools", "collections"),
    *("typing", "abc", "copy", "contextlib", "types", "argparse", "numpy", "scipy.special", "scipy.linalg", "minigrad"),
)
# Classes from those modules that keep nothing outside their instances' attributes.
PLAIN_CLASSES = {"SimpleNamespace", "Namespace", "_AttributeHolder", "ABC", "Generic", "object"}
IMPURE_NAMES = {
    *("print", "input", "open", "eval", "exec", "globals", "__import__", "breakpoint", "id", "manual_seed", "fit"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savez", "savetxt", "datetime64"),
}
FILE_METHODS = {"read_text", "read_bytes", "write_text", "write_bytes", "tofile", "open", "exists", "stat", "touch"}


def is_pure(module: str | None) -> bool:
    dotted = f"{module}."
    return dotted.startswith(tuple(f"{name}." for name in _PURE_MODULES)) and not dotted.startswith("numpy.random.")


def impure(path: str, module: str | None) -> CompileError:
    if "random" in str(module) or "random" in path:
        return refusal(path, "draws random numbers that a program would freeze", "Call mg.generator() in the function")
    problem = "may have effects, or results that a program would freeze"
    return refusal(path, problem, "Call it outside, and pass the result in")


def refusal(path: str, problem: str, rewrite: str) -> CompileError:
    return CompileError(f"Cannot compile this function: {path} {problem}. {rewrite}.")
