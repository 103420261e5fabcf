"""Ops by topic. Importing a topic registers its functions with NumPy's dispatch."""

from minigrad.ops import contract, elementwise, index, linalg, neural, numeric, queries, reduce, shape

__all__ = ["contract", "elementwise", "index", "linalg", "neural", "numeric", "queries", "reduce", "shape"]
