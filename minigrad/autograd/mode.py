"""Whether ops are being recorded."""

import functools
import inspect
from typing import Any, cast

from minigrad.arrays import F
from minigrad.errors import GraphError
from minigrad.threads import ThreadVar

grad_on: ThreadVar[bool] = ThreadVar(True)

# Whether the rules that are running are themselves being recorded, for a higher derivative.
recording_rules: ThreadVar[bool] = ThreadVar(False)


class grad_mode:
    """Turns recording on or off in this thread, for a `with` block or a decorated function."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._tokens: list[Any] = []

    def __enter__(self) -> None:
        self._tokens.append(grad_on.set(self.enabled))

    def __exit__(self, *exception: object) -> None:
        grad_on.reset(self._tokens.pop())

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function):
            raise GraphError("A generator runs after its call has returned. Put `with mg.no_grad():` inside it.")
        enabled = self.enabled

        @functools.wraps(function)
        def decorated(*args: Any, **options: Any) -> Any:
            with grad_mode(enabled):
                return function(*args, **options)

        return cast(F, decorated)


def no_grad() -> grad_mode:
    """Record nothing in this thread. Use it as `with mg.no_grad():` or as a decorator, `@mg.no_grad()`."""
    return grad_mode(False)


def is_grad_enabled() -> bool:
    """Whether this thread is recording ops. Under `no_grad` it is not."""
    return grad_on.get()
