"""SciPy's names and signatures, for the functions that SciPy does not hand over to a Tensor.

The ufuncs of `scipy.special`, such as `gammaln` and `erf`, take Tensors as they are.
"""

from minigrad.errors import needs_extra

with needs_extra("scipy"):
    from minigrad.scipy import linalg, special, stats

__all__ = ["linalg", "special", "stats"]
