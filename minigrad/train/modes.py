"""Putting a model in training or evaluation mode for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from minigrad import loans
from minigrad.nn import Module, activations
from minigrad.nn.module import members, set_mode


def parts_of(model: Module) -> tuple[list[Module], list[object]]:
    """Its modules, and what to borrow. Our activations are the same in any mode, so threads may share those."""
    parts = {id(part): part for _, part in members(model)}.values()
    modules = [part for part in parts if isinstance(part, Module)]
    return modules, [part for part in parts if type(part).__module__ != activations.__name__]


@contextmanager
def borrowed_in_mode(
    modules: Sequence[Module], parts: list[object], training: bool, is_long: bool = False
) -> Iterator[None]:
    with loans.borrowed(parts, is_long=is_long) as loan:
        before = [module.training for module in modules]
        loan.modes = dict(zip(map(id, modules), before))
        loan.undo.append(lambda: set_modes(modules, before))
        _switch(modules, before, training)
        yield


@contextmanager
def in_mode(modules: Sequence[Module], training: bool) -> Iterator[None]:
    """The same for a model that is borrowed already, given as `model.modules()`."""
    before = [module.training for module in modules]
    try:
        _switch(modules, before, training)
        yield
    finally:
        set_modes(modules, before)


def _switch(modules: Sequence[Module], before: Sequence[bool], training: bool) -> None:
    """A part in evaluation mode, inside a model that is in training mode, was put there on purpose. It stays."""
    if any(type(module).train is not Module.train for module in modules):
        set_mode(modules[0], training)
    else:  # The same, without walking the model on every epoch.
        set_modes(modules, [training] * len(modules))
    if training and before[0]:
        set_modes(modules, [module.training and mode for module, mode in zip(modules, before)])


def set_modes(modules: Sequence[Module], modes: Sequence[bool]) -> None:
    for module, mode in zip(modules, modes):
        if module.training != mode:
            module.training = mode
