"""Each layer, loss and optimizer beside PyTorch's: eager and compiled, float32 and float64, small and large."""

from functools import partial

import numpy as np
import torch
from grid import forward_and_backward, main, rng

import minigrad as mg

# name: (arguments, the shape of one example)
LAYERS = dict.fromkeys(
    ("Sigmoid", "Tanh", "ReLU", "LeakyReLU", "ELU", "SiLU", "GELU", "Softplus", "Dropout"), ((), (16,))
)
LAYERS |= dict.fromkeys(
    ("MSELoss", "L1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss", "NLLLoss", "CrossEntropyLoss"), ((), (16,))
)
LAYERS |= {
    "Softmax": ((-1,), (50,)),
    "LogSoftmax": ((-1,), (50,)),
    "Linear": ((50, 30), (50,)),
    "Embedding": ((100, 20), (1,)),
    "Conv1d": ((4, 6, 3), (4, 20)),
    "Conv2d": ((3, 6, 3), (3, 10, 10)),
    "MaxPool2d": ((2,), (3, 10, 10)),
    "AvgPool2d": ((2,), (3, 10, 10)),
    "LayerNorm": ((50,), (50,)),
    "BatchNorm1d": ((50,), (50,)),
    "BatchNorm2d": ((3,), (3, 10, 10)),
    "GRUCell": ((20, 20), (20,)),
    "LSTMCell": ((20, 20), (20,)),
    "attention": ((), (2, 10, 8)),
}


OPTIMIZERS = {"SGD": {}, "SGD, momentum": {"momentum": 0.9}, "Adam": {}, "AdamW": {}, "RMSprop": {}}


def layer_runs(name, dtype, side):
    """A small batch has `side` examples, and a large one about `side`² numbers."""
    arguments, example = LAYERS[name]
    shape = (max(side, side**2 // max(np.prod(example), 20)), *example)
    arrays = [rng.standard_normal(shape, dtype)]
    if name in ("Embedding", "NLLLoss", "CrossEntropyLoss"):
        arrays = [*arrays[: name != "Embedding"], rng.integers(16, size=shape[0])]
    elif name.endswith("Loss"):
        arrays = list(rng.uniform(0.1, 0.9, (2, *shape)).astype(dtype))

    def run(nn, tensor, in_dtype):
        inputs = [tensor(x, requires_grad=i == 0 and x.dtype.kind == "f") for i, x in enumerate(arrays)]
        if name == "attention":
            attend = partial(nn.functional.scaled_dot_product_attention, *inputs * 3, is_causal=True)
            return forward_and_backward(attend, inputs, tensor)
        layer = in_dtype(getattr(nn, name)(*arguments))
        forward = (lambda: layer(*inputs)[0]) if name == "LSTMCell" else partial(layer, *inputs)
        return forward_and_backward(forward, [*inputs, *layer.parameters()], tensor)

    return {
        "eager": run(mg.nn, mg.Tensor, lambda layer: layer.astype(dtype)),
        "PyTorch": run(torch.nn, torch.tensor, lambda layer: layer.to(getattr(torch, dtype))),
    }


def optimizer_runs(name, dtype, side):
    runs, values = {}, rng.standard_normal(side**2, dtype)
    for library, optim, tensor in (("eager", mg.optim, mg.Tensor), ("PyTorch", torch.optim, torch.tensor)):
        param = tensor(values, requires_grad=True)
        param.grad = tensor(values)
        fused = {"fused": True} if library == "PyTorch" and name != "RMSprop" else {}
        runs[library] = getattr(optim, name.partition(",")[0])([param], **OPTIMIZERS[name], **fused).step
    return runs


CASES = dict.fromkeys(LAYERS, layer_runs) | dict.fromkeys(OPTIMIZERS, optimizer_runs)

if __name__ == "__main__":
    main(__doc__, "Layers, losses and optimizers", CASES)
