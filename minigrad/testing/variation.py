"""All that a function could depend on besides its arguments' values. One seed chooses it, so a report can repeat it."""

from __future__ import annotations

import inspect
import typing
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad.arrays import Function, Settings
from minigrad.nn.module import Module, settings_of
from minigrad.ops.guard import is_ours

Choices: typing.TypeAlias = dict[str, list[Any]]  # For each setting, values to try other than its default.


@dataclass(frozen=True)
class Variation:
    seed: int
    settings: Settings  # Those that the user gave.
    tried_settings: Settings
    training: bool
    moves_state: bool  # Weights and running statistics of exactly 0 or 1 can hide a bug.
    transposes_inputs: bool
    transposes_upstream: bool
    is_complex: bool  # Only for an op that is declared with complex=True.

    @classmethod
    def of(cls, seed: int, given: Settings, choices: Choices) -> Variation:
        """Seed 0 varies nothing, and any twelve seeds in a row vary everything."""
        tried = {}
        for name, values in choices.items() if not is_realistic(seed) else ():
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            if name not in given and rng.random() < 0.8:
                tried[name] = values[(seed // 4 + seed) % len(values)]
        transposes = seed % 5 in (2, 4), seed % 5 in (3, 4)
        return cls(seed, given, tried, seed % 3 < 2, seed % 2 == 1, *transposes, is_complex=seed % 3 == 1)

    def plainer(self) -> Iterator[tuple[str, Variation]]:
        """This variation with one thing put back, and what to say if a bug goes away with it."""
        for name in self.tried_settings:
            others = {key: value for key, value in self.tried_settings.items() if key != name}
            cause = f"a rule mishandles the setting {name}, as it is right with the default"
            yield cause, replace(self, tried_settings=others)
        if self.transposes_inputs or self.transposes_upstream:
            advice = "Look for ravel('K') or a write to a reshape"
            cause = f"a rule depends on memory order, as it is right in C order. {advice}"
            yield cause, replace(self, transposes_inputs=False, transposes_upstream=False)
        if self.is_complex:
            cause = "a rule is right for real inputs only. For a complex derivative f', it is g * f'(z), with no conj"
            yield cause, replace(self, is_complex=False)


def is_realistic(seed: int) -> bool:
    """Whether this seed keeps the settings as they are, and lets only training move the buffers."""
    return seed % 4 < 2


def keyword_choices(function: Function, positional: int | None) -> Choices:
    """For keyword-only parameters, and for the others with defaults after the first `positional`."""
    if isinstance(function, np.ufunc) or str(getattr(function, "__module__", "")).startswith(("numpy", "scipy")):
        return {}
    choices = {}
    for position, (name, parameter) in enumerate(parameters_of(function).items()):
        is_left_over = positional is not None and position >= positional
        is_free = is_left_over and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_free or parameter.kind is parameter.KEYWORD_ONLY:
            if typing.get_origin(parameter.annotation) is typing.Literal:
                choices[name] = list(typing.get_args(parameter.annotation))
            else:
                choices[name] = _others(name, parameter.default)
    return {name: values for name, values in choices.items() if values}


def attribute_choices(module: Module) -> Choices:
    """A module's float attributes are settings too. Whole numbers and flags may have shaped its parameters."""
    return {
        f"{path}.{name}".lstrip("."): _others(name, value)
        for path, inner in module.named_modules()
        for name, value in settings_of(inner).items()
        if type(value) is float and not name.startswith("_") and not is_ours(type(inner))
    }


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some compiled functions do not say.
        return {}


def _others(name: str, default: Any) -> list[Any]:
    """Values near a default, and on its side of 0 and of 1, as those are the usual limits of what a setting may be."""
    if type(default) is bool:
        return [not default]
    if type(default) is float:
        larger = min(default * 1.5, (1 + default) / 2) if 0 < default < 1 else default * 1.7
        return [default / 2, larger] if default else [0.3, 0.1]
    may_be_an_axis = (default is None or type(default) is int) and ("axis" in name or name.startswith("dim"))
    if may_be_an_axis or (type(default) is int and default < 0):
        return [axis for axis in (0, 1, -1) if axis != default]
    return [default + 1, 2 * default + 1] if type(default) is int else []
