"""What an op is: a function on arrays, and one rule per input that carries a gradient back through it.

A rule is `rule(g, out, *inputs, **settings)`. Given g = ∂loss/∂out, it returns ∂loss/∂input. It is written
in plain NumPy calls, so it runs on bare arrays in an ordinary backward pass, and on Tensors when the
gradient is to be differentiated again.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np

from minigrad.arrays import Array, read_only, to_array
from minigrad.errors import UnknownValueError

Function: TypeAlias = Callable[..., Any]
Settings: TypeAlias = dict[str, Any]
F = TypeVar("F", bound=Function)

# What to call instead when NumPy is handed a Tensor.
NUMPY_FUNCTIONS: dict[Function, Function] = {}


class Operand:
    """An array type that takes over the ops called on it, as Tensor does in order to record them."""

    __slots__ = ()

    def _apply(self, op: Op, args: Sequence[Any], settings: Settings) -> Any:
        raise NotImplementedError

    def _plain(self) -> Array:
        raise NotImplementedError

    def _holds(self) -> bool:
        return holds(self._plain())


class Op:
    """A differentiable function. Make one with `@op`, and give it its rules with `defvjp`."""

    def __init__(self, function: Function, *, broadcasts: bool, views: bool, selects: bool) -> None:
        functools.update_wrapper(self, function)
        self.name: str = function.__name__
        self.built_in = is_ours(function)
        self.forward = self._guarded(function)
        self.broadcasts, self.views, self.selects = broadcasts, views, selects
        self.rules: tuple[Function | None, ...] = ()
        self.joint_rule: Function | None = None

    def __call__(self, *args: Any, **settings: Any) -> Any:
        for arg in args:
            if isinstance(arg, Operand):
                return arg._apply(self, args, settings)
        return self.run(args, settings)

    def run(self, args: Sequence[Any], settings: Settings) -> Any:
        """The forward function, on arrays."""
        try:
            return self.forward(*args, **settings)
        except Exception as error:
            return run_whole(error, self.forward, args, settings)

    def defvjp(self, *rules: Function | None) -> None:
        """Set one rule per input, in order. `None` says that an input has no gradient."""
        if not self.built_in:
            inputs = positional_names(self.forward)
            if inputs is not None and not len(inputs[0]) <= len(rules) <= len(inputs[0]) + len(inputs[1]):
                raise TypeError(
                    f"{self.name} takes the inputs {inputs[0] + inputs[1]} but got {len(rules)} rules. Give "
                    "one rule or None per input, and put settings after a `*` to make them keyword-only."
                )
        self.rules = tuple(rule and self._guarded(rule) for rule in rules)

    def defvjp_joint(self, rule: Function) -> None:
        """Set a single rule that returns the gradients of all the inputs, however many there are."""
        self.joint_rule = self._guarded(rule)

    def _guarded(self, function: Function) -> Function:
        """The graph shares its arrays, so users' code gets them read-only and cannot hold on to its results."""
        if self.built_in:
            return function

        @functools.wraps(function)
        def guarded(*args: Any, **settings: Any) -> Any:
            if any(getattr(value, "requires_grad", False) for value in settings.values()):
                raise TypeError(f"{self.name} takes its inputs by position. A keyword would skip its rule.")
            try:
                return _copied(function(*[read_only(as_operand(arg)) for arg in args], **settings))
            except Exception as error:
                return run_whole(error, guarded, args, settings)

        return guarded

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name, as a function is, unless a worker process could not import that name."""
        module = getattr(self, "__module__", "__main__")
        if module != "__main__" and getattr(sys.modules.get(module), self.name, None) is self:
            return self.name
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def is_ours(thing: object) -> bool:
    """Whether a class or a function is minigrad's own."""
    return str(getattr(thing, "__module__", "")).startswith("minigrad.")


def _copied(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_copied, result))
    return result.copy() if isinstance(result, np.ndarray) else result


@overload
def op(function: Function, /) -> Op: ...
@overload
def op(
    *, numpy: Function | None = None, broadcasts: bool = False, views: bool = False, selects: bool = False
) -> Callable[[Function], Op]: ...
def op(
    function: Function | None = None,
    /,
    *,
    numpy: Function | None = None,
    broadcasts: bool = False,
    views: bool = False,
    selects: bool = False,
) -> Op | Callable[[Function], Op]:
    """Declare an op: arrays are positional, settings are keyword-only, and there is one output.

    numpy: the NumPy function or ufunc that should call this op when it is handed a Tensor.
    broadcasts: the inputs broadcast, so the engine sums each gradient back to its input's shape.
    views: the result rearranges the first input, and assigning into it should change that input.
    selects: the op leaves values out, so the engine checks that those leak no NaN into a gradient.
    """

    def declare(function: Function) -> Op:
        declared = Op(function, broadcasts=broadcasts, views=views, selects=selects)
        if numpy is not None:
            NUMPY_FUNCTIONS[numpy] = declared
        return declared

    return declare if function is None else declare(function)


def ufunc_op(ufunc: np.ufunc, *rules: Function | None, forward: Function | None = None) -> Op:
    """Our op for a ufunc. An operator as `forward` is ten times quicker than the ufunc on scalars."""
    declared = op(numpy=ufunc, broadcasts=ufunc.nin > 1)(ufunc)
    declared.forward, declared.built_in = forward or ufunc, True
    declared.defvjp(*rules)
    return declared


def implements(*numpy_functions: Function) -> Callable[[F], F]:
    """Stand in for NumPy functions with a composition of ops, which needs no rule of its own."""

    def register(function: F) -> F:
        NUMPY_FUNCTIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def run_whole(error: Exception, function: Function, args: Sequence[Any], settings: Settings) -> Any:
    """A function failed. If that was `mg.compile` being asked for numbers, it records the call as a single step."""
    cause = error if isinstance(error, UnknownValueError) else error.__cause__
    if not isinstance(cause, UnknownValueError) or cause.array is None:
        raise error
    return cause.array.call(function, args, settings, error)


def as_operand(value: Any) -> Array:
    """Lists and pandas objects become arrays. Python numbers stay, so that they do not promote float32."""
    if value is None or isinstance(value, (np.ndarray, Operand, float, int, np.generic)):
        return value
    return to_array(value)


def as_array(value: Any) -> Array:
    """Something with a shape and a dtype."""
    return value if isinstance(value, (Operand, np.ndarray)) else to_array(value)


def plain(value: Any) -> Array:
    """The values alone, for masks and indices, through which no gradient flows."""
    return value._plain() if isinstance(value, Operand) else value


def holds(condition: Array) -> bool:
    """Whether a condition is true everywhere. Safety checks read values only through this."""
    if condition is np.True_ or condition is True:
        return True
    if isinstance(condition, Operand):
        return condition._holds()
    return condition is not False and bool(np.count_nonzero(condition) == condition.size)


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
