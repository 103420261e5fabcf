"""The faults of a module that finite differences on a float64 copy cannot show."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.errors import CompileError, NonFiniteError
from minigrad.nn.module import Module, set_mode
from minigrad.randomness import drawing_from
from minigrad.testing.calls import flattened, is_float, joined


def whole_module_fault(module: Module, arguments: Sequence[Any], training: bool) -> str | None:
    single = _copy(module, np.float32, training)
    inputs = [Tensor(x, dtype=np.float32) if is_float(x) else x for x in arguments]
    with drawing_from(np.random.default_rng(0)):
        outs = flattened(single(*inputs))
    if any(out.dtype == np.float64 for out in outs) and any(p.dtype == np.float32 for p in module.parameters()):
        culprits = "a NumPy scalar, such as np.sqrt(n), or a float64 array"
        return f"forward pass promotes float32 to float64. Look for {culprits}"
    for each in module.modules():
        for key, value in vars(each).items():
            if type(value) is Tensor and value.requires_grad and value.is_leaf:
                return f"attribute {key} requires a gradient, but is never trained or saved. Make it an nn.Parameter"
    return _compiled_fault(module, arguments, training)


def _copy(module: Module, dtype: Any, training: bool) -> Module:
    twin = copy.deepcopy(module).astype(dtype)
    set_mode(twin, training)
    return twin


def _compiled_fault(module: Module, arguments: Sequence[Any], training: bool) -> str | None:
    try:
        from minigrad.compiler import compile
    except ImportError:
        return None

    def run(compiled: bool) -> list[Array]:
        twin = _copy(module, np.float64, training)

        def step(*inputs: Any) -> Any:
            twin.zero_grad()
            out = joined(twin(*inputs))
            if out.requires_grad:
                out.backward(np.cos(np.arange(out.size)).reshape(out.shape))
            return out

        function = compile(step, backend="numpy") if compiled else step
        with drawing_from(np.random.default_rng(0)):
            outs = [function(*[Tensor(x) if is_float(x) else x for x in arguments]).numpy() for _ in range(2)]
        return [*outs, *twin.state_dict().values(), *(p.grad.numpy() for p in twin.parameters() if p.grad is not None)]

    try:
        eager, compiled = run(compiled=False), run(compiled=True)
    except (CompileError, NonFiniteError):  # A refusal to compile is safe.
        return None
    agree = len(eager) == len(compiled) and all(np.allclose(a, b, 1e-9, 1e-12, True) for a, b in zip(eager, compiled))
    return None if agree else "results under mg.compile differ from the eager ones"
