"""The names that a function's code refers to, other than its own variables.

A code object lists them all, in `co_freevars` and `co_names`. Its bytecode, which changes with each Python, can only
excuse a name from some guards. So an instruction that is not known here means more guards or a refusal, never fewer.
"""

import dis
import functools
import importlib.util
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ON_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_LOADS_A_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_SETS_A_VARIABLE = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_NAME", "DELETE_NAME", "STORE_DEREF", "DELETE_DEREF")
_NOT_ON_A_GLOBAL = (*_ON_AN_ATTRIBUTE, "LOAD_SUPER_ATTR", "IMPORT_FROM")
_PASSES_A_CELL_ON = ("LOAD_CLOSURE", "LOAD_FAST", "LOAD_FAST_BORROW")  # To an inner function, whose code is read too.
# The beginnings of the names of instructions that go straight on to the next, as in building an error's message.
_GOES_ON = (
    *("LOAD_", "STORE_FAST", "CALL", "PRECALL", "PUSH_NULL", "KW_NAMES", "BUILD_", "BINARY_", "UNARY_", "COMPARE_OP"),
    *("FORMAT_", "CONVERT_VALUE", "LIST_", "DICT_", "MAKE_FUNCTION", "SET_FUNCTION", "GET_ITER", "COPY", "SWAP", "NOP"),
)
# Ways to reach what no guard would see.
_BACK_DOORS = {"__getattribute__", "__globals__", "__closure__", "__builtins__", "__subclasses__", "__code__"}
_BACK_DOORS |= {"tofile", "dump"}  # With these, an array writes a file.


class Reference(NamedTuple):
    """The kinds are "global", "closure", "import" and "hidden"."""

    kind: str
    name: str
    attributes: tuple[str, ...] = ()  # Those that are looked up on it straight away, as in np.linalg.solve.


class _Use(NamedTuple):
    opname: str
    following: Sequence[dis.Instruction] = ()

    @property
    def attributes(self) -> tuple[str, ...]:
        lookups = itertools.takewhile(lambda each: each.opname in _ON_AN_ATTRIBUTE, self.following)
        return tuple(each.argval for each in lookups) if self.opname in _LOADS_A_VARIABLE else ()


_UNKNOWN = [_Use("unknown")]  # What is assumed of a name that no instruction is seen to use.


@functools.lru_cache(maxsize=1024)
def references(code: types.CodeType) -> tuple[Reference, ...]:
    return tuple(dict.fromkeys(_references(code)))


def _references(code: types.CodeType) -> Iterator[Reference]:
    of_names, of_variables = _uses(code)
    for name in code.co_freevars:
        for use in of_variables.get(name, _UNKNOWN):
            if use.opname not in _PASSES_A_CELL_ON:
                yield Reference("closure", name, use.attributes)
    for name in code.co_names:
        for use in of_names.get(name, _UNKNOWN):
            yield from _meanings(name, use)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _references(constant)


def _uses(code: types.CodeType) -> tuple[dict[str, list[_Use]], dict[str, list[_Use]]]:
    """The instructions that may use each of `co_names`, and those that may use each variable."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    of_names, of_variables = defaultdict(list), defaultdict(list)
    for position, each in enumerate(instructions):
        is_a_constant = each.opcode in dis.hasconst
        is_on_a_variable = each.opcode in dis.haslocal or each.opcode in dis.hasfree
        names = () if is_a_constant else each.argval if type(each.argval) is tuple else (each.argval,)
        for name in (name for name in names if type(name) is str):
            use = _Use(each.opname, instructions[position + 1 : position + 60])
            if each.opcode not in dis.hasname:
                of_variables[name].append(use)
            if not is_on_a_variable:
                of_names[name].append(use)
    return of_names, of_variables


def _meanings(name: str, use: _Use) -> Iterator[Reference]:
    """All that one use of a name in `co_names` may refer to."""
    if name in _BACK_DOORS:
        yield Reference("hidden", f".{name}")
    elif use.opname == "IMPORT_NAME":
        yield Reference("import", name)
    elif use.opname not in _NOT_ON_A_GLOBAL:
        if name == "type" and _may_see_a_tracer(use.following):
            yield Reference("hidden", "type(x), unlike isinstance(x, ...),")
        if use.opname not in (*_LOADS_A_VARIABLE, *_SETS_A_VARIABLE) and _is_a_module(name):
            yield Reference("import", name)
        yield Reference("global", name, use.attributes)


def _is_a_module(name: str) -> bool:
    package = name.partition(".")[0]
    return not package or package in sys.modules or importlib.util.find_spec(package) is not None


def _may_see_a_tracer(following: Sequence[dis.Instruction]) -> bool:
    """For the code that follows `type`. `isinstance` sees a tracer as the array it stands for, but `type` cannot."""
    end = next((each.opname for each in following if not each.opname.startswith(_GOES_ON)), "")
    is_in_an_error = end == "RAISE_VARARGS"  # A call that raises is run again eagerly.
    is_of_self = len(following) > 1 and following[0].argval == "self" and following[1].opname in ("PRECALL", "CALL")
    return not (is_in_an_error or is_of_self)
