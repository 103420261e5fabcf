"""A Module as a function of its weights, so that transforms can reach them."""

import threading
from collections.abc import Mapping
from typing import Any

from minigrad import tree
from minigrad.autograd import Tensor, as_tensor, borrowed_values
from minigrad.errors import SettingError, ShapeError
from minigrad.nn.module import Module, saved_tensors
from minigrad.ops import holds, plain

_one_at_a_time = threading.RLock()


def functional_call(model: Module, state: Mapping[str, Any], /, *args: Any, **options: Any) -> Any:
    """`model(*args)`, with these values under some or all of its state_dict keys. Neither is changed.

    The model holds the values for the length of the call, so other threads must not call it directly meanwhile.
    """
    own = saved_tensors(model)
    values: dict[int, tuple[str, Tensor]] = {}
    for name, value in state.items():
        if name not in own:
            raise SettingError(f"{type(model).__name__} has no {name!r}. Its keys are {list(own)}.")
        if (tensor := as_tensor(value)).shape != own[name].shape:
            raise ShapeError(f"{name} has shape {own[name].shape} in the model, but {tensor.shape} in the state.")
        first, earlier = values.setdefault(id(own[name]), (name, tensor))
        if first != name and (tensor.requires_grad or not holds(plain(earlier == tensor))):
            raise SettingError(f"{first} and {name} are one Tensor in the model. Give a value for only one of them.")
    pairs = [(tensor, values[id(tensor)][1].copy() if id(tensor) in values else tensor) for tensor in own.values()]
    with _one_at_a_time, borrowed_values(pairs):
        return tree.mapped(lambda out: out.copy() if isinstance(out, Tensor) else out, model(*args, **options))
