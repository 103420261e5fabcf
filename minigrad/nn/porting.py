"""What to say about PyTorch's options that have another name here, or are missing."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from minigrad.arrays import F, Function
from minigrad.errors import UnsupportedError

_LEAVE_IT_OUT = "Leave it out"
ADVICE = {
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


def refuse_missing_options(name: str, function: Function, options: Mapping[str, Any]) -> None:
    for option in ADVICE.keys() & options.keys():
        if option not in inspect.signature(function).parameters and name != "Identity":
            raise UnsupportedError(f"{name} has no option {option}=. {ADVICE[option]}.")


def with_advice(function: F) -> F:
    """For `nn.functional`. The layers call the bare function, and so pay nothing for this."""

    @functools.wraps(function)
    def advised(*args: Any, **options: Any) -> Any:
        refuse_missing_options(function.__name__, function, options)
        return function(*args, **options)

    advised.__module__ = "minigrad.nn.functional"  # Where pickle will look for it.
    return advised  # type: ignore[return-value]
