"""The guard around users' code: an op's forward function and rules, and an optimizer's update.

The graph shares its arrays, so that code gets them read-only, and what it returns is copied.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function, Settings, read_only
from minigrad.errors import CompileError, DTypeError, GraphError, UnknownValueError, raise_if_interruption
from minigrad.ops.operand import Operand, as_operand
from minigrad.ops.stand_in import StandIn, tracing


def is_ours(thing: object) -> bool:
    """Whether a class, a function or an object is minigrad's own."""
    modules = [getattr(thing, "__module__", "")]
    if not isinstance(thing, type):  # functools.wraps copies `__module__`, so see where the code really is, too.
        modules.append(getattr(thing, "__globals__", {}).get("__name__", type(thing).__module__))
    wrapped = getattr(thing, "__wrapped__", None)
    return all(str(each).startswith("minigrad.") for each in modules) and (wrapped is None or is_ours(wrapped))


def call(function: Function, args: Sequence[Any], settings: Settings) -> Any:
    """`function(*args, **settings)`, which may read its arguments' numbers even where those are stand-ins."""
    try:
        return function(*args, **settings)
    except Exception as error:
        return recover(error, function, args, settings)


def recover(error: Exception, function: Function, args: Sequence[Any], settings: Settings) -> Any:
    """A call has failed. If it asked a stand-in for numbers, the stand-in makes the call in its own way."""
    cause = error if isinstance(error, UnknownValueError) else error.__cause__
    if not isinstance(cause, UnknownValueError) or cause.array is None:
        raise error
    return cause.array.call_whole(function, args, settings, error)


class Guarded:
    """A user's function, kept from changing its arguments or holding on to its results."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *args: Any, **settings: Any) -> Any:
        compiler = tracing.get()
        return self.run(args, settings) if compiler is None else compiler.call_users_code(self, args, settings)

    def run(self, args: Sequence[Any], settings: Settings) -> Any:
        try:
            return tree.mapped(_copied, self.function(*map(_protected, args), **settings))
        except Exception as error:
            raise_if_interruption(error)
            # A library may report a stand-in with an error of its own. A real mistake will show again on real arrays.
            stand_ins = [] if tree.leaves(args, Operand) else tree.leaves((args, settings), StandIn)
            if stand_ins and not isinstance(error, CompileError):
                return stand_ins[0].call_whole(self, args, settings, error)
            return recover(error, self, args, settings)


class GuardedForward(Guarded):
    """An op's forward function, which must also turn arrays into an array, or a tuple of them."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **settings: Any) -> Any:
        name = getattr(self, "__name__", "An op")
        if any(getattr(value, "requires_grad", False) for value in settings.values()):
            raise TypeError(f"{name} takes its inputs by position. A keyword would skip its rule.")
        out, given = super().__call__(*args, **settings), (*args, *settings.values())
        if isinstance(out, tuple) and out:
            return tuple([self._checked(part, name, given) for part in out])
        return self._checked(out, name, given)

    def _checked(self, out: Any, name: str, given: tuple[Any, ...]) -> Array:
        if isinstance(out, Operand):
            raise GraphError(
                f"{name} uses a Tensor that is not one of its inputs, so no rule would carry a gradient to it. "
                "Pass it as an input, or use t.numpy() if it is a constant."
            )
        if type(out) in (float, int, bool, complex):
            out = np.asarray(out)[()]
        if hasattr(out, "mask") or not isinstance(out, np.ndarray | np.generic | StandIn):
            raise DTypeError(f"An op returns an array or a tuple of them, but {name} returned {type(out).__name__}.")
        for arg in given:
            if isinstance(arg, StandIn):  # Even if the result does not depend on it, the rule may.
                out = arg.for_each_example(out)
        return out


def around(function: Function) -> Function:
    return function if is_ours(function) else Guarded(function)


def around_forward(function: Function) -> Function:
    return function if is_ours(function) else GuardedForward(function)


def _protected(argument: Any) -> Any:
    if type(argument) in (dict, tuple):  # An optimizer's state, or an op's several outputs.
        return tree.mapped(read_only, argument)
    return read_only(as_operand(argument))


def _copied(result: Any) -> Array:
    return np.array(result, order="K") if type(result) in (np.ndarray, np.matrix, np.memmap) else result


def check_rule_count(forward: Function, count: int) -> None:
    required, optional = positional_names(forward) or ([], None)
    if optional is not None and not len(required) <= count <= len(required) + len(optional):
        raise TypeError(
            f"{forward.__name__} takes the inputs {required + optional} but got {count} rules. Give "
            "one rule or None per input, and put settings after a `*` to make them keyword-only."
        )


def positional_names(function: Function) -> tuple[list[str], list[str]] | None:
    """The required and the optional positional parameters, or None if there can be any number."""
    if isinstance(ufunc := inspect.unwrap(function), np.ufunc):
        return [f"x{i + 1}" for i in range(ufunc.nin)], []
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some compiled functions do not say.
        return None
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [p.name for p in positional if p.default is p.empty]
    return required, [p.name for p in positional[len(required) :]]


def importable_name(wrapper: Any) -> str | None:
    """The name under which a decorated function can be pickled, or None if a worker process could not import it."""
    module, name = getattr(wrapper, "__module__", "__main__"), getattr(wrapper, "__name__", "")
    return name if module != "__main__" and getattr(sys.modules.get(module), name, None) is wrapper else None
