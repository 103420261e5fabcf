"""From a loss for each element to one number, and how such numbers from several batches combine."""

from typing import Any

from minigrad import ops, settings
from minigrad.autograd import Tensor
from minigrad.ops import plain
from minigrad.threads import ThreadVar

REDUCTIONS = ("mean", "sum", "none")

# While `fit` calls a loss: each reduced loss with what it was divided by, or with None if it is a sum.
divisors: ThreadVar[list[tuple[Tensor, Any]] | None] = ThreadVar(None)


def reduced(losses: Tensor, reduction: str, weight: Any = None) -> Tensor:
    """The mean divides by `weight`, or by the number of losses if there is none."""
    if reduction == "mean" and weight is None:
        return noted(ops.mean(losses), plain(losses).size)
    if reduction == "mean":
        return noted(losses.sum() / divisor(weight), weight)
    return noted(losses.sum(), None) if settings.choice("reduction", reduction, REDUCTIONS) == "sum" else losses


def divisor(weight: Any) -> Any:
    """A mean of nothing is NaN. But in `fit`, one batch with every label ignored just adds nothing to its epoch."""
    return weight if divisors.get() is None else weight + (plain(weight) == 0)


def noted(loss: Tensor, weight: Any) -> Tensor:
    if (seen := divisors.get()) is not None:
        seen.append((loss, plain(weight)))
    return loss
