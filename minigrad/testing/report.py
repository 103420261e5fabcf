"""Explaining a failure, and naming a cause only where the evidence shows one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.testing.compare import Comparison, Mismatch, defined, numeric_gradient
from minigrad.testing.subject import name_of
from minigrad.testing.verdict import Failure, Judge


def source(value: Any) -> str:
    """Python code for a value, exact to the last digit."""
    if not isinstance(value, np.ndarray):
        return repr(value)
    return f"np.array({value.tolist()})" if value.size else f"np.zeros({value.shape}, '{value.dtype}')"


def size(failure: Failure) -> tuple[int, int]:
    """The smallest failure makes the clearest report."""
    arrays = failure.mismatch.point.inputs if failure.mismatch else list(failure.case.inputs.values())
    return sum(x.size for x in arrays), sum(len(source(x)) for x in arrays)


def of(failure: Failure, others: Sequence[Failure], judge: Judge) -> str:
    """`others` are the failures met before shrinking, where patterns are easier to see."""
    case, details, inputs = failure.case, failure.details, list(failure.case.inputs.values())
    subject, variation = case.subject, case.variation
    if mismatch := failure.mismatch:
        inputs = list(mismatch.point.inputs[: len(inputs)])
        alike = [each.mismatch for each in others if each.mismatch and each.headline == failure.headline]
        cause = failure.cause or _likely_cause(mismatch, [each for each in alike if each.position == mismatch.position])
        details = _described(mismatch, [*case.inputs, *["upstream"] * judge.order][mismatch.position])
        details += [f"likely cause: {cause}"] if cause else []

    code = [source(value) for value in case.arguments.replaced(inputs)]
    given = [f"input:    {name} = {_shortened(text)}" for name, text in zip(case.arguments.names, code)]
    shown = dict(zip(case.inputs, inputs))
    given += [f"input:    {name} = {_shortened(source(shown[name]))}" for name in case.imaginary]
    given += [f"setting:  {name} = {value!r}" for name, value in case.settings.items()]
    if subject.module is not None:
        moved = ", buffers and parameters moved" if variation.moves_state else ""
        given.append(f"mode:     {'train' if variation.training else 'eval'}{moved}")
    code = [f"st.just({text})" if text.startswith("(") else text for text in code]
    order = judge.order > 1 and judge.order
    options = {"argnums": subject.argnums, "settings": case.settings, "order": order, "rtol": judge.rtol}
    code += [f"{name}={value!r}" for name, value in options.items() if value] + [f"seed={case.seed}"]
    code += ["dtype=np.float64"] if judge.dtype == np.float64 else []
    code += [f"oracle={name_of(subject.oracle, 'oracle')}"] if subject.oracle else []
    call = "check_module(module" if subject.module is not None else f"check_gradients({subject.name}"
    reproduction = f"to reproduce:\n    {call}, {', '.join(code)})"
    lines = [f"{subject.name}: the {failure.headline}.", *given, *details, reproduction]
    return "\n  ".join(lines)


def _shortened(text: str) -> str:
    return text if len(text) < 200 else f"{text[:150]} ..."


def _described(mismatch: Mismatch, name: str) -> list[str]:
    at = f"[{', '.join(map(str, mismatch.element))}]" if mismatch.element else ""
    value = mismatch.point.inputs[mismatch.position][mismatch.element]
    return [
        f"argument: {name}, element {name}{at} = {value:.6g}",
        f"upstream: {np.array2string(mismatch.point.upstream, precision=4, threshold=12, separator=', ')}",
        f"expected: {mismatch.expected:.8g}",
        f"found:    {mismatch.found:.8g}",
    ]


def _close(a: Array, b: Array) -> bool:
    known = np.isfinite(a) & np.isfinite(b)
    return bool(known.any()) and np.allclose(a[known], b[known], 1e-4, 1e-7 * np.max(abs(b[known])))


def _likely_cause(mismatch: Mismatch, others: Sequence[Mismatch]) -> str | None:
    point, position = mismatch.point, mismatch.position
    if not np.isfinite(mismatch.found):
        return "0/0, 0 * inf or an overflow, in a rule or in a branch that np.where leaves out"
    if point.autograd()[position] is None:
        return "no gradient reaches it: its rule is None, or the path is cut by detach(), .data, .numpy() or no_grad()"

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

    return None if mismatch.is_from_oracle else _ratio_cause(mismatch, others)


def _ratio_cause(mismatch: Mismatch, others: Sequence[Mismatch]) -> str | None:
    """Any two numbers have a ratio. It is a cause only if it comes back at other points, wherever the rule is wrong."""
    if not mismatch.expected:
        return None
    ratio, position = mismatch.found / mismatch.expected, mismatch.position
    starts = [each.point for each in (mismatch, *others[:3], *others[-3:])]
    scattered = [
        replace(p, inputs=[x + np.sin(i + np.arange(x.size)).reshape(x.shape) / 3 for x in p.inputs])
        for p in starts[:2]
        for i in (1, 2, 4)
    ]
    wrong, is_sometimes_right = 0, False
    for point in starts + scattered:
        if not defined(point) or Comparison(point).is_kink:
            continue
        found, expected = point.dense_autograd()[position], numeric_gradient(point, position)
        telling = np.isfinite(found) & (np.maximum(abs(expected), abs(found)) > 1e4 * point.noise / 1e-6)
        found, expected = found[telling], expected[telling]
        is_right = np.isclose(found, expected, 1e-4, 0)
        if not np.allclose(found[~is_right], ratio * expected[~is_right], 1e-4, 0):
            return None
        wrong, is_sometimes_right = wrong + bool((~is_right).any()), is_sometimes_right or bool(is_right.any())
    if wrong < 3:
        return None
    where = ", for some inputs only" if is_sometimes_right else ""
    if ratio == 0:
        return f"the gradient is 0{where}: a missing term, or a path cut by detach()"
    if abs(ratio + 1) < 1e-4:
        return f"sign flipped{where}"
    return f"constant factor: found is {ratio:.6g} times expected{where}"
