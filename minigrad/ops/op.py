"""What an op is: a function on arrays, and one rule per input that carries a gradient back through it.

A rule is `rule(g, out, *inputs, **settings)`. Given g = ∂loss/∂out, it returns ∂loss/∂input. It is written
in plain NumPy calls, so it runs on bare arrays in an ordinary backward pass, and on Tensors when the
gradient is to be differentiated again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

from minigrad.arrays import Function
from minigrad.ops import guard, registry
from minigrad.ops.operand import AnOperand, Operand
from minigrad.ops.surrogate import Replaceable


class Op:
    """A differentiable function. Make one with `@op`, and give it its rules with `defvjp`."""

    def __init__(
        self,
        forward: Function,
        broadcasts: bool = False,
        views: bool = False,
        selects: bool = False,
        saves: bool = True,
        complex: bool = False,
    ) -> None:
        functools.update_wrapper(self, forward)
        self.name: str = forward.__name__
        self.built_in = guard.is_ours(forward)  # Our own code needs no guard against writing into its inputs.
        self.forward = guard.around_forward(forward)
        self.broadcasts, self.views, self.selects, self.saves = broadcasts, views, selects, saves
        self.complex = complex
        self.rules: tuple[Function | None, ...] = ()
        self.joint_rule: Function | None = None

    @overload
    def __call__(self, first: AnOperand, /, *args: Any, **settings: Any) -> AnOperand: ...
    @overload
    def __call__(self, *args: Any, **settings: Any) -> Any: ...
    def __call__(self, *args: Any, **settings: Any) -> Any:
        """With a Tensor among the arguments, the Tensor records the call. Otherwise this is just `forward`."""
        for arg in args:
            if isinstance(arg, Operand):
                return arg.record(self, args, settings)
        try:
            return self.forward(*args, **settings)
        except Exception as error:
            return guard.recover(error, self.forward, args, settings)

    def defvjp(self, *rules: Function | None) -> None:
        """Set one rule per input, in order. `None` says that an input has no gradient."""
        if not self.built_in:
            guard.check_rule_count(self.forward, len(rules))
        self.rules = tuple(rule and guard.around(rule) for rule in rules)

    def defvjp_joint(self, rule: Function) -> None:
        """Set a single rule that returns the gradients of all the inputs, however many there are."""
        self.joint_rule = guard.around(rule)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return guard.importable_name(self) or super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


class Surrogate(Replaceable, Op):
    """An op whose rule is not its slope, on purpose."""


@overload
def op(forward: Function, /) -> Op: ...
@overload
def op(*, numpy: Function | None = None, **traits: bool) -> Callable[[Function], Op]: ...
def op(forward: Function | None = None, /, *, numpy: Function | None = None, **traits: bool) -> Any:
    """Declare an op: arrays are positional, and settings are keyword-only.

    If it returns a tuple of arrays, its rules get tuples for `g` and `out`.

    numpy: the NumPy function or ufunc that should call this op when it is handed a Tensor.
    broadcasts: the inputs broadcast, so the engine sums each gradient back to its input's shape.
    views: the result rearranges the first input, and assigning into it should change that input.
    selects: the op leaves values out, as np.where does, and so is the first suspect when a gradient is NaN.
    complex: the rule is right for complex values, as `g * f′(z)` is. Other ops refuse them.
    surrogate: the rule is not the slope, on purpose, so the checker looks only at what is around it.
    saves: False says that the rules read only shapes and dtypes, so the graph need not keep the values.
    """
    if forward is None:
        return functools.partial(op, numpy=numpy, **traits)
    declared = (Surrogate if traits.pop("surrogate", False) else Op)(forward, **traits)
    if numpy is not None:
        registry.register(numpy, declared)
    return declared
