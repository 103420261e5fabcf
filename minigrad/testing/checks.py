"""The two public checks. Each turns what it is given into cases for the search."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from minigrad import settings
from minigrad.arrays import Array, read_only, to_array
from minigrad.autograd.graph import Leaf
from minigrad.autograd.tensor import Tensor, as_tensor, wrap
from minigrad.compiler import compile
from minigrad.errors import CompileError, DTypeError, NonFiniteError, SettingError, ShapeError
from minigrad.nn.module import Module
from minigrad.ops.op import Function, Op, positional_names
from minigrad.randomness import drawing_from
from minigrad.testing import strategies
from minigrad.testing.report import source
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
        name, (required, optional) = getattr(function, "__name__", "f"), positional_names(function) or ([], [])
    name = name if name.isidentifier() else "f"
    if not inputs and not required:
        raise SettingError(f"Cannot tell how many arrays {name} takes. Pass a shape or a strategy for each.")
    rules = function.rules if isinstance(function, Op) else ()
    guessing = not inputs and not isinstance(function, Op)
    constants = {position for position, rule in enumerate(rules) if rule is None}

    def case(arguments: Sequence[Any], variation: int) -> Case:
        names = _argument_names(required + optional, len(arguments))
        arguments = [_as_float64(argument) for argument in arguments]
        moving = [i for i, argument in enumerate(arguments) if _is_float(argument) and i not in constants]

        def filled(values: Sequence[Any]) -> list[Any]:
            return list((dict(enumerate(map(read_only, arguments))) | dict(zip(moving, values))).values())

        def call(*tensors: Tensor) -> Any:
            # Constants follow the others into float32, when promotion is being checked.
            dtype = tensors[0].dtype if tensors else float
            return function(*[as_tensor(x, dtype).copy() if _is_float(x) else x for x in filled(tensors)])

        def explain(arrays: Sequence[Array]) -> tuple[list[str], str]:
            shown = [source(argument) for argument in filled(arrays)]
            options = _options(order, variation) + (
                f", oracle={getattr(oracle, '__name__', 'oracle')}" if oracle else ""
            )
            given = [f"input:    {each} = {text}" for each, text in zip(names, shown)]
            code = [f"st.just({text})" if text.startswith("(") else text for text in shown]
            return given, f"check_gradients({name}, {', '.join(code)}{options.replace('<lambda>', 'oracle')})"

        return Case(
            _repeatable(call, variation),
            {names[i]: arguments[i] for i in moving},
            variation,
            explain,
            oracle and (lambda: _oracle_gradients(oracle, arguments, moving)),
            shapes_are_guessed=guessing and len({x.shape for x in arguments}) > 1,
        )

    if not inputs:
        inputs = (strategies._any_arguments(len(required), getattr(function, "broadcasts", True)),)
    _search(
        name, case, [strategies.arrays(x) if _is_shape(x) else x for x in inputs], len(required), order, seed, examples
    )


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
    starts = {name: p._data for name, p in parameters.items()}
    buffers = [(buffer, buffer._data) for _, buffer in twin.named_buffers()]
    modules = [(vars(each), dict(vars(each))) for each in twin.modules()]
    whole_checks_left = [2]
    required, optional = positional_names(twin.forward) or ([], [])

    def case(arguments: Sequence[Any], variation: int) -> Case:
        names = _argument_names(required + optional, len(arguments))
        arguments = [_as_float64(argument) for argument in arguments]
        moving = [i for i, argument in enumerate(arguments) if _is_float(argument)]
        training, shift = variation % 3 < 2, 0.3 * (variation % 2)  # Weights of exactly 0 or 1 can hide a bug.
        rng = np.random.default_rng(variation)
        weights = {name: np.asarray(x + shift * rng.standard_normal(x.shape)) for name, x in starts.items()}

        def filled(values: Sequence[Any]) -> list[Any]:
            return list((dict(enumerate(arguments)) | dict(zip(moving, values))).values())

        def call(*tensors: Tensor) -> Any:
            for parameter, tensor in zip(parameters.values(), tensors[len(moving) :]):
                parameter._data, parameter._node = tensor._data, tensor._node
            for buffer, start in buffers:
                buffer._data, buffer._node = start, None
            for attributes, start in modules:
                attributes.update(start, training=training)
            return twin(*filled([tensor.copy() for tensor in tensors[: len(moving)]]))

        def explain(arrays: Sequence[Array]) -> tuple[list[str], str]:
            shown = [source(argument) for argument in filled(arrays)]
            given = [f"input:    {each} = {text}" for each, text in zip(names, shown)]
            given.append(f"mode:     {'train' if training else 'eval'}" + (", parameters moved" if shift else ""))
            return given, f"check_module(module, {', '.join(shown)}{_options(order, variation)})"

        def also() -> str | None:
            fault = _whole_module_fault(module, arguments, training) if whole_checks_left[0] > 0 else None
            whole_checks_left[0] -= fault is None
            return fault

        arrays = {names[i]: arguments[i] for i in moving} | weights
        return Case(_repeatable(call, variation), arrays, variation, explain, parameters=list(parameters), also=also)

    if all(map(_is_shape, inputs)):
        shapes = inputs
        inputs = (st.sampled_from([2, 3, 1]).flatmap(lambda n: strategies.arrays_like(*[(n, *s) for s in shapes])),)
    elif any(map(_is_shape, inputs)):
        raise SettingError("Give shapes for all of a module's inputs, or for none: the batch sizes must agree.")
    _search(type(module).__name__, case, inputs, len(required), order, seed, examples)


def _whole_module_fault(module: Module, arguments: Sequence[Any], training: bool) -> str | None:
    """What finite differences on a float64 copy cannot show."""
    single = copy.deepcopy(module).astype(np.float32).train(training)
    inputs = [Tensor(x, dtype=np.float32) if _is_float(x) else x for x in arguments]
    with drawing_from(np.random.default_rng(0)):
        outs = _flattened(single(*inputs))
    if any(out.dtype == np.float64 for out in outs) and any(p.dtype == np.float32 for p in module.parameters()):
        return (
            "forward pass promotes float32 to float64. Look for a NumPy scalar, such as np.sqrt(n), or a float64 array"
        )
    for each in module.modules():
        for key, value in vars(each).items():
            if type(value) is Tensor and type(value._node) is Leaf:
                return f"attribute {key} requires a gradient, but is never trained or saved. Make it an nn.Parameter"
    return _compiled_fault(module, arguments, training)


def _compiled_fault(module: Module, arguments: Sequence[Any], training: bool) -> str | None:
    def run(compiled: bool) -> list[Array]:
        twin = copy.deepcopy(module).astype(np.float64).train(training)

        def step(*inputs: Any) -> Any:
            twin.zero_grad()
            out = _joined(twin(*inputs))
            if out.requires_grad:
                out.backward(np.cos(np.arange(out.size)).reshape(out.shape))
            return out

        function = compile(step, backend="numpy") if compiled else step
        with drawing_from(np.random.default_rng(0)):
            outs = [function(*[Tensor(x) if _is_float(x) else x for x in arguments]).numpy() for _ in range(2)]
        return [*outs, *twin.state_dict().values(), *(p.grad.numpy() for p in twin.parameters() if p.grad is not None)]

    try:
        eager, compiled = run(compiled=False), run(compiled=True)
    except (CompileError, NonFiniteError):  # A refusal to compile is safe.
        return None
    agree = len(eager) == len(compiled) and all(np.allclose(a, b, 1e-9, 1e-12, True) for a, b in zip(eager, compiled))
    return None if agree else "results under mg.compile differ from the eager ones"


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


def _repeatable(call: Function, seed: int) -> Callable[..., Tensor]:
    """Every call sees the same random numbers, and several outputs count as one."""
    rng = np.random.default_rng(seed)
    start = rng.bit_generator.state

    def function(*tensors: Tensor) -> Tensor:
        rng.bit_generator.state = start
        with drawing_from(rng):
            out = call(*tensors)
        out = _joined(out)
        return out if out.dtype.kind == "f" else wrap(out._data.astype(float))

    return function


def _joined(out: Any) -> Tensor:
    parts: Array = _flattened(out)
    return as_tensor(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None))


def _flattened(out: Any) -> list[Tensor]:
    if isinstance(out, tuple | list | dict):
        return [part for item in (out.values() if isinstance(out, dict) else out) for part in _flattened(item)]
    return [as_tensor(out)]


def _oracle_gradients(oracle: Function, arguments: Sequence[Any], moving: Sequence[int]) -> list[Array]:
    result = oracle(*map(read_only, arguments))
    several = (
        isinstance(result, tuple | list) and len(result) == len(moving) and (len(moving) > 1 or type(result) is tuple)
    )
    found = [to_array(g, float) for g in (result if several else [result])]
    shapes = [arguments[i].shape for i in moving]
    if len(found) != len(shapes) or any(g.shape not in ((), shape) for g, shape in zip(found, shapes)):
        raise ShapeError(f"The oracle must return gradients of shapes {shapes}, not {[g.shape for g in found]}.")
    return [np.broadcast_to(g, shape) for g, shape in zip(found, shapes)]


def _argument_names(declared: list[str], count: int) -> list[str]:
    return (declared + [f"args[{i}]" for i in range(count)])[:count]


def _as_float64(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        argument = argument.numpy()
    if isinstance(argument, float | list | np.ndarray | np.floating) or hasattr(argument, "iloc"):
        argument = to_array(argument)
    return argument.astype(np.float64) if _is_float(argument) else argument


def _is_float(argument: Any) -> bool:
    return isinstance(argument, np.ndarray | Tensor) and argument.dtype.kind == "f"


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and all(type(n) is int for n in value)


def _options(order: int, seed: int) -> str:
    return (f", order={order}" if order > 1 else "") + f", seed={seed}"
