"""What happens when a NumPy function is handed a Tensor: our version runs, or NumPy's if that drops no graph."""

from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Function, Settings, read_only
from minigrad.errors import DTypeError, UnsupportedError
from minigrad.ops import index, reduce, registry
from minigrad.ops.op import Op
from minigrad.ops.operand import Operand, as_array, as_operand, plain


def ufunc(called: Any, method: str, args: Any, options: Settings) -> Any:
    if len(options.get("out", ())) == 1:
        options = options | {"out": options["out"][0]}
    if method == "reduce":
        return function(called.reduce, reduce.REDUCTIONS.get(called), args, {"axis": 0, **options})
    ours = registry.for_ufunc(called)
    if method == "outer" and ours is not None:
        a, b = map(as_array, args)
        return ufunc(called, "__call__", (a[..., *[None] * b.ndim], b[*[None] * a.ndim, ...]), options)
    if method == "at" and called in (np.add, np.subtract) and isinstance(args[0], Operand):
        return _add_at(called, *args)
    if method != "__call__":
        return function(getattr(called, method), None, args, options)
    if type(ours) is not Op:
        return function(called, ours, args, options)

    def with_dtype(*operands: Any, dtype: Any = None) -> Any:
        if dtype is None:
            return ours(*operands)
        # `dtype=` names the result's type. NumPy knows what that means for the operands.
        kinds = [type(x) if type(x) in (int, float, complex) else as_array(x).dtype for x in map(as_operand, operands)]
        wanted = called.resolve_dtypes((*kinds, None), signature=(None,) * len(kinds) + (np.dtype(dtype),))
        return ours(*[as_array(x).astype(each) for x, each in zip(operands, wanted)])

    return function(called, with_dtype, args, options)


def _add_at(called: np.ufunc, target: Any, key: Any, values: Any) -> None:
    """Unlike with `target[key] += values`, an element that is named twice receives twice."""
    parts, values = index.as_index(key), as_array(values)
    if not np.can_cast(values.dtype, target.dtype, "same_kind") or target.dtype == bool:
        return function(called.at, None, (target, key, values), {})  # type: ignore[no-any-return]
    spread = np.broadcast_to(values.astype(target.dtype), target.detach()[parts].shape)
    target[...] = called(target, index.scatter_add(spread, indices=(parts,), shape=target.shape))


def function(called: Function, ours: Function | None, args: Any, options: Settings) -> Any:
    if "out" in options and (options["out"] is None or isinstance(options["out"], Operand)):
        return _with_out(called, ours, args, options)
    reason, refusal = "has no gradient rule", None
    if ours is not None:
        try:
            return ours(*args, **options)
        except UnsupportedError as error:
            refusal = error
        except TypeError as error:
            if not any(words in str(error) for words in ("unexpected keyword", "positional argument")):
                raise
            reason = f"does not take these arguments on Tensors ({str(error).partition('() ')[2]})"
    if not {"dim", "keepdim"}.isdisjoint(options) or any(
        tensor._is_recorded() for tensor in tree.leaves((args, options), Operand)
    ):
        raise refusal or UnsupportedError(f"{_name(called)} {reason}. {_advice(called, options)}")

    plain_args, plain_options = tree.mapped(_unwrapped, (args, options))
    if not (args and isinstance(args[0], Operand) and (called in registry.WRITERS or called.__name__ == "at")):
        return called(*plain_args, **plain_options)
    scratch = np.array(args[0])  # NumPy writes into a copy, which is then assigned.
    called(scratch, *plain_args[1:], **plain_options)
    args[0][...] = scratch  # type: ignore[index]
    return None


def _with_out(called: Function, ours: Function | None, args: Any, options: Settings) -> Any:
    target, rest = options["out"], {name: value for name, value in options.items() if name != "out"}
    if target is None:
        return function(called, ours, args, rest)
    if "where" in rest:  # What it leaves out keeps its value, so NumPy must see the target.
        scratch = np.array(target)
        result = function(called, ours, args, rest | {"out": scratch})
    else:
        result = as_array(function(called, ours, args, rest))
    if not np.can_cast(result.dtype, target.dtype, rest.get("casting", "same_kind")):
        raise DTypeError(f"{_name(called)} gives {result.dtype}, which does not fit in out= of {target.dtype}.")
    target[...] = result
    return target


def _unwrapped(value: Any) -> Any:
    return read_only(plain(value)) if isinstance(value, Operand) else value


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{_name(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None) or ("numpy" if hasattr(np, function.__name__) else "")
    return f"{module.replace('numpy', 'np')}.{function.__name__}".lstrip(".")


def _advice(called: Function, options: Settings) -> str:
    if called == np.add.at:
        return "It can add into a floating-point Tensor only. Start from mg.Tensor(np.zeros(shape))."
    if "out" in options:
        return "An ndarray cannot hold a graph: write `a = a + t`, not `a += t`, or start from np.zeros_like(t)."
    if "dim" in options or "keepdim" in options:
        return "As in NumPy, the keywords are axis= and keepdims=."
    return "Compose it from supported functions, write a rule with @mg.op, or pass t.detach() for no gradient."
