"""The names that a function's code refers to, other than its own variables."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR")
_NOT_A_USE = ("LOAD_CLOSURE", "MAKE_CELL", "IMPORT_FROM")
_NO_EFFECT = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")
# Ways to reach values that no guard would see.
_BACK_DOORS = {"__getattribute__", "__globals__", "__closure__", "__builtins__", "__subclasses__", "__code__"}


class Reference(NamedTuple):
    """The kinds are "global", "closure", "import" and "hidden"."""

    kind: str
    name: str
    attributes: tuple[str, ...] = ()  # Those that are looked up on it straight away, as in np.linalg.solve.


@functools.lru_cache(maxsize=1024)
def references(code: types.CodeType) -> tuple[Reference, ...]:
    return tuple(dict.fromkeys(_references(code)))


def _references(code: types.CodeType) -> Iterator[Reference]:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
    for position, instruction in enumerate(instructions):
        name, rest = instruction.argval, instructions[position + 1 : position + 60]
        if instruction.opcode not in (*dis.hasname, *dis.hasfree) or instruction.opname in _NOT_A_USE:
            continue
        attributes = tuple(each.argval for each in itertools.takewhile(lambda each: each.opname in _ATTRIBUTE, rest))
        if name in _BACK_DOORS:
            yield Reference("hidden", f".{name}")
        elif instruction.opname in _ATTRIBUTE or name == "__class__":
            continue
        elif instruction.opname == "IMPORT_NAME":
            yield Reference("import", name)
        elif instruction.opcode in dis.hasfree:
            yield Reference("closure", name, attributes)
        elif name == "type" and _may_see_a_tracer(rest):
            yield Reference("hidden", "type(x), unlike isinstance(x, ...),")
        else:  # Any other instruction that takes a name might look among the globals.
            yield Reference("global", name, attributes)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _references(constant)


def _may_see_a_tracer(rest: Sequence[dis.Instruction]) -> bool:
    """For the code that follows `type`. `isinstance` sees a tracer as the array it stands for, but `type` cannot."""
    end = next((each for each in rest if each.opname.startswith(("RAISE", "RETURN", "POP", "JUMP", "FOR_"))), None)
    is_in_an_error = end is not None and end.opname.startswith("RAISE")  # A call that raises is run again eagerly.
    return not is_in_an_error and not (rest[0].argval == "self" and rest[1].opname.startswith("CALL"))
