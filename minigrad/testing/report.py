"""Explaining a mismatch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.testing.compare import Mismatch, numeric_gradient


def source(value: Any) -> str:
    """Python code for a value, exact to the last digit."""
    if not isinstance(value, np.ndarray):
        return repr(value)
    return f"np.array({value.tolist()})" if value.size else f"np.zeros({value.shape}, '{value.dtype}')"


def describe(mismatch: Mismatch, name: str, others: Sequence[Mismatch]) -> list[str]:
    """`others` are the mismatches met before shrinking, where patterns are easier to see."""
    at = f"[{', '.join(map(str, mismatch.element))}]" if mismatch.element else ""
    value = mismatch.point.inputs[mismatch.position][mismatch.element]
    lines = [
        f"argument: {name}, element {name}{at} = {value:.6g}",
        f"upstream: {np.array2string(mismatch.point.upstream, precision=4, threshold=12, separator=', ')}",
        f"expected: {mismatch.expected:.8g}",
        f"found:    {mismatch.found:.8g}",
    ]
    cause = _likely_cause(mismatch, [other for other in others if other.position == mismatch.position])
    return [*lines, f"likely cause: {cause}"] if cause else lines


def _close(a: Array, b: Array) -> bool:
    known = np.isfinite(a) & np.isfinite(b)
    return bool(known.any()) and np.allclose(a[known], b[known], 1e-4, 1e-7 * np.max(abs(b[known])))


def _likely_cause(mismatch: Mismatch, others: Sequence[Mismatch]) -> str | None:
    point, position = mismatch.point, mismatch.position
    if not np.isfinite(mismatch.found):
        return "0/0, 0 * inf or an overflow, in a rule or in a branch that np.where leaves out"
    if point.autograd()[position] is None:
        return "no gradient reaches it: the path is cut by detach(), .data, .numpy() or no_grad()"

    def found_for(upstream: Array) -> Array:
        return replace(point, upstream=upstream).dense_autograd()[position]

    found, expected = found_for(point.upstream), numeric_gradient(point, position)
    if found.any() and _close(found_for(-2 * point.upstream), found):
        return "upstream ignored: the rule must multiply by its first argument, g"
    if not _close(found_for(-2 * point.upstream), -2 * found):
        return "upstream misused: the rule must be linear in its first argument, g"
    if found.ndim >= 2 and found.shape[-1] == found.shape[-2] > 1:
        flipped = point.upstream.mT if point.upstream.shape == found.shape else None
        if _close(found.mT, expected) or (flipped is not None and _close(found_for(flipped), expected)):
            return "transposed: the gradient has rows and columns swapped"

    ratio = mismatch.found / mismatch.expected if mismatch.expected else np.nan
    sample = [mismatch, *others[:3], *others[-3:]]
    if all(abs(each.found - ratio * each.expected) <= 2e-5 * abs(each.found) for each in sample):
        everywhere = all(
            _close(each.point.dense_autograd()[position], ratio * numeric_gradient(each.point, position))
            for each in sample
        )
        where = "" if everywhere else ", for some inputs only"
        if ratio == 0:
            return f"the gradient is 0{where}: a missing term, or a path cut by detach()"
        if abs(ratio + 1) < 1e-4:
            return f"sign flipped{where}"
        return f"constant factor: found is {ratio:.6g} times expected{where}"
    return None
