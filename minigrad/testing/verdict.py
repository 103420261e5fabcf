"""The verdict on one case: discarded, failed, or confirmed for some of its inputs."""

from __future__ import annotations

import dis
import traceback
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad import settings
from minigrad.autograd import Tensor
from minigrad.errors import BatchSizeError, GraphError, KinkError, RuleShapeError, UnsupportedError
from minigrad.ops.op import Op
from minigrad.testing import conduct
from minigrad.testing.calls import with_true_slopes
from minigrad.testing.compare import Comparison, Mismatch, compare_with_oracle
from minigrad.testing.point import Point
from minigrad.testing.subject import Case

ORDINALS = {1: "gradient", 2: "second derivative", 3: "third derivative"}


@dataclass
class Failure:
    case: Case
    headline: str
    details: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None
    cause: str | None = None


@dataclass
class Verdict:
    wanted: list[tuple[int, str]]  # Each order of derivative, with each input's name.
    confirmed: list[tuple[int, str]] = field(default_factory=list)
    failure: Failure | None = None
    discarded: str | None = None
    is_refusal: bool = False  # The module raised on purpose, as batch norm does for a single example.
    overflows: bool = False
    in_float32: Failure | None = None  # Reported only if the rules are right.
    is_excusable: bool = False  # That failure is in the gradient alone, after an overflow that spared the result.
    unreached: set[str] | None = None  # The parameters, and the inputs in `argnums`, that no gradient came to.


@dataclass
class Judge:
    order: int
    rtol: float
    dtype: Any  # The lowest precision that the function must work in.
    guesses_shapes: bool = False
    whole_checks_left: int = 2  # They are slow, and seldom depend on the values.

    def __post_init__(self) -> None:
        self.order, self.rtol = settings.count("order", self.order), settings.number("rtol", self.rtol, 0, 1)
        settings.choice("dtype", np.dtype(self.dtype).name, ("float32", "float64"))
        self.dtype = np.dtype(self.dtype)

    def __call__(self, case: Case) -> Verdict:
        names = [name for name in case.inputs if name not in case.imaginary]  # An op may refuse some complex inputs.
        verdict = Verdict([(order + 1, name) for name in names for order in range(self.order)])
        point = self._first_point(case, verdict)
        if point is None:
            return verdict
        expected, stage = case.oracle_gradients(), ORDINALS[1]
        try:
            if any(node.out.dtype == np.float32 for node in point.nodes()):
                verdict.discarded = "it computed in float32. Convert what it uses with .astype(np.float64)"
                return verdict
            verdict.unreached = {
                name for name, g in zip(case.inputs, point.autograd()) if g is None and name in case.must_be_reached
            }
            fault = conduct.impurity(point)
            for order in range(1, 1 if fault else self.order + 1):
                stage = ORDINALS.get(order, f"derivative of order {order}")
                if not self._compared(case, point, order, expected, verdict):
                    break
            if self.dtype == np.float32:
                fault = fault or conduct.promotion(point)
                breakdown, verdict.is_excusable = conduct.float32_breakdown(point)
                verdict.in_float32 = breakdown and _failure(case, breakdown)
            if not fault and self.whole_checks_left and verdict.confirmed:
                fault = conduct.whole_fault(case, point, self.dtype)
                self.whole_checks_left -= fault is None
            verdict.failure = fault and _failure(case, fault)
        except KinkError as error:  # There is no derivative here to check, as for the vectors of equal eigenvalues.
            verdict.discarded = f"it raised KinkError: {error}".rstrip(".")
        except Mismatch as mismatch:
            verdict.failure = Failure(case, f"{stage} is wrong", mismatch=mismatch)
        except Exception as error:
            is_a_guess = self.guesses_shapes and not isinstance(case.subject.function, Op)
            is_ragged = is_a_guess and len({x.shape for x in point.inputs}) > 1
            if not (is_ragged and isinstance(error, RuleShapeError) and error.may_broadcast):
                verdict.failure = _raised(case, stage, error)
        return verdict

    def _first_point(self, case: Case, verdict: Verdict) -> Point | None:
        """None if the function fails or is not finite here."""
        inputs, overflows = list(case.inputs.values()), []
        try:
            with np.errstate(over="call", call=lambda *event: overflows.append(event)):
                value = case.function(*map(Tensor, inputs)).numpy()
        except Exception as error:
            is_as_given = not (case.variation.tried_settings or case.variation.transposes_inputs)
            if is_as_given and (isinstance(error, GraphError | UnsupportedError) or "read-only" in str(error)):
                verdict.failure = _raised(case, "forward pass", error)
            verdict.discarded, verdict.is_refusal = f"it raised {type(error).__name__}: {error}", _is_deliberate(error)
            return None
        if overflows or not np.isfinite(value).all() or not value.size:
            verdict.discarded = "its output overflowed, or was NaN, infinite or empty"
            verdict.overflows = bool(overflows)
            return None
        point = Point(case.function, inputs, case.upstream(value.shape), case.seed, self.rtol)
        if not np.array_equal(point.centre, value):
            advice = "Draw random numbers from mg.generator()."
            verdict.failure = Failure(case, "result changes from call to call", [advice])
            return None
        return point

    def _compared(
        self, case: Case, point: Point, order: int, expected: list[np.ndarray] | None, verdict: Verdict
    ) -> bool:
        """Note what this order confirms. Returns whether the point is smooth enough for the next."""
        if order == 1 and expected is not None:
            confirmed, is_smooth = compare_with_oracle(point, expected), True
        else:
            point = Point(with_true_slopes(point.function), point.inputs, point.upstream, point.seed, self.rtol)
            _ = point.centre  # The surrogates' replacements are fitted on the first call, which must be this one.
            for _ in range(order - 1):
                point = point.differentiated()
            comparison = Comparison(point).run()
            confirmed = comparison.confirmed
            is_smooth = not comparison.at_kink and all(np.isfinite(g).all() for g in comparison.found)
        verdict.confirmed += [(order, name) for position, name in enumerate(case.inputs) if position in confirmed]
        return is_smooth


def _failure(case: Case, fault: conduct.Fault) -> Failure:
    details = [fault.cause and f"likely cause: {fault.cause}", fault.advice]
    return Failure(case, fault.headline, [line for line in details if line])


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise ValueError` or an `assert` in the user's own code, or our batch norm, turned the input away."""
    frame, step = None, error.__traceback__
    while step is not None:
        frame, position, step = step.tb_frame, step.tb_lasti, step.tb_next
    if frame is None or str(frame.f_globals.get("__name__")).startswith(("minigrad", "numpy", "scipy")):
        return isinstance(error, BatchSizeError)
    is_raised_here = dis.opname[frame.f_code.co_code[position]] == "RAISE_VARARGS"
    return is_raised_here and isinstance(error, ValueError | AssertionError)


def _raised(case: Case, stage: str, error: Exception) -> Failure:
    details = [line.rstrip() for line in traceback.format_exception_only(error)]
    if "read-only" in str(error):
        details.append("likely cause: it changes its inputs in place")
    elif isinstance(error, RuleShapeError):
        details.append("likely cause: a transposed gradient, or a missing sum over broadcast axes")
    return Failure(case, f"{stage} raised an error", details)
