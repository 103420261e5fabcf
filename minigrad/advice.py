"""What to say about first mistakes, and about PyTorch's spellings. The code that does the work only points here."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from minigrad.errors import DataError, DTypeError, UnsupportedError

TUPLE = (
    "This is a tuple, where one Tensor is needed. A recurrent or attention layer returns a tuple: write "
    "`out, _ = layer(x)`, or in a Sequential follow it with `lambda pair: pair[0]`. To join Tensors, use np.stack."
)
UPDATE = "After `w = w - lr * w.grad`, w is no longer the weight: write `w -= lr * w.grad` under `with mg.no_grad():`."

_LEAVE_IT_OUT = "Leave it out"
_OPTIONS = {
    "dim": "Write axis=, as in NumPy",
    "start_dim": "Write start_axis=",
    "end_dim": "Write end_axis=",
    "inplace": f"{_LEAVE_IT_OUT}: the result is the same",
    "device": f"{_LEAVE_IT_OUT}: everything runs on the CPU",
    "padding_mode": 'Padding is always zeros. For another kind, use padding=0 after np.pad(x, widths, "reflect")',
    "ceil_mode": "Sizes always round down. To round up, pad the end of each axis with np.pad first",
    "return_indices": "Pooling gives only the values",
    "divisor_override": "Multiply the result instead",
    "max_norm": "Rescale the rows yourself after each step, through weight.data",
    "sparse": f"{_LEAVE_IT_OUT}: gradients are always dense",
    "size_average": 'Write reduction="mean" or "sum"',
    "reduce": 'Write reduction="none"',
}

# PyTorch's methods, each with what to write instead. Those that share a remedy share a row.
TENSOR_METHODS = {
    "view view_as": "t.reshape(...)",
    "unsqueeze": "t[None] or np.expand_dims(t, axis)",
    "permute": "t.transpose(...)",
    "clone": "t.copy()",
    "numel": "t.size",
    "dim": "t.ndim",
    "to float double long type_as": "t.astype(dtype)",
    "cpu cuda contiguous": "just t",
    "requires_grad_": "t.requires_grad = True",
    "chunk split": "np.array_split(t, sections, axis)",
    "masked_fill masked_fill_": "t = np.where(mask, value, t)",
    "expand expand_as": "np.broadcast_to(t, shape)",
    "gather": "np.take_along_axis(t, indices, axis)",
    "clamp": "t.clip(low, high)",
    "clamp_": "w.data = w.data.clip(low, high)",
    "add_ sub_ mul_ div_": "w.data += x, or likewise -=, *= or /=",
    "fill_ copy_ normal_ uniform_": "w.data[...] = values",
    "pow": "t**exponent",
    "matmul mm bmm": "t @ other",
    "relu sigmoid softmax log_softmax": "nn.functional.{name}(t)",
}
MODULE_METHODS = {
    "to cpu cuda float double": "model.astype(dtype) for another precision, or leave it out: all runs on the CPU",
    "requires_grad_": "p.requires_grad = False for each p in model.parameters()",
}

# A draw from each distribution, written so that gradients reach its parameters.
DRAWS = {
    "normal": "mu + sigma * z, with z = rng.standard_normal(shape)",
    "lognormal": "np.exp(mu + sigma * z), with z = rng.standard_normal(shape)",
    "multivariate_normal": "mu + np.linalg.cholesky(cov) @ z, with z = rng.standard_normal(len(mu))",
    "uniform": "low + (high - low) * u, with u = rng.random(shape)",
    "exponential": "scale * e, with e = rng.standard_exponential(shape)",
}


class _Missing:
    """A method that only says what to write instead. A `__getattr__` could too, but would slow every lookup."""

    def __init__(self, kind: type, name: str, message: str) -> None:
        self.kind, self.name, self.message = kind, name, message

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        later_bases: Any = super(self.kind, owner if instance is None else instance)  # A user's mixin may have it.
        if (found := getattr(later_bases, self.name, self)) is self and instance is not None:
            raise AttributeError(self.message)
        return found


def explain_missing_methods(kind: type, noun: str, table: Mapping[str, str]) -> None:
    for names, ours in table.items():
        for name in names.split():
            setattr(kind, name, _Missing(kind, name, f"A {noun} has no .{name}. Write {ours.format(name=name)}."))


def refuse_missing_options(name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    for option in _OPTIONS.keys() & options.keys():
        if option not in inspect.signature(function).parameters and name != "Identity":
            raise UnsupportedError(f"{name} has no option {option}=. {_OPTIONS[option]}.")


def refuse_data_as_settings(kind: Any, first: Any = None, *others: Any) -> None:
    """As in nn.MSELoss(prediction, y) or nn.Softmax(x). Only a loss's `weight` is an array of floats."""
    is_data = hasattr(first, "__array__") and "float" in str(getattr(first, "dtype", "")) and first.ndim
    if (
        is_data
        and kind.__name__ != "Identity"
        and (others or "weight" not in inspect.signature(kind.__init__).parameters)
    ):
        data = "prediction, y" if others else "x"
        raise DTypeError(f"{kind.__name__} is a class. Make one, and then call it: {kind.__name__}()({data}).")


def swapped(prediction: Any = None, target: Any = None, *others: Any) -> DataError | None:
    """For a loss that has failed: the error to raise, if its target looks like a model's output."""
    if getattr(target, "requires_grad", False) and not getattr(prediction, "requires_grad", False):
        return DataError("Only this loss's target has a graph. The prediction comes first: loss(prediction, target).")
    return None


def for_linear(shape: tuple[int, ...], inputs: int, outputs: int) -> str:
    """What to do about data of this shape, whose last axis does not fit Linear(inputs, outputs)."""
    flat = math.prod(shape[1:])
    check = f"check the layer before it, or use Linear({shape[-1] if shape else 1}, {outputs})."
    remedies = [
        (inputs == 1 and len(shape) <= 1, "For examples with one feature each, pass a column: x[:, None]."),
        (len(shape) == 2 and shape[0] == inputs, "If examples are in columns, pass x.T."),
        (len(shape) > 2 and flat == inputs, "Add nn.Flatten() before it."),
        (len(shape) > 2, f"After a convolution, add nn.Flatten() and use Linear({flat}, {outputs}). Otherwise {check}"),
        (True, f"To fix it, {check}"),
    ]
    return next(remedy for applies, remedy in remedies if applies)
