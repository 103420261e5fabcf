"""Running the comparison on many generated cases, and shrinking one that fails."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from minigrad.arrays import Array
from minigrad.autograd.tensor import wrap
from minigrad.errors import GraphError, KinkError, RuleShapeError, UnsupportedError
from minigrad.testing import report
from minigrad.testing.compare import Comparison, Mismatch, compare_with_oracle, promotions
from minigrad.testing.point import Point, TensorFunction

_SHRINKING_CALLS = 80
_ORDINALS = {1: "gradient", 2: "second derivative", 3: "third derivative"}


@dataclass
class Case:
    """One generated call, as a function of just the arrays to differentiate."""

    function: TensorFunction
    inputs: dict[str, Array]
    seed: int
    # From the arrays to the report's description of the call, and to code that repeats it.
    explain: Callable[[Sequence[Array]], tuple[list[str], str]]
    oracle: Callable[[], list[Array]] | None = None
    parameters: Sequence[str] = ()  # The inputs that a gradient must reach, at least sometimes.
    shapes_are_guessed: bool = False
    also: Callable[[], str | None] | None = None  # One more check, returning a fault or None.


@dataclass
class Failure:
    case: Case
    headline: str
    details: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None


class _Enough(BaseException):
    """Ends Hypothesis's shrinking, which can otherwise go on for minutes."""


class Search:
    def __init__(self, subject: str, order: int) -> None:
        self.subject, self.order = subject, order
        self.tried = self.shrinking_calls = 0
        self.confirmed: Counter[tuple[int, str]] = Counter()
        self.reached: dict[str, bool] = {}
        self.discards: Counter[str] = Counter()
        self.failures: list[Failure] = []

    def run(self, cases: st.SearchStrategy[Case] | Sequence[Case], examples: int, seed: int) -> None:
        __tracebackhide__ = True
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if isinstance(cases, st.SearchStrategy):
                self._generate(cases, examples, seed)
            else:
                all(map(self._passes, cases))
            message = self._failure_report() if self.failures else self._coverage_report()
        if message:
            raise AssertionError(message)

    def _generate(self, cases: st.SearchStrategy[Case], examples: int, seed: int) -> None:
        @hypothesis.seed(seed)
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=examples,
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.data())
        def gradients_are_right(data: st.DataObject) -> None:
            self.shrinking_calls += bool(self.failures)
            if self.shrinking_calls > _SHRINKING_CALLS:
                raise _Enough
            assert self._passes(data.conjecture_data.draw(cases))

        try:
            with contextlib.suppress(_Enough, hypothesis.errors.Unsatisfiable):
                gradients_are_right()
        except (AssertionError, hypothesis.errors.Flaky):
            if not self.failures:
                raise

    def _passes(self, case: Case) -> bool:
        self.tried += 1
        failure = self._examine(case)
        self.failures += [failure] if failure else []
        return failure is None

    def _examine(self, case: Case) -> Failure | None:
        inputs, names = list(case.inputs.values()), list(case.inputs)
        self.confirmed.update({(order + 1, name): 0 for name in names for order in range(self.order)})
        overflows: list[object] = []
        try:
            with np.errstate(over="call", call=lambda *event: overflows.append(event)):
                value = case.function(*map(wrap, inputs)).numpy()
        except Exception as error:
            if isinstance(error, GraphError | UnsupportedError) or "read-only" in str(error):
                return _raised(case, "forward pass", error)
            self.discards[f"it raised {type(error).__name__}: {error}"] += 1
            return None
        if overflows or not np.isfinite(value).all() or not value.size:
            self.discards["its output overflowed, or was NaN, infinite or empty"] += 1
            return None

        rng = np.random.default_rng(case.seed)
        upstream = np.asarray(np.round(rng.uniform(0.5, 2, value.shape), 2) * rng.choice([-1, 1], value.shape))
        first = point = Point(case.function, inputs, np.asarray(upstream * [1, 1, 100, 0.01][case.seed % 4]), case.seed)
        if not np.array_equal(point.centre, value):
            return Failure(case, "result changes from call to call", ["Draw random numbers from mg.generator()."])
        expected = case.oracle() if case.oracle else None
        order = 1
        try:
            if any(node.out.dtype == np.float32 for node in point.nodes()):
                self.discards["it computed in float32. Use check_module, or convert with .astype(np.float64)"] += 1
                return None
            for name, g in zip(names, point.autograd() if case.parameters else ()):
                self.reached[name] = self.reached.get(name, False) or g is not None or name not in case.parameters
            for order in range(1, self.order + 1):
                point = point.differentiated() if order > 1 else point
                confirmed, is_smooth = _compared(point, expected if order == 1 else None)
                self.confirmed.update((order, names[i]) for i in confirmed if i < len(names))
                if not is_smooth:
                    break
            if fault := next(promotions(first), None):
                cause = "likely cause: a NumPy float64 scalar, an integer array, or a mask times a Python float"
                return Failure(case, "gradient promotes float32", [fault, cause])
            if case.also and (fault := case.also()):
                return Failure(case, fault)
        except KinkError:
            return None  # The first derivative has been confirmed, and here there is no second.
        except Mismatch as mismatch:
            return Failure(case, f"{_ORDINALS.get(order, f'derivative of order {order}')} is wrong", [], mismatch)
        except Exception as error:
            if case.shapes_are_guessed and isinstance(error, RuleShapeError) and error.may_broadcast:
                return None
            return _raised(case, _ORDINALS.get(order, "derivative"), error)
        return None

    def _failure_report(self) -> str:
        def size(failure: Failure) -> tuple[int, int]:
            arrays = failure.mismatch.point.inputs if failure.mismatch else list(failure.case.inputs.values())
            return sum(x.size for x in arrays), sum(len(report.source(x)) for x in arrays)

        failure = min(reversed(self.failures), key=size)
        case, details, inputs = failure.case, failure.details, list(failure.case.inputs.values())
        if mismatch := failure.mismatch:
            inputs = list(mismatch.point.inputs[: len(inputs)])
            name = [*case.inputs, *["upstream"] * self.order][mismatch.position]
            alike = [f.mismatch for f in self.failures if f.mismatch and f.headline == failure.headline]
            details = report.describe(mismatch, name, alike)
        given, call = case.explain(inputs)
        lines = [f"{self.subject}: the {failure.headline}.", *given, *details, f"to reproduce:\n    {call}"]
        return "\n  ".join(lines)

    def _coverage_report(self) -> str | None:
        if unreached := [name for name, reached in self.reached.items() if not reached]:
            return (
                f"{self.subject}: no gradient reaches {', '.join(unreached)}. Use it in forward, "
                "remove it, or freeze it with requires_grad = False. Call layers through self, not through a closure."
            )
        count, (order, name) = min(((n, key) for key, n in self.confirmed.items()), default=(0, (1, "any argument")))
        if count >= max(1, self.tried // 25):
            return None
        reasons = self.discards.most_common(1)
        reason = f"Most often {reasons[0][0]}" if reasons else "The others sat on kinks or were lost in rounding"
        return (
            f"{self.subject}: checked almost nothing. Only {count} of {self.tried} inputs could confirm the "
            f"{_ORDINALS.get(order, 'derivative')} for {name}. {reason}.\n"
            "  Pass shapes, or strategies for float arrays that suit it: see minigrad.testing.strategies."
        )


def _compared(point: Point, oracle: list[Array] | None) -> tuple[set[int], bool]:
    """The inputs whose gradient is confirmed, and whether the point is smooth enough for the next order."""
    if oracle is not None:
        return compare_with_oracle(point, oracle), True
    comparison = Comparison(point).run()
    return comparison.confirmed, not comparison.at_kink and all(np.isfinite(g).all() for g in comparison.found)


def _raised(case: Case, stage: str, error: Any) -> Failure:
    details = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    if "read-only" in str(error):
        details.append("likely cause: it changes its inputs in place")
    elif isinstance(error, RuleShapeError):
        details.append("likely cause: a transposed gradient, or a missing sum over broadcast axes")
    return Failure(case, f"{stage} raised an error", details)
