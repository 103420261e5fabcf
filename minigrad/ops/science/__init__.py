"""The ops that scientists need and networks do not. Importing a topic registers its functions with NumPy's dispatch.

No other op, layer or optimizer imports them. `special` is loaded only once one of SciPy's ufuncs meets a Tensor.
"""

from minigrad.ops.science import decompositions, fourier, grids, matrices, norm, statistics  # noqa: F401
