"""The faults that slopes in float64 do not show."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minigrad import tree
from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.autograd.graph import Node
from minigrad.errors import CompileError, NonFiniteError
from minigrad.loans import usual_type
from minigrad.nn.module import Module
from minigrad.ops import plain
from minigrad.ops.elementwise import astype
from minigrad.randomness import drawing_from, generator
from minigrad.testing.calls import as_real_call, declared_op, is_float, joined, waves
from minigrad.testing.point import Point
from minigrad.testing.subject import Case
from minigrad.transforms import grad, vmap

# Far from float32's limits, so that a sound formula has no excuse.
_ORDINARY = 1e15
_WITHOUT_FLOAT32 = "if it need not work in float32, pass dtype=np.float64"
_SINGLE, _DOUBLE = (np.float32, np.complex64), {np.dtype(np.float64), np.dtype(np.complex128)}


class Fault(NamedTuple):
    headline: str
    cause: str = ""
    advice: str = ""


def impurity(point: Point) -> Fault | None:
    """A rule may depend on its arguments and on nothing else."""
    if all(node.op.built_in for node in point.nodes()):
        return None
    alone = point.dense_autograd()

    def another_call() -> None:
        try:
            point.function(*map(Tensor, point.neighbours(0.3, 1)[0].inputs), with_other_draws=True)
        except Exception:
            point.function(*map(Tensor, point.inputs), with_other_draws=True)

    if _are_equal(alone, point.dense_autograd(before_backward=another_call)):
        return None
    if all(_are_equal(alone, point.dense_autograd()) for _ in range(30)):  # A small mask often repeats by chance.
        cause = "a forward function keeps a value for its rule. The rule must work it out from its own arguments"
        return Fault("gradient is wrong if the op is used again before backward", cause)
    cause = "a rule draws random numbers. Draw them outside the op, and pass them in as an input"
    return Fault("gradient changes from call to call", cause)


def vmap_fault(point: Point) -> Fault | None:
    """Each of the user's ops, with its rules, must give under vmap what a loop over the examples gives."""
    for node in {declared_op(node): node for node in point.nodes() if not node.op.built_in}.values():
        call, inputs, moving = as_real_call(node)
        examples = [[f(x) if i in moving else x for i, x in enumerate(inputs)] for f in (np.array, np.flip, _nearby)]

        def both(*args: Any, call: Any = call, moving: list[int] = moving) -> Any:
            out = call(*args)
            return plain(out), *grad(lambda *args: np.sum(call(*args) * waves(out.shape)), moving)(*args)

        stream = generator().bit_generator.state
        try:
            expected = [np.stack(column) for column in zip(*[both(*example) for example in examples])]
        except Exception:
            continue
        batch = [np.stack(column) if i in moving else column[0] for i, column in enumerate(zip(*examples))]
        axes = [0 if i in moving else None for i in range(len(batch))]
        is_random = generator().bit_generator.state != stream
        if not is_random and not _are_close(expected, vmap(both, axes)(*batch), point.rtol):
            cause = f"{node.op.name} keeps state between calls, or looks at the type or the memory of its arguments"
            return Fault("results under mg.vmap differ from those of a loop", cause)
    return None


def _nearby(x: Array) -> Array:
    """Away from 0, where many rules agree by chance, and on the side of it where most functions are defined."""
    return abs(x) / 2 + 0.3


def _are_close(these: list[Array], those: list[Array], rtol: float) -> bool:
    """Sums may be taken in another order."""
    floors = [(1e-7 + rtol) * np.max(abs(a), initial=1e-3, where=np.isfinite(a)) for a in these]
    return all(np.allclose(a, b, 1e-7, floor, True) for a, b, floor in zip(these, those, floors))


def _are_equal(these: list[Array], those: list[Array]) -> bool:
    return len(these) == len(those) and all(np.allclose(a, b, 1e-9, 1e-12, True) for a, b in zip(these, those))


def _in_float32(point: Point) -> Point:
    return replace(point, inputs=[x.astype(np.float32) for x in point.inputs])


def promotion(point: Point) -> Fault | None:
    """Only a forward function can promote. The engine casts what a rule returns back to its input's dtype."""
    try:
        nodes = _in_float32(point).nodes()
    except Exception:
        return None
    for node in nodes:
        is_given_float32 = all(x.dtype in (*_SINGLE, np.bool_) for x in node.inputs if hasattr(x, "dtype"))
        if is_given_float32 and not node.op.built_in and node.out.dtype not in _SINGLE:
            return _promoted_by(node.op.name)
    return _hidden_promotion(nodes)


def _hidden_promotion(nodes: list[Node]) -> Fault | None:
    """A layer casts its input back to float32, which would hide a promotion before it. An `astype` is deliberate."""
    if any(node.op is astype and node.out.dtype in _SINGLE for node in nodes):
        for node in (node for node in nodes if node.op is not astype and node.out.dtype in _DOUBLE):
            if any(parent and x.dtype in _SINGLE for parent, x in zip(node.parents, node.inputs)):
                return _promoted_by(node.op.name)
    return None


def _promoted_by(name: str) -> Fault:
    cause = f"{name} uses a float64 array, a scalar such as np.sqrt(2) or a mask times 1.0, or returns a Python float"
    return Fault("forward pass promotes float32 to float64", cause, _WITHOUT_FLOAT32)


def float32_breakdown(point: Point) -> tuple[Fault | None, bool]:
    """NaN or inf in float32 where float64 gives ordinary numbers, and whether a harmless overflow came before it."""
    single, overflows = _in_float32(point), []
    try:
        with np.errstate(over="call", call=lambda *event: overflows.append(event)):
            value = single.centre
    except Exception:  # A forward function may refuse float32. If it does not, its rules must take float32 too.
        return None, False
    part = "result" if not np.isfinite(value).all() else "gradient"
    if part == "gradient" and all(np.isfinite(g).all() for g in single.dense_autograd()):
        return None, False
    double = replace(point, inputs=[x.astype(float) for x in single.inputs])
    try:
        results = [double.centre] if part == "result" else [double.centre, *double.dense_autograd()]
    except Exception:
        return None, False
    if not all((abs(x) < _ORDINARY).all() for x in results):
        return None, False
    cause = "an overflow, or a limit that float32 cannot hold: exp overflows from 89 on, and 1 - 1e-8 rounds to 1"
    fault = Fault(f"{part} is NaN or infinite in float32, though ordinary in float64", cause, _WITHOUT_FLOAT32)
    return fault, part == "gradient" and bool(overflows)


def whole_fault(case: Case, point: Point, dtype: Any) -> Fault | None:
    """The faults of a function or a module as it is really used."""
    module = case.subject.module
    if (fault := vmap_fault(point)) or module is None:
        return fault
    for each in module.modules():
        for key, value in vars(each).items():
            if usual_type(value) is Tensor and value.requires_grad and value.is_leaf:
                problem = "requires a gradient, but is never trained or saved"
                return Fault(f"attribute {key} {problem}. Make it an nn.Parameter")
    if dtype == np.float32:
        case.subject.borrowed.reset(np.float32, case.state)
        outs = tree.leaves(module(*_arguments(case, np.float32), **case.keywords), Tensor)
        if case.subject.has_float32_parameters and any(out.dtype == np.float64 for out in outs):
            return _promoted_by(case.subject.name)
    return _compiled_fault(case, module)


def _arguments(case: Case, dtype: Any) -> list[Any]:
    return [Tensor(x, dtype=dtype) if is_float(x) else x for x in case.arguments.values]


def _compiled_fault(case: Case, module: Module) -> Fault | None:
    try:
        from minigrad.compiler import compile
    except ImportError:
        return None
    keywords = case.keywords

    def step(*inputs: Any) -> Tensor:
        module.zero_grad()
        out = joined(module(*inputs, **keywords))
        if out.requires_grad:
            out.backward(waves(out.shape))
        return out

    def results(function: Any) -> list[Array]:
        case.subject.borrowed.reset(np.float64, case.state)
        with drawing_from(np.random.default_rng(0)):
            outs = [function(*_arguments(case, np.float64)).numpy() for _ in range(2)]
        gradients = [p.grad.numpy() for p in module.parameters() if p.grad is not None]
        return [*outs, *module.state_dict().values(), *gradients]

    try:
        agree = _are_equal(results(step), results(compile(step, backend="numpy")))
    except (CompileError, NonFiniteError):  # A refusal to compile is safe.
        return None
    return None if agree else Fault("results under mg.compile differ from the eager ones")
