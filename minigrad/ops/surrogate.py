"""Ops whose rule is not their slope, on purpose: a straight-through gradient, say."""

from collections.abc import Callable
from typing import Any

from minigrad.threads import ThreadVar

# While the checker compares a model with finite differences, this gives what to use in place of such an op's result.
replacement: ThreadVar[Callable[[tuple[Any, ...], Any], Any] | None] = ThreadVar(None)


class Replaceable:
    """Mixed into the class of such ops."""

    def __call__(self, *args: Any, **settings: Any) -> Any:
        out, replace = super().__call__(*args, **settings), replacement.get()  # type: ignore[misc]
        return out if replace is None else replace(args, out)
