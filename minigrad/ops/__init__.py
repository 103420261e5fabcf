"""Ops by topic. Importing a topic registers its functions with NumPy's dispatch."""

from minigrad.ops import assemble, contract, elementwise, index, linalg, norm, numeric, queries, reduce, shape

__all__ = [
    "assemble",
    "contract",
    "elementwise",
    "index",
    "linalg",
    "norm",
    "numeric",
    "queries",
    "reduce",
    "shape",
]
