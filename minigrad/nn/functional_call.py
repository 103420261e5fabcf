"""A Module as a function of its weights, so that transforms can reach them."""

from collections.abc import Mapping
from typing import Any

from minigrad import loans, tree
from minigrad.autograd import Tensor, as_tensor, borrowed_values
from minigrad.errors import SettingError, ShapeError
from minigrad.nn.module import Module, saved_tensors
from minigrad.ops import holds, plain


def functional_call(model: Module, state: Mapping[str, Any], /, *args: Any, **options: Any) -> Any:
    """`model(*args)`, with these values under some or all of its state_dict keys. Neither is changed."""
    own = saved_tensors(model)
    with loans.borrowed(own.values()), borrowed_values(_pairs(type(model).__name__, own, state)):
        return tree.mapped(lambda out: out.copy() if isinstance(out, Tensor) else out, model(*args, **options))


def _pairs(model_name: str, own: dict[str, Tensor], state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Each of a model's Tensors, with the value that it is to have."""
    values: dict[int, tuple[str, Tensor]] = {}
    for name, value in state.items():
        if name not in own:
            raise SettingError(f"{model_name} has no {name!r}. Its keys are {list(own)}.")
        if (tensor := as_tensor(value)).shape != own[name].shape:
            raise ShapeError(f"{name} has shape {own[name].shape} in the model, but {tensor.shape} in the state.")
        first, earlier = values.setdefault(id(own[name]), (name, tensor))
        if first != name and (tensor.requires_grad or not holds(plain(earlier == tensor))):
            raise SettingError(f"{first} and {name} are one Tensor in the model. Give a value for only one of them.")
    return [(tensor, values[id(tensor)][1].copy() if id(tensor) in values else tensor) for tensor in own.values()]
