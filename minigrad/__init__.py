"""minigrad: a small autograd framework on NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from minigrad import autograd, errors, nn, optim
from minigrad.autograd import Tensor, no_grad
from minigrad.ops import science as _science  # noqa: F401
from minigrad.ops.op import op
from minigrad.ops.reduce import logsumexp
from minigrad.randomness import generator, manual_seed
from minigrad.transforms import flatten, grad, hessian, jacobian, jvp, scan, value_and_grad, vjp, vmap

if TYPE_CHECKING:
    from minigrad import explain, oracles, plot, testing  # noqa: F401
    from minigrad.compiler import compile
    from minigrad.train.checkpoint import load, save
    from minigrad.train.data import batches
    from minigrad.train.fit import fit
    from minigrad.train.history import History
    from minigrad.train.predict import predict

# Imported on first use, so that `import minigrad` costs little more than `import numpy`.
_HOMES = {
    "History": "train.history",
    "batches": "train.data",
    "compile": "compiler",
    "fit": "train.fit",
    "load": "train.checkpoint",
    "predict": "train.predict",
    "save": "train.checkpoint",
}


def _imported(name: str) -> Any:
    if name in ("explain", "oracles", "plot", "testing"):
        return importlib.import_module(f"minigrad.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
    return getattr(importlib.import_module(f"minigrad.{_HOMES[name]}"), name)


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _imported


__all__ = [
    "History",
    "Tensor",
    "autograd",
    "batches",
    "compile",
    "errors",
    "fit",
    "flatten",
    "generator",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "load",
    "logsumexp",
    "manual_seed",
    "nn",
    "no_grad",
    "op",
    "optim",
    "predict",
    "save",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
]
