"""minigrad: a small autograd framework on NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from minigrad import autograd, errors, nn, optim
from minigrad.autograd.mode import no_grad
from minigrad.autograd.tensor import Tensor
from minigrad.autograd.transforms import grad, hessian, jacobian, value_and_grad
from minigrad.ops.op import op
from minigrad.ops.reduce import logsumexp
from minigrad.randomness import generator, manual_seed

if TYPE_CHECKING:
    from minigrad.compiler import compile
    from minigrad.train.checkpoint import load, save
    from minigrad.train.data import batches
    from minigrad.train.fit import fit
    from minigrad.train.history import History

# Imported on first use, so that `import minigrad` costs little more than `import numpy`.
_HOMES = {
    "History": "train.history",
    "batches": "train.data",
    "compile": "compiler",
    "fit": "train.fit",
    "load": "train.checkpoint",
    "save": "train.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name in ("explain", "oracles", "plot", "testing"):
        return importlib.import_module(f"minigrad.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
    return getattr(importlib.import_module(f"minigrad.{_HOMES[name]}"), name)


__all__ = [
    "History",
    "Tensor",
    "autograd",
    "batches",
    "compile",
    "errors",
    "fit",
    "generator",
    "grad",
    "hessian",
    "jacobian",
    "load",
    "logsumexp",
    "manual_seed",
    "nn",
    "no_grad",
    "op",
    "optim",
    "save",
    "value_and_grad",
]
