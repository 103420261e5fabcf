"""What is being checked, and how one set of arguments and one variation make a case of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, Function, Settings, to_array
from minigrad.autograd import Tensor, as_tensor, no_grad
from minigrad.autograd.gradients import rebind
from minigrad.errors import SettingError, ShapeError, ignoring_errors
from minigrad.nn.module import Module, set_mode
from minigrad.ops.guard import positional_names
from minigrad.ops.op import Op
from minigrad.ops.registry import NUMPY_FUNCTIONS
from minigrad.state import Snapshot
from minigrad.testing.borrowing import Borrowed
from minigrad.testing.calls import Arguments, is_float, repeatable
from minigrad.testing.variation import Variation, attribute_choices, is_realistic, keyword_choices, parameters_of


class Subject:
    """A function or, with `as_module`, a Module whose parameters, buffers and mode are varied too."""

    def __init__(
        self,
        function: Function,
        borrowed: Borrowed,
        as_module: bool,
        oracle: Function | None,
        given: Settings,
        argnums: int | Sequence[int] | None = None,
    ) -> None:
        self.function, self.borrowed, self.oracle = function, borrowed, oracle
        self.argnums = argnums if argnums is None else tuple(np.atleast_1d(argnums).tolist())
        op = NUMPY_FUNCTIONS.get(function) if isinstance(function, np.ufunc) else function
        self.claims_complex = isinstance(op, Op) and op.complex and not op.built_in
        self.module = function if as_module and isinstance(function, Module) else None
        self.forward = function.forward if isinstance(function, Module) else function
        self.name = type(function).__name__ if isinstance(function, Module) else name_of(function, "f")
        self.required, self.optional = positional_names(self.forward) or ([], [])
        self.attributes = attribute_choices(self.module) if self.module is not None else {}
        self.keywords = parameters_of(self.forward)
        if isinstance(function, Module):
            self.has_float32_parameters = any(p.dtype == np.float32 for p in function.parameters())
            borrowed.add(function)
        takes_any = not self.keywords or any(each.kind is each.VAR_KEYWORD for each in self.keywords.values())
        if unknown := [name for name in given if not (takes_any or name in self.keywords or name in self.attributes)]:
            raise SettingError(
                f"{self.name} has no setting {unknown[0]!r}. It has {[*self.keywords, *self.attributes]}."
            )

    def arguments(self, values: Sequence[Any]) -> Arguments:
        """The inputs in `argnums` are checked. Without it, all the floats are, unless their rule is None."""
        names, rules = self.required + self.optional, self.function.rules if isinstance(self.function, Op) else ()
        if self.argnums is None:
            return Arguments(names, values, [i for i in range(len(values)) if i >= len(rules) or rules[i]])
        count = len(values)
        positions = [i % count for i in self.argnums if type(i) is int and -count <= i < count]
        arguments = Arguments(names, values, positions)
        if not 0 < len(set(arguments.moving)) == len(self.argnums):
            raise SettingError(
                f"argnums must give the positions of float inputs, each once, but it is {self.argnums}. "
                f"{self.name} is called with {arguments.names}."
            )
        return arguments

    def variation(self, seed: int, arguments: int, given: Settings) -> Variation:
        choices = keyword_choices(self.forward, None if isinstance(self.function, Op) else arguments)
        if self.oracle is not None:  # A formula that lacks a setting is for its default.
            choices = {name: values for name, values in choices.items() if name in parameters_of(self.oracle)}
        return Variation.of(seed, given, self.attributes | choices)


class Case:
    """One call, as a function of just the arrays to differentiate: arguments, then imaginary parts or parameters."""

    def __init__(self, subject: Subject, values: Sequence[Any], variation: Variation) -> None:
        self.subject, self.values, self.variation, self.seed = subject, values, variation, variation.seed
        self.arguments = subject.arguments(values)
        self.settings = variation.tried_settings | variation.settings
        self.keywords = {
            name: value
            for name, value in self.settings.items()
            if name in subject.keywords or name not in subject.attributes
        }
        self.state: Snapshot | None = None
        self.parameters: dict[str, Any] = {}
        self.function: Callable[..., Tensor] = repeatable(self._call, self.seed)

        self.imaginary = self._imaginary_parts() if subject.claims_complex and variation.is_complex else {}
        self.inputs = self.arguments.arrays | self.imaginary
        if subject.module is not None:
            self._prepare(subject.module)
        self.must_be_reached = self.arguments.arrays if subject.argnums else self.parameters
        subject.borrowed.find_what_is_used_by(lambda: self.function(*[Tensor(x, True) for x in self.inputs.values()]))

    def _imaginary_parts(self) -> dict[str, Array]:
        """Real inputs hide a stray conjugate. Some stay real, as an op may take a complex z beside a real scale."""
        rng, arrays = np.random.default_rng([self.seed, 3]), self.arguments.arrays
        parts = {f"{name}.imag": np.array(rng.standard_normal(x.shape).round(2)) for name, x in arrays.items()}
        return {name: part for name, part in parts.items() if rng.random() < 0.7} or parts

    def _prepare(self, module: Module) -> None:
        self.subject.borrowed.reset(np.float64)
        modules, rng = dict(module.named_modules()), np.random.default_rng(self.seed)
        for name in self.settings.keys() - self.keywords.keys():
            path, _, attribute = name.rpartition(".")
            setattr(modules[path], attribute, self.settings[name])
        if self.variation.moves_state:
            self._move_buffers(module, rng)
        set_mode(module, self.variation.training)
        self.state = self.subject.borrowed.snapshot()
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        for name, parameter in self.parameters.items():
            shift = 0.3 * self.variation.moves_state * rng.standard_normal(parameter.shape)
            self.inputs[name] = np.asarray(parameter.numpy() + shift)

    def _move_buffers(self, module: Module, rng: np.random.Generator) -> None:
        """A buffer filled with one number is at its start. Any other may have a structure that only training keeps."""
        for _, buffer in module.named_buffers():
            if not is_realistic(self.seed) and is_float(buffer) and len(np.unique(buffer.numpy())) == 1:
                buffer.data = (buffer.numpy() + (buffer.numpy() == 0) * 0.3) * rng.uniform(0.4, 0.8, buffer.shape)
        set_mode(module, True)
        before, tame = self.subject.borrowed.snapshot(), [Tensor(np.tanh(x)) for x in self.inputs.values()]
        with ignoring_errors(), no_grad():
            repeatable(lambda: module(*self.arguments.replaced(tame), **self.keywords), self.seed)()
            if all(np.isfinite(buffer.numpy()).all() for _, buffer in module.named_buffers()):
                return
        before.restore()

    def _call(self, *tensors: Tensor) -> Any:
        count, dtype = len(self.arguments.moving), tensors[0].dtype if tensors else np.float64
        self.subject.borrowed.reset(dtype, self.state)
        for parameter, tensor in zip(self.parameters.values(), tensors[count:]):
            rebind(parameter, tensor)
        given = [self._own(x, dtype) if is_float(x) else x for x in self.arguments.replaced(tensors[:count])]
        for name, part in zip(self.imaginary, tensors[count:]):
            position = self.arguments.names.index(name.removesuffix(".imag"))
            given[position] = given[position] + 1j * part
        return self.subject.function(*given, **self.keywords)

    def _own(self, x: Any, dtype: Any) -> Tensor:
        """A copy, which the function may assign into."""
        tensor = as_tensor(x, dtype)
        return tensor.T.copy().T if self.variation.transposes_inputs and tensor.ndim > 1 else tensor.copy()

    def upstream(self, shape: tuple[int, ...]) -> Array:
        rng = np.random.default_rng(self.seed)
        values = np.round(rng.uniform(0.5, 2, shape), 2) * rng.choice([-1, 1], shape) * [1, 1, 100, 0.01][self.seed % 4]
        return np.array(values, order="F" if self.variation.transposes_upstream else "C")

    def oracle_gradients(self) -> list[Array] | None:
        oracle = self.subject.oracle
        if oracle is None or self.imaginary:  # The formula is for real inputs.
            return None
        keywords = {name: value for name, value in self.keywords.items() if name in parameters_of(oracle)}
        result = oracle(*self.arguments.replaced([]), **keywords)
        shapes = [x.shape for x in self.arguments.arrays.values()]
        is_sequence = type(result) is tuple or (isinstance(result, tuple | list) and len(shapes) > 1)
        found = [to_array(g, float) for g in (result if is_sequence and len(result) == len(shapes) else [result])]
        if len(found) != len(shapes) or any(g.shape not in ((), shape) for g, shape in zip(found, shapes)):
            raise ShapeError(f"The oracle must return gradients of shapes {shapes}, not {[g.shape for g in found]}.")
        return [np.broadcast_to(g, shape) for g, shape in zip(found, shapes)]


def name_of(function: Any, default: str) -> str:
    name = getattr(function, "__name__", default)
    return name if name.isidentifier() else default
