"""Judging many generated cases, shrinking one that fails, and seeing that every mode and batch size was confirmed."""

import contextlib
import contextvars
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from minigrad import settings
from minigrad.arrays import Settings
from minigrad.randomness import drawing_from
from minigrad.testing import report
from minigrad.testing.subject import Case, Subject
from minigrad.testing.variation import Variation, is_realistic
from minigrad.testing.verdict import ORDINALS, Failure, Judge, Verdict

BATCH_SIZES = {"2": [2], "3": [3], "1": [1], "dozens": [13, 37, 70]}
_SHRINKING_CALLS = 80
_FIXED_CASES = 12  # With nothing to generate, this many variations.
_TRIES_FOR_A_GROUP = 30


class Group(NamedTuple):
    """Realistic cases that must confirm something between them. A plain function has no mode."""

    training: bool | None
    batch: str | None

    def __str__(self) -> str:
        modes = {True: "in training mode", False: "in evaluation mode", None: "with the default settings"}
        return modes[self.training] + (f" with a batch of {self.batch}" if self.batch else "")


class _Enough(BaseException):
    """Ends Hypothesis's run. Its shrinking can otherwise go on for minutes."""


class Search:
    def __init__(
        self, subject: Subject, given: Settings, judge: Judge, batch_sizes: Mapping[str, list[int]] | None = None
    ) -> None:
        self.subject, self.given, self.judge, self.batch_sizes = subject, given, judge, batch_sizes
        self.verdicts: dict[Group | None, list[Verdict]] = defaultdict(list)
        self.failures: list[Failure] = []

    def run(self, arguments: Callable[[int | None], Any], seed: int, examples: int) -> None:
        """`arguments(batch_size)` gives a strategy for a list of arguments, or that list itself."""
        __tracebackhide__ = True
        seed, examples = settings.count("seed", seed, low=0), settings.count("examples", examples)
        with np.errstate(all="ignore"), warnings.catch_warnings(), drawing_from(np.random.default_rng(seed)):
            warnings.simplefilter("ignore")
            if not any(isinstance(x, st.SearchStrategy) for x in (arguments(1), *self.given.values())):
                seeds = range(seed, seed + min(examples, _FIXED_CASES))
                all(self._passes(self._case(arguments(None), each, self.given), None) for each in seeds)
            else:
                self._generate(arguments, None, seed, examples)
                for group in self._groups():
                    if not self.failures and not self._is_settled(group):
                        self._generate(arguments, group, seed + 1, _TRIES_FOR_A_GROUP)
            message = self._failure_report() or self._coverage_report()
        if message:
            raise AssertionError(message)

    def _groups(self) -> list[Group]:
        modes = (None,) if self.subject.module is None else (True, False)
        return [Group(*pair) for pair in itertools.product(modes, self.batch_sizes or [None])]

    def _group(self, variation: Variation, batch: str | None) -> Group | None:
        training = None if self.subject.module is None else variation.training
        return Group(training, batch) if is_realistic(variation.seed) else None

    def _case(self, values: list[Any], seed: int, given: Settings) -> Case:
        return Case(self.subject, values, self.subject.variation(seed, len(values), given))

    def _generate(self, arguments: Callable[[int | None], Any], group: Group | None, seed: int, examples: int) -> None:
        """Cases of any group, or of one group until that is settled."""
        calls_before_failing = calls_since_failing = 0

        def drawn(draw: Callable[[Any], Any], value: Any) -> Any:
            return draw(value) if isinstance(value, st.SearchStrategy) else value

        @st.composite
        def cases(draw: st.DrawFn) -> tuple[Case, str | None]:
            variation = draw(st.integers(0, 999))
            # Hypothesis favours a few of its choices. Adding a count spreads the variations evenly.
            variation = variation and (variation + calls_before_failing) % 1000
            while group and self._group(self.subject.variation(variation, 0, {}), group.batch) != group:
                variation += 1
            batch = group.batch if group else self.batch_sizes and draw(st.sampled_from(list(self.batch_sizes)))
            size = draw(st.sampled_from(self.batch_sizes[batch])) if self.batch_sizes and batch else None
            given = {name: drawn(draw, value) for name, value in self.given.items()}
            return self._case(drawn(draw, arguments(size)), variation, given), batch or None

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
        @hypothesis.given(cases())
        def gradients_are_right(case_and_batch: tuple[Case, str | None]) -> None:
            nonlocal calls_before_failing, calls_since_failing
            calls_since_failing += bool(self.failures)
            if calls_since_failing > _SHRINKING_CALLS or (group and not self.failures and self._is_settled(group)):
                raise _Enough
            assert self._passes(*case_and_batch)
            calls_before_failing += not self.failures

        try:
            with contextlib.suppress(_Enough, hypothesis.errors.Unsatisfiable):
                _outside_any_test(gradients_are_right)
        except (AssertionError, hypothesis.errors.Flaky):
            if not self.failures:
                raise

    def _passes(self, case: Case, batch: str | None) -> bool:
        verdict = self.judge(case)
        self.verdicts[self._group(case.variation, batch)].append(verdict)
        self.failures += [verdict.failure] if verdict.failure else []
        return verdict.failure is None

    def _is_settled(self, group: Group) -> bool:
        """Whether a case has confirmed something, or the module refuses so small a batch and takes a larger one."""
        verdicts, sizes = self.verdicts[group], self.batch_sizes or {}
        if any(verdict.confirmed for verdict in verdicts):
            return True
        is_refused = bool(verdicts) and group.batch not in (None, "dozens") and all(v.is_refusal for v in verdicts)
        smaller = [Group(group.training, batch) for batch in sizes if group.batch and sizes[batch] < sizes[group.batch]]
        return is_refused and not any(verdict.confirmed for other in smaller for verdict in self.verdicts[other])

    def _all_verdicts(self) -> list[Verdict]:
        return [verdict for verdicts in self.verdicts.values() for verdict in verdicts]

    def _failure_report(self) -> str | None:
        verdicts = self._all_verdicts()
        # If a function overflows in float64 too, as 1 / (1 + exp(-x)) does, float32 is not to blame.
        has_a_limit = any(verdict.overflows for verdict in verdicts)
        in_float32 = [v.in_float32 for v in verdicts if v.in_float32 and not (has_a_limit and v.is_excusable)]
        failures = self.failures or in_float32
        if not failures:
            return None
        failure = min(reversed(failures), key=report.size)
        for cause, variation in failure.case.variation.plainer() if failure.mismatch else ():
            verdict = self.judge(Case(self.subject, failure.case.values, variation))
            if verdict.confirmed and not verdict.failure:
                failure = replace(failure, cause=cause)
                break
        return report.of(failure, failures, self.judge)

    def _coverage_report(self) -> str | None:
        verdicts, name = self._all_verdicts(), self.subject.name
        unreached = set.intersection(*[v.unreached for v in verdicts if v.unreached is not None] or [set()])
        if unreached:
            advice = "Use it in forward, remove it, or freeze it with requires_grad = False"
            if self.subject.module is None:
                advice = "Each input in argnums must be used, and needs a rule that is not None"
            return f"{name}: no gradient reaches {', '.join(sorted(unreached))}. {advice}."
        counts = Counter({key: 0 for verdict in verdicts for key in verdict.wanted})
        counts.update(key for verdict in verdicts for key in verdict.confirmed if key in verdict.wanted)
        count, (order, argument) = min(((n, key) for key, n in counts.items()), default=(0, (1, "any argument")))
        unsettled = [group for group in self._groups() if self.verdicts[group] and not self._is_settled(group)]
        if unsettled and any(verdict.confirmed for verdict in verdicts):
            return f"{name}: nothing could be checked {unsettled[0]}. {_reason(self.verdicts[unsettled[0]])}."
        if count >= max(1, sum(not verdict.is_refusal for verdict in verdicts) // 25):
            return None
        return (
            f"{name}: checked almost nothing. Only {count} of {len(verdicts)} inputs could confirm the "
            f"{ORDINALS.get(order, 'derivative')} for {argument}. {_reason(verdicts)}.\n"
            "  Pass shapes, or strategies for float arrays that suit it: see minigrad.testing.strategies."
        )


def _reason(verdicts: list[Verdict]) -> str:
    if verdicts and not any(verdict.wanted for verdict in verdicts):
        return "No input is a float with a rule. Whole numbers have no gradient, so write 1.0 for 1"
    reasons = Counter(verdict.discarded for verdict in verdicts if verdict.discarded).most_common(1)
    return f"Most often {reasons[0][0]}" if reasons else "The inputs sat on kinks or were lost in rounding"


def _outside_any_test(test: Callable[[], None]) -> None:
    """Hypothesis objects to one of its tests inside another. It keeps track of that for each thread."""
    if not hypothesis.currently_in_test_context():
        return test()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, test).result()
