"""Writing LLVM's assembly language as text. A `Value` is a vector in a register, and its operators write the code."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

BOOL, BYTE, INDEX = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64)


@functools.cache
def type_name(dtype: np.dtype[Any], lanes: int = 1) -> str:
    scalar = {"f4": "float", "f8": "double", "b1": "i1"}.get(dtype.str[1:], f"i{dtype.itemsize * 8}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class Routine:
    """A function being written. It takes a table of addresses, and returns whether all its requirements held."""

    def __init__(self, name: str, declarations: dict[str, str]) -> None:
        self.name, self.declarations = name, declarations
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._block, self._count = "entry", 0
        self._known: dict[str, str] = {}  # Results that the code so far has already worked out.

    def __str__(self) -> str:
        lines = ["entry:", *self._entry, *self._lines, "ret i1 true", "failed:", "ret i1 false"]
        return "\n".join([f"define internal i1 @{self.name}(ptr %table) noinline nounwind {{", *lines, "}"])

    def _new_name(self) -> str:
        self._count += 1
        return f"n{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def result(self, instruction: str, at_entry: bool = False) -> str:
        name = f"%{self._new_name()}"
        (self._entry if at_entry else self._lines).append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """For an instruction that always gives the same result, and so is written only once."""
        if instruction not in self._known:
            self._known[instruction] = self.result(instruction)
        return self._known[instruction]

    def value(self, instruction: str, dtype: np.dtype[Any], lanes: int = 1) -> Value:
        return Value(self, self.pure(instruction), dtype, lanes)

    def constant(self, number: Any, dtype: np.dtype[Any], lanes: int = 1) -> Value:
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", dtype.type(number)).hex()
        else:
            text = str(bool(number)).lower() if dtype.kind == "b" else str(int(number))
        return Value(self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)

    # Memory. A boolean takes a byte there.

    def moved(self, pointer: str, dtype: np.dtype[Any], elements: Value | int) -> str:
        distance = elements if isinstance(elements, Value) else f"i64 {elements}"
        return self.pure(f"getelementptr i{dtype.itemsize * 8}, ptr {pointer}, {distance}") if elements else pointer

    def load(self, pointer: str, dtype: np.dtype[Any], lanes: int = 1) -> Value:
        stored = BYTE if dtype.kind == "b" else dtype
        name = self.result(f"load {type_name(stored, lanes)}, ptr {pointer}, align 1")
        return Value(self, name, stored, lanes).cast(dtype)

    def store(self, pointer: str, value: Value) -> None:
        self.do(f"store {value.cast(BYTE) if value.dtype.kind == 'b' else value}, ptr {pointer}, align 1")

    def local(self, dtype: np.dtype[Any], size: int) -> str:
        """Memory for this function alone. LLVM keeps it in registers, if every position used in it is a constant."""
        return self.result(f"alloca [{size} x {type_name(BYTE if dtype.kind == 'b' else dtype)}]", at_entry=True)

    # Control.

    def _start(self, block: str) -> None:
        self._block = block
        self.do(f"{block}:")

    def require(self, condition: Value) -> None:
        if condition.lanes > 1:
            bits = self.pure(f"bitcast {condition} to i{condition.lanes}")
            condition = self.value(f"icmp eq i{condition.lanes} {bits}, -1", BOOL)
        passed = self._new_name()
        self.do(f"br {condition}, label %{passed}, label %failed, !prof !0")
        self._start(passed)

    def require_call(self, function: str, arguments: str) -> None:
        self.require(Value(self, self.result(f"call i1 @{function}({arguments})"), BOOL))

    def call_ufunc_loop(self, addresses: Sequence[int], dtype: np.dtype[Any], count: int, *operands: Value) -> Value:
        """Run it on the first lanes. It takes pointers to its operands and its result, a count, and their strides."""
        function, context, data = (f"inttoptr (i64 {address} to ptr)" for address in addresses)
        lanes, dtypes = operands[0].lanes, [*(operand.dtype for operand in operands), dtype]
        cells = [self.local(each, lanes) for each in dtypes]
        pointers, sizes = self.local(INDEX, len(cells)), self.local(INDEX, len(cells) + 1)
        for cell, operand in zip(cells, operands):
            self.store(cell, operand)
        for i, cell in enumerate(cells):
            self.do(f"store ptr {cell}, ptr {self.moved(pointers, INDEX, i)}")
        for i, size in enumerate([count, *(each.itemsize for each in dtypes)]):
            self.store(self.moved(sizes, INDEX, i), self.constant(size, INDEX))
        arguments = ", ".join(f"ptr {each}" for each in (context, pointers, sizes, self.moved(sizes, INDEX, 1), data))
        self.require(Value(self, self.result(f"call i32 {function}({arguments})"), np.dtype(np.int32)).equals(0))
        return joined([self.load(self.moved(cells[-1], dtype, i), dtype) for i in range(count)], lanes)

    @contextlib.contextmanager
    def unless(self, usual: Value) -> Iterator[None]:
        rare, after, known = self._new_name(), self._new_name(), self._known.copy()
        self.do(f"br {usual}, label %{after}, label %{rare}, !prof !0")
        self._start(rare)
        yield
        self.do(f"br label %{after}")
        self._start(after)
        self._known = known

    @contextlib.contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `range(0, stop, step)`, for a `stop` above 0."""
        body, after, before, known = self._new_name(), self._new_name(), self._block, self._known.copy()
        self.do(f"br label %{body}")
        self._start(body)
        counter, line = Value(self, self.result("phi i64"), INDEX), len(self._lines) - 1
        yield counter
        following = counter + step
        self._lines[line] += f" [0, %{before}], [{following.name}, %{self._block}]"
        self.do(f"br {following < stop}, label %{body}, label %{after}")
        self._start(after)
        self._known = known


class Cell:
    """A register that a loop updates."""

    def __init__(self, start: Value) -> None:
        self._like, self._pointer = start, start.code.result(f"alloca {start.type}", at_entry=True)
        self.set(start)

    def get(self) -> Value:
        like = self._like
        return Value(like.code, like.code.result(f"load {like.type}, ptr {self._pointer}"), like.dtype, like.lanes)

    def set(self, value: Value) -> None:
        value.code.do(f"store {value}, ptr {self._pointer}")


def _operator(**by_kind: str) -> Callable[[Value, Any], Value]:
    """An operator, from its instruction for floats (f), signed (i) and unsigned (u) integers, and booleans (b)."""

    def operate(self: Value, other: Any) -> Value:
        instruction = by_kind[self.dtype.kind]
        dtype = BOOL if "cmp" in instruction else self.dtype
        return self.code.value(f"{instruction} {self}, {self.like(other).name}", dtype, self.lanes)

    return operate


def _ordering(name: str) -> Callable[[Value, Any], Value]:
    return _operator(f=f"fcmp o{name}", i=f"icmp s{name}", u=f"icmp u{name}", b=f"icmp u{name}")


class Value:
    """One number, or several lanes of them. The other operand of an operator has its type, or is a Python number."""

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: Routine, name: str, dtype: np.dtype[Any], lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes, self.type = code, name, dtype, lanes, type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype, self.lanes)

    __add__ = _operator(f="fadd", i="add", u="add", b="or")
    __sub__ = _operator(f="fsub", i="sub", u="sub")
    __mul__ = _operator(f="fmul", i="mul", u="mul", b="and")
    __truediv__ = _operator(f="fdiv")
    __and__ = _operator(i="and", u="and", b="and")
    __or__ = _operator(i="or", u="or", b="or")
    __xor__ = _operator(i="xor", u="xor", b="xor")
    __lshift__, __rshift__ = _operator(i="shl"), _operator(i="ashr")
    __lt__, __le__, __gt__, __ge__ = _ordering("lt"), _ordering("le"), _ordering("gt"), _ordering("ge")
    equals = _operator(f="fcmp oeq", i="icmp eq", u="icmp eq", b="icmp eq")
    differs = _operator(f="fcmp une", i="icmp ne", u="icmp ne", b="icmp ne")

    def __neg__(self) -> Value:
        is_float = self.dtype.kind == "f"
        return self.code.value(f"fneg {self}", self.dtype, self.lanes) if is_float else self.like(0) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def where(self, condition: Value, otherwise: Any) -> Value:
        """This where the condition is true."""
        return self.code.value(f"select {condition}, {self}, {self.like(otherwise)}", self.dtype, self.lanes)

    def call(self, function: str, *others: Any) -> Value:
        """A function of floats: one of LLVM's own, or one from the C library."""
        if function.startswith("llvm."):
            function += f".{f'v{self.lanes}' * (self.lanes > 1)}f{self.dtype.itemsize * 8}"
        arguments = [self, *map(self.like, others)]
        types = ", ".join([self.type] * len(arguments))
        self.code.declarations[function] = f"declare {self.type} @{function}({types}) nounwind memory(none)"
        listed = ", ".join(map(str, arguments))
        return self.code.value(f"call {self.type} @{function}({listed})", self.dtype, self.lanes)

    def times_plus(self, factor: Any, term: Any) -> Value:
        """In one instruction with one rounding, on a CPU that has it."""
        return self.call("llvm.fmuladd", factor, term)

    def cast(self, dtype: np.dtype[Any]) -> Value:
        """As `astype`. A float outside an integer's range becomes an integer that differs from CPU to CPU."""
        old = self.dtype
        if old == dtype:
            return self
        if dtype.kind == "b":
            return self.differs(0)
        if old.kind == "f" and dtype.kind == "i":
            return self.code.value(f"freeze {self._converted('fptosi', dtype)}", dtype, self.lanes)
        if old.kind == "f":
            return self._converted("fpext" if dtype.itemsize > old.itemsize else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._converted("sitofp" if old.kind == "i" else "uitofp", dtype)
        if old.kind == "b" or dtype.itemsize > old.itemsize:
            return self._converted("sext" if old.kind == "i" else "zext", dtype)
        return self._converted("trunc", dtype) if dtype.itemsize < old.itemsize else self.view(dtype)

    def view(self, dtype: np.dtype[Any]) -> Value:
        return self._converted("bitcast", dtype)

    def _converted(self, instruction: str, dtype: np.dtype[Any]) -> Value:
        return self.code.value(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    # Moving lanes about.

    def picked(self, lanes: Iterable[int | None]) -> Value:
        """A value made of these lanes. What stands in a lane given as None does not matter."""
        lanes = list(lanes)
        if lanes == list(range(self.lanes)):
            return self
        if len(lanes) == 1:
            return self.code.value(f"extractelement {self}, i32 {lanes[0]}", self.dtype)
        source = self if self.lanes > 1 else joined([self], len(lanes))
        mask = ", ".join([f"i32 {'poison' if lane is None else lane}" for lane in lanes])
        instruction = f"shufflevector {source}, {source.type} poison, <{len(lanes)} x i32> <{mask}>"
        return self.code.value(instruction, self.dtype, len(lanes))

    def first(self, count: int, lanes: int | None = None) -> Value:
        """The first lanes, padded out if more are asked for."""
        return self.picked([*range(count), *[None] * ((lanes or count) - count)])

    def padded(self, count: int, filler: Any) -> Value:
        """With `filler` in all but the first lanes."""
        mask = ", ".join(f"i1 {str(lane < count).lower()}" for lane in range(self.lanes))
        return self if count >= self.lanes else self.where(Value(self.code, f"<{mask}>", BOOL, self.lanes), filler)

    def across_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        """One number, by combining halves."""
        if not (half := self.lanes // 2):
            return self
        return combine(self.picked(range(half)), self.picked(range(half, self.lanes))).across_lanes(combine)


def joined(numbers: list[Value], lanes: int) -> Value:
    """A vector that starts with these numbers."""
    code, dtype = numbers[0].code, numbers[0].dtype
    if lanes == 1:
        return numbers[0]
    vector = Value(code, "poison", dtype, lanes)
    for lane, number in enumerate(numbers):
        vector = code.value(f"insertelement {vector}, {number}, i32 {lane}", dtype, lanes)
    return vector
