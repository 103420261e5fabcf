"""Ops by topic. Importing a topic registers its functions with NumPy's dispatch.

The names here are what a layer needs beyond NumPy's own functions.
"""

from minigrad.ops import complex_parts, einsum, queries  # noqa: F401
from minigrad.ops.assemble import pad
from minigrad.ops.elementwise import cast, keep, sigmoid, square
from minigrad.ops.linalg import linear
from minigrad.ops.neural import (
    affine,
    cross_entropy,
    elu,
    huber,
    leaky_relu,
    log_loss,
    logistic_loss,
    lstm_step,
    lstm_steps,
    mean_squared_error,
    one_hot,
    pick,
    relu,
    softplus,
    standardize,
    variance,
    withhold,
)
from minigrad.ops.normal import normal_cdf
from minigrad.ops.operand import plain
from minigrad.ops.reduce import mean
from minigrad.ops.softmaxes import log_softmax, softmax
from minigrad.ops.stand_in import first_where, holds
from minigrad.ops.sums import exact_average
from minigrad.ops.windows import Window, best_tap, filtered, mean_tap, unfold

__all__ = [
    "Window",
    "affine",
    "best_tap",
    "cast",
    "cross_entropy",
    "elu",
    "exact_average",
    "filtered",
    "first_where",
    "holds",
    "huber",
    "keep",
    "leaky_relu",
    "linear",
    "log_loss",
    "log_softmax",
    "logistic_loss",
    "lstm_step",
    "lstm_steps",
    "mean",
    "mean_squared_error",
    "mean_tap",
    "normal_cdf",
    "one_hot",
    "pad",
    "pick",
    "plain",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
    "square",
    "standardize",
    "unfold",
    "variance",
    "withhold",
]
