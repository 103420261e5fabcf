"""The two public checks. Each turns what it is given into cases for the search."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from minigrad import settings
from minigrad.arrays import Array, Function, to_array
from minigrad.autograd.gradients import rebind
from minigrad.autograd.tensor import Tensor, as_tensor
from minigrad.errors import DTypeError, SettingError, ShapeError
from minigrad.nn.module import Module
from minigrad.ops.guard import positional_names
from minigrad.ops.op import Op
from minigrad.state import Snapshot, with_parts
from minigrad.testing import strategies
from minigrad.testing.calls import Arguments, is_float, repeatable
from minigrad.testing.modules import whole_module_fault
from minigrad.testing.search import Case, Search


def check_gradients(
    function: Function,
    *inputs: Any,
    order: int = 1,
    oracle: Function | None = None,
    seed: int = 0,
    examples: int = 150,
) -> None:
    """Raise AssertionError unless autograd's derivatives of `function` match finite differences.

    inputs: nothing, to generate an array for each positional parameter; or for each one a strategy, a shape
        or a fixed value; or one strategy that draws all the arguments as a tuple. Floats are differentiated.
    order: check derivatives up to this order.
    oracle: compare with this formula instead. It takes the same arguments, as arrays, and returns the
        gradient of the sum of the output: one array, or a tuple with one for each float argument.
    """
    __tracebackhide__ = True
    if isinstance(function, Module):
        function = copy.deepcopy(function).astype(np.float64)
        name, (required, optional) = type(function).__name__, positional_names(function.forward) or ([], [])
    else:
        name, (required, optional) = _name(function, "f"), positional_names(function) or ([], [])
    if not inputs and not required:
        raise SettingError(f"Cannot tell how many arrays {name} takes. Pass a shape or a strategy for each.")
    rules = function.rules if isinstance(function, Op) else ()
    constants = {position for position, rule in enumerate(rules) if rule is None}

    def case(values: Sequence[Any], variation: int) -> Case:
        arguments = Arguments(required + optional, values, constants)

        def call(*tensors: Tensor) -> Any:
            # Constants follow the others into float32, when promotion is being checked.
            dtype = tensors[0].dtype if tensors else float
            return function(*[as_tensor(x, dtype).copy() if is_float(x) else x for x in arguments.replaced(tensors)])

        def explain(arrays: Sequence[Array]) -> tuple[list[str], str]:
            given, code = arguments.described(arrays)
            code = [f"st.just({text})" if text.startswith("(") else text for text in code]
            code += [*_options(order, variation), *[f"oracle={_name(oracle, 'oracle')}"] * bool(oracle)]
            return given, f"check_gradients({name}, {', '.join(code)})"

        expected = oracle and (lambda: _oracle_gradients(oracle, arguments))
        guessed = not inputs and not isinstance(function, Op) and len({x.shape for x in arguments.values}) > 1
        return Case(repeatable(call, variation), arguments.arrays, variation, explain, expected, (), guessed)

    given = inputs or [strategies._any_arguments(len(required), getattr(function, "broadcasts", True))]
    given = [strategies.arrays(x) if _is_shape(x) else x for x in given]
    _search(name, case, given, len(required), order, seed, examples)


def check_module(module: Module, *inputs: Any, order: int = 1, seed: int = 0, examples: int = 40) -> None:
    """Raise AssertionError unless the gradients of a module's inputs and of every parameter are right.

    inputs: for each argument of `forward`, the shape of one example, a strategy for a batch, or a fixed batch.

    It works on a float64 copy, in both training and evaluation mode, with the parameters as they are and moved.
    """
    __tracebackhide__ = True
    if not isinstance(module, Module) or not inputs:
        raise DTypeError("Pass a module and the shape of one example, as in check_module(nn.Linear(3, 5), (3,)).")
    twin = copy.deepcopy(module).astype(np.float64)
    parameters = {name: p for name, p in twin.named_parameters() if p.requires_grad}
    starts = {name: p.numpy() for name, p in parameters.items()}
    untouched, modules = Snapshot(with_parts([twin])), list(twin.modules())
    whole_checks_left = 2
    required, optional = positional_names(twin.forward) or ([], [])

    def case(values: Sequence[Any], variation: int) -> Case:
        arguments = Arguments(required + optional, values)
        count = len(arguments.moving)
        training, shift = variation % 3 < 2, 0.3 * (variation % 2)  # Weights of exactly 0 or 1 can hide a bug.
        rng = np.random.default_rng(variation)
        weights = {name: np.asarray(x + shift * rng.standard_normal(x.shape)) for name, x in starts.items()}

        def call(*tensors: Tensor) -> Any:
            untouched.restore()
            for parameter, tensor in zip(parameters.values(), tensors[count:]):
                rebind(parameter, tensor)
            for each in modules:
                each.training = training
            return twin(*arguments.replaced([tensor.copy() for tensor in tensors[:count]]))

        def explain(arrays: Sequence[Array]) -> tuple[list[str], str]:
            given, code = arguments.described(arrays)
            mode = f"mode:     {'train' if training else 'eval'}" + (", parameters moved" if shift else "")
            return [*given, mode], f"check_module(module, {', '.join(code + _options(order, variation))})"

        def also() -> str | None:
            nonlocal whole_checks_left
            fault = whole_module_fault(module, arguments.values, training) if whole_checks_left > 0 else None
            whole_checks_left -= fault is None
            return fault

        arrays = arguments.arrays | weights
        return Case(repeatable(call, variation), arrays, variation, explain, parameters=list(parameters), also=also)

    if all(map(_is_shape, inputs)):
        shapes = inputs
        inputs = (st.sampled_from([2, 3, 1]).flatmap(lambda n: strategies.arrays_like(*[(n, *s) for s in shapes])),)
    elif any(map(_is_shape, inputs)):
        raise SettingError("Give shapes for all of a module's inputs, or for none: the batch sizes must agree.")
    _search(type(module).__name__, case, inputs, len(required), order, seed, examples)


def _search(
    name: str, case: Callable[..., Case], inputs: Sequence[Any], needed: int, order: int, seed: int, examples: int
) -> None:
    __tracebackhide__ = True
    search = Search(name, settings.count("order", order))
    seed, examples = settings.count("seed", seed, low=0), settings.count("examples", examples)
    if not any(isinstance(x, st.SearchStrategy) for x in inputs):
        return search.run([case(inputs, seed + i) for i in range(min(examples, 6))], examples, seed)

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        arguments = [draw(x) if isinstance(x, st.SearchStrategy) else x for x in inputs]
        if len(inputs) == 1 and isinstance(arguments[0], tuple):
            arguments = list(arguments[0])
        elif len(inputs) == 1:
            arguments += [draw(inputs[0]) for _ in range(needed - 1)]
        return case(arguments, draw(st.integers(0, 999)))

    return search.run(cases(), examples, seed)


def _oracle_gradients(oracle: Function, arguments: Arguments) -> list[Array]:
    result, shapes = oracle(*arguments.replaced([])), [x.shape for x in arguments.arrays.values()]
    is_sequence = type(result) is tuple or (isinstance(result, tuple | list) and len(shapes) > 1)
    found = [to_array(g, float) for g in (result if is_sequence and len(result) == len(shapes) else [result])]
    if len(found) != len(shapes) or any(g.shape not in ((), shape) for g, shape in zip(found, shapes)):
        raise ShapeError(f"The oracle must return gradients of shapes {shapes}, not {[g.shape for g in found]}.")
    return [np.broadcast_to(g, shape) for g, shape in zip(found, shapes)]


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and all(type(n) is int for n in value)


def _name(function: Any, default: str) -> str:
    name = getattr(function, "__name__", default)
    return name if name.isidentifier() else default


def _options(order: int, seed: int) -> list[str]:
    return [f"order={order}"] * (order > 1) + [f"seed={seed}"]
