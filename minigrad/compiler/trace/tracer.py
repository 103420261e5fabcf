"""Tracer: a stand-in for an array that writes down each NumPy call made on it.

It carries this call's real value along, so NumPy itself works out every shape and dtype.
"""

from __future__ import annotations

import copy
import itertools
import operator
import os
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import copy_context
from sys import _getframe
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from minigrad import tree
from minigrad.arrays import FLOATS, Array, Function, Settings, read_only
from minigrad.autograd.graph import Node, backpropagate
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.compiler.program import VIEWS, Instruction, Variable, check, draw, has_keys, keys_of
from minigrad.errors import CompileError, UnknownValueError, ignoring_errors
from minigrad.ops import queries
from minigrad.ops.guard import Guarded, is_ours
from minigrad.ops.index import as_index, masked
from minigrad.ops.op import op
from minigrad.ops.operand import Operand, as_array, plain
from minigrad.ops.reduce import logsumexp
from minigrad.ops.registry import NUMPY_FUNCTIONS
from minigrad.ops.stand_in import tracing
from minigrad.randomness import NOT_DRAWS, drawing_from, generator
from minigrad.threads import ThreadVar
from minigrad.transforms import facade
from minigrad.transforms.batched import Batched, open_levels
from minigrad.transforms.facade import OPERATORS, WRITE_ADVICE, ArrayFacade

_REWRITES = {
    "Conversion to an ndarray": "Leave out np.asarray and .numpy(). To index an array with it, make that a Tensor.",
    **WRITE_ADVICE,
}
_FIXED_SHAPE = {*OPERATORS, *VIEWS, facade.astype, check, draw, np.count_nonzero, np.stack, np.concatenate, np.clip}
_FIXED_SHAPE |= {np.asarray}
# These give a view or a copy according to the memory order of their input, which may differ on a later call.
_MAY_BE_VIEWS = {facade.reshape, np.reshape, np.ravel, np.ascontiguousarray, np.asfortranarray}
_DIFFER_UNLESS_FINITE = {np.linalg.norm, np.interp, np.polyval, np.gradient}  # Our versions, from NumPy's.
LIBRARY_FOLDERS = tuple(os.path.dirname(str(library.__file__)) + os.sep for library in (tree, np))
_KEPT = "A value from an earlier trace, or from inside a scan, was kept. Return results rather than storing them."

_expanding: ThreadVar[tuple[Function, ...]] = ThreadVar(())  # Our version of one of these may call NumPy's.
innermost: ThreadVar[Trace] = ThreadVar(None)  # type: ignore[arg-type]


class Trace:
    """The instructions so far. The step of a scan has a Trace of its own, which is open inside a `with` block."""

    def __init__(self, outer: Trace | None = None, runs_loops: bool = False, prefix: str = "v") -> None:
        self.prefix = prefix  # Of its variables' names.
        self.instructions: list[Instruction] = []
        self.runs_loops = runs_loops
        self.lineage: tuple[Trace, ...] = (*outer.lineage, self) if outer else (self,)
        self.free: dict[Variable, Tracer] = {}  # What it uses from the traces around it.
        # The real one is drawn from when the program runs.
        self.generator: Any = copy.deepcopy(outer.generator if outer else generator())
        self.is_open, self.reads_memory_order = outer is None, False
        # A shortcut takes the usual values for granted, such as gradients with no NaN, and checks for those.
        self.takes_shortcuts, self.has_shortcuts = True, False
        self.whole_calls = 0  # How often a user's function has become one instruction.
        self.has_guesses = False  # Whether some values are not this call's real ones, as a loop was not run.
        # Errors that no op recovered from. If the function returns all the same, it caught one and took a detour.
        self.errors: list[tuple[int, Exception]] = []
        self._draws: list[tuple[Instruction, list[FrameType]]] = []
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count(1)
        self._seen: dict[Hashable, tuple[Instruction, Callable[[], Any]]] = {}  # So that a call is written only once.

    def __enter__(self) -> None:
        self._token, self.is_open = innermost.set(self), True

    def __exit__(self, *exception: object) -> None:
        innermost.reset(self._token)
        self.is_open = False

    def variable(self, example: Any, prefix: str = "") -> Variable:
        return Variable(f"{prefix or self.prefix}{next(self._numbers)}", example)

    def written(self, argument: Any) -> Any:
        """An argument as it stands in an instruction. An array is copied, as the caller may go on to change it."""
        if type(argument) is not Tracer:
            return np.array(argument) if isinstance(argument, np.ndarray) else argument
        if argument.trace not in self.lineage:
            raise CompileError(_KEPT)
        if argument.trace is not self:
            self.free[argument.variable] = Tracer(argument.trace, argument.variable, argument.example)
        return argument.variable

    def record(
        self,
        function: Function,
        args: Sequence[Any],
        options: Settings,
        *,
        fixed_shape: bool = False,
        guess: Any = None,
    ) -> Any:
        """Make the call on the real values, or take a guess at its result. Write it down, and return Tracers."""
        given = tree.mapped(plain, (tuple(args), options))
        tracers: list[Tracer] = tree.leaves(given, Tracer)
        for tracer in tracers:  # Work that does not change from step to step stays outside a scan.
            if len(tracer.trace.lineage) > len(self.lineage):
                return tracer.trace.record(function, args, options, fixed_shape=fixed_shape, guess=guess)
        if not self.is_open:
            raise CompileError(_KEPT)
        self.lineage[0].reads_memory_order |= function in (np.ravel, np.reshape)  # They may have order="K" or "A".
        self.lineage[0].whole_calls += isinstance(function, Guarded)
        written = tree.mapped(self.written, given)
        fixed_shape |= function in _FIXED_SHAPE or isinstance(getattr(function, "__self__", function), np.ufunc)
        fixed_shape &= all(tracer.variable.is_array or tracer.variable.weak for tracer in tracers)
        is_numpys = str(getattr(function, "__module__", "")).startswith("numpy") and not isinstance(function, Guarded)
        is_pure = function is not draw and (fixed_shape or is_numpys)
        key = (function, repr(tree.mapped(_identity, written))) if is_pure else object()
        instruction, reference = self._seen.get(key, (None, lambda: None))
        if (value := reference()) is None:
            value = self.really_call(function, *given) if guess is None else guess
        if instruction is None or instruction.is_abandoned:
            is_view = function in _MAY_BE_VIEWS or any(_overlap(value, tracer.example) for tracer in tracers)
            instruction = Instruction(function, written[0], written[1], self.variable(value), is_view, not fixed_shape)
            instruction.origin = _users_line()
            self.instructions.append(instruction)
            if function is draw:
                self._draws.append((instruction, [frame for frame, _ in traceback.walk_stack(_getframe())]))
        if is_pure:  # Only weakly, so that tracing needs no more memory than the function does.
            self._seen[key] = instruction, weakref.ref(value) if type(value) is np.ndarray else lambda: value
        return self._traced(instruction, value, tracers)

    def really_call(self, function: Function, args: Sequence[Any], options: Settings) -> Any:
        if not {"raise", "call", "log"}.isdisjoint(np.geterr().values()):
            self.fail(CompileError("A program cannot raise on floating-point errors. Put np.errstate around the call."))
        has_guesses = self.lineage[0].has_guesses
        if has_guesses and function is check:
            return True
        if has_guesses and isinstance(function, Guarded):
            self.fail(CompileError("A user's op must not be called on a guess."))
        args, options = tree.mapped(lambda arg: read_only(arg.example) if type(arg) is Tracer else arg, (args, options))

        def call() -> Any:
            tracing.set(None)
            open_levels.set(())
            with drawing_from(self.generator), np.errstate(all="ignore" if has_guesses else None):
                return function(*args, **options)

        try:
            return copy_context().run(call)  # The function gets real arrays, and runs as it will in the program.
        except Exception as error:
            self.fail(error)

    def close(self) -> None:
        """A program outlives its trace, and must not keep every intermediate array of that one call alive."""
        self._seen, self._draws, self.errors, self.is_open = {}, [], [], False

    def fail(self, error: Exception) -> NoReturn:
        self.errors.append((len(self.instructions), error))
        raise error

    def forget_attempt(self, error: Exception) -> None:
        """A function failed part-way and will be called whole, so what it drew must not be drawn twice."""
        self.errors = [each for each in self.errors if each[0] < len(self.instructions)]
        failed = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        for instruction, frames in self._draws:
            if any(frame in failed for frame in frames):
                vars(instruction).update(function=np.zeros, args=(instruction.out.shape,), options={}, variables=[])

    def _traced(self, instruction: Instruction, value: Any, sources: list[Tracer]) -> Any:
        variable, function = instruction.out, instruction.function
        if variable.weak or variable.is_array:
            result = Tracer(self, variable, value)
            for source in sources:
                if function in _MAY_BE_VIEWS or _overlap(value, source.example):
                    result.is_shared = source.is_shared = True
            return result
        if tree.is_container(value):
            whole, keys = Tracer(self, variable, value), keys_of(value)
            items = [self.record(operator.getitem, (whole, key), {}) for key in keys]
            if not instruction.step:
                self.record(check, (self.record(has_keys, (whole, keys), {}),), {})
            return tree.rebuilt(value, items)
        if value is None:
            self.record(check, (self.record(operator.is_, (Tracer(self, variable, value), None), {}),), {})
            return None
        self.fail(UnknownValueError(f"A call returned a {type(value).__name__}, and only arrays can be traced."))


def _composed(function: Function) -> Function | None:
    """A call on a bare array is broken into the same few calls as it is on a Tensor, which kernels know."""
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc) and function.__name__ == "outer":
        return lambda a, b: ufunc(as_array(a)[..., *[None] * np.ndim(b)], as_array(b))
    if function == np.logaddexp.reduce:
        return lambda x, axis=0, **options: logsumexp(x, axis, **options) if x.dtype in FLOATS else None
    ours = None if isinstance(function, np.ufunc) else NUMPY_FUNCTIONS.get(function)
    is_known = function is np.broadcast_to or function in queries.QUERIES or function in _expanding.get()
    return ours if ours and is_ours(ours) and not is_known else None


def _users_line() -> str:
    frame: Any = _getframe(2)
    while frame and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        if frame.f_code is backpropagate.__code__:
            return "for a gradient"
        frame = frame.f_back
    return f"at {frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""


def _kind(value: Any) -> Any:
    value = value.example if type(value) is Tracer else value
    return type(value), np.shape(value), getattr(value, "dtype", None)


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray and a.base is None:  # The usual case: a result in memory of its own.
        return a is b or (type(b) is not np.ndarray and any(a is item for item in tree.leaves(b)))
    return any(np.may_share_memory(x, y) for x in tree.leaves(a, np.ndarray) for y in tree.leaves(b, np.ndarray))


def symbolic(value: Any) -> Any:
    return value.variable if type(value) is Tracer else value


def _identity(argument: Any) -> Any:
    """Equal for arguments that are interchangeable."""
    if type(argument) is np.ndarray and argument.size <= 64:
        return argument.dtype.str, argument.shape, argument.tobytes()
    is_plain = argument is None or isinstance(argument, int | float | str | slice | np.generic | np.dtype | type)
    return (type(argument), argument) if is_plain else id(argument)


class RecordingGenerator:
    """What `mg.generator()` returns while tracing. Each draw becomes an instruction."""

    def __getattr__(self, method: str) -> Function:
        if method in NOT_DRAWS:
            problem = f"generator().{method} cannot be compiled. Seed outside, and shuffle by permutation."
            innermost.get().fail(CompileError(problem))
        return lambda *args, **options: innermost.get().record(draw, (method, *args), options)


class Tracer(ArrayFacade):
    __slots__ = ("example", "is_shared", "trace", "variable")

    def __init__(self, trace: Trace, variable: Variable, example: Any, is_shared: bool = False) -> None:
        self.trace, self.variable, self.example = trace, variable, example
        self.is_shared = is_shared  # With the caller or with a view, so that `+=` on it would show elsewhere.

    def handle(self, function: Function, args: Sequence[Any], options: Settings) -> Any:
        for batch in tree.leaves((args, options), Batched):  # A batch holds Tracers, and not the other way round.
            return batch.handle(function, args, options)
        if (composed := _composed(function)) and (result := self._try(composed, function, args, options)) is not None:
            return result
        if function is operator.getitem:
            args = args[0], as_index(args[1])
        if function is operator.pow and type(args[1]) is int and args[1] == 2 and self.variable.dtype.kind == "f":
            function, args = operator.mul, (self, self)
        return self.trace.record(function, args, options, fixed_shape=function is np.where and len(args) == 3)

    def _try(self, composed: Function, function: Function, args: Sequence[Any], options: Settings) -> Any:
        """None unless our version gives the same kind of result as NumPy's. NumPy's own is then written down."""
        root, token = self.trace.lineage[0], _expanding.set((*_expanding.get(), function))
        count, tracers = len(root.errors), tree.leaves((args, options), Tracer)
        try:
            with ignoring_errors(), np.errstate(all="ignore"):
                expected = tree.mapped(_kind, self.trace.really_call(function, *tree.mapped(plain, (args, options))))
                if not any(each.variable.dtype == np.float16 for each in tracers):  # Its rounding would show.
                    result = composed(*args, **options)
                    if type(result) is Tracer and not result.shape and expected[0] is not np.ndarray:
                        result = result[()] if result.variable.kind is np.ndarray else result
                    doubtful = [each for each in tracers if each.size and function in _DIFFER_UNLESS_FINITE]
                    if tree.mapped(_kind, result) == expected and all(
                        np.isfinite(x).allows_shortcut() for x in doubtful
                    ):
                        return result
            del root.errors[count:]
            return None
        finally:
            _expanding.reset(token)

    def refuse(self, action: str) -> NoReturn:
        rewrite = _REWRITES.get(action, "Return the value and read it outside, or choose with np.where.")
        message = f"{action} needs the numbers in an array, which change from call to call. {rewrite}"
        self.trace.fail(UnknownValueError(message, self))

    def holds(self) -> bool:
        self.trace.record(check, (self,), {})
        return True

    def allows_shortcut(self) -> bool:
        root = self.trace.lineage[0]
        root.has_shortcuts |= root.takes_shortcuts
        return root.takes_shortcuts and self.holds()

    def call_whole(self, function: Function, args: Sequence[Any], options: Settings, error: Exception) -> Any:
        """The function becomes one instruction, to be run as it is."""
        if function is masked.forward:
            self.refuse("Indexing with a mask")
        if tree.leaves(args, Operand):
            self.refuse("A rule that is differentiated again")
        self.trace.forget_attempt(error)
        for batch in tree.leaves((args, options), Batched):
            return batch.call_whole(function, args, options, error)
        is_our_op = not isinstance(function, Guarded) and function.__module__.startswith("minigrad.ops")
        return self.trace.record(function, args, options, fixed_shape=is_our_op)

    # Variables never change, so a copy needs no instruction. Only its example must be laid out as a real copy would be.

    def snapshot(self) -> Array:
        if self.variable.weak:
            return self.trace.record(np.asarray, (self,), {})
        is_packed = self.example.flags.c_contiguous or self.example.flags.f_contiguous
        return Tracer(self.trace, self.variable, self.example if is_packed else self.example.copy("K"))

    def copy(self) -> Tracer:
        example = self.example if self.example.flags.c_contiguous else self.example.copy()
        return Tracer(self.trace, self.variable, example)

    def become(self, new: Any) -> None:
        if self.is_shared:
            self.refuse("Writing into an ndarray")
        self.variable, self.example = new.variable, np.asarray(new.example)

    @property
    def flags(self) -> Any:
        """Whoever asks may act on the answer, so later calls must lay their inputs out as this one did."""
        self.trace.lineage[0].reads_memory_order = True
        return self.example.flags


@op
def compiled_result(x: Array) -> Array:
    return x


def _no_way_back(g: Array, out: Array, *inputs: Array, error: type[Exception], problem: str) -> Array:
    raise error(problem)


compiled_result.defvjp_joint(_no_way_back)


def without_a_way_back(value: Array, parents: list[Node], error: type[Exception], problem: str = "") -> Tensor:
    """Eagerly this would lead to those nodes. Going back through it must fail, not give too small a gradient."""
    settings = {"error": error, "problem": problem}
    return wrap(value, Node(compiled_result, parents, [value] * len(parents), settings, value) if parents else None)
