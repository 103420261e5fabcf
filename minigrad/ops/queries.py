"""Functions that ask about values or shapes. No gradient flows through an answer, so none needs a rule."""

from typing import Any

import numpy as np

from minigrad.arrays import Function
from minigrad.ops.elementwise import ufunc_op
from minigrad.ops.operand import plain
from minigrad.ops.registry import NUMPY_FUNCTIONS

# These give boolean Tensors.
COMPARISONS = {
    ufunc: ufunc_op(ufunc)
    for ufunc in (
        *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
        *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert),
        *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    )
}


def _on_plain_values(function: Function) -> Function:
    def query(*args: Any, **options: Any) -> Any:
        return function(*map(plain, args), **{name: plain(value) for name, value in options.items()})

    return query


# These give what NumPy gives.
QUERIES: tuple[Function, ...] = (
    *(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj),
    *(np.argmax, np.argmin, np.argsort, np.argpartition, np.argwhere, np.nonzero, np.flatnonzero),
    *(np.count_nonzero, np.searchsorted, np.digitize, np.any, np.all),
    *(np.isfinite, np.isinf, np.isnan, np.isposinf, np.isneginf, np.signbit),
    *(np.isclose, np.allclose, np.array_equal),
)
NUMPY_FUNCTIONS.update({function: _on_plain_values(function) for function in QUERIES})
