"""The training workloads, as data that every library starts from."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

CHAIN_OPS = 10_000


@dataclass(frozen=True)
class Workload:
    sizes: tuple  # Of the fully connected layers.
    batch: int
    activation: str
    loss: str  # "mse", "cross_entropy" or "pinn"
    optimizer: str
    lr: float
    activate_last: bool = False
    convolutions: tuple = ()  # (inputs, outputs, kernel), each followed by ReLU and 2×2 max pooling.
    image: int = 28

    def start(self):
        """(weights, x, y): the same in every process."""
        rng = np.random.default_rng(0)
        shapes = [(o, i, k, k) for i, o, k in self.convolutions] + [(o, i) for i, o in pairwise(self.sizes)]
        weights = []
        for shape in shapes:
            bound = np.prod(shape[1:]) ** -0.5
            weights += [rng.uniform(-bound, bound, size).astype(np.float32) for size in (shape, shape[0])]
        example = (1, self.image, self.image) if self.convolutions else self.sizes[:1]
        x = rng.standard_normal((self.batch, *example), np.float32)
        if self.loss == "cross_entropy":
            return weights, x, rng.integers(self.sizes[-1], size=self.batch)
        return weights, x, rng.random((self.batch, self.sizes[-1]), np.float32)


def classifier(*sizes, batch, **options):
    return Workload(sizes, batch, "relu", "cross_entropy", "adam", 1e-3, **options)


WORKLOADS = {
    "line": Workload((1, 1), 100, "relu", "mse", "sgd", 0.01),
    "neuron": Workload((6, 1), 400, "sigmoid", "mse", "sgd", 0.1, activate_last=True),
    "mlp-s": classifier(64, 32, 10, batch=32),
    "pinn": Workload((1, 32, 32, 1), 128, "tanh", "pinn", "adam", 1e-3),
    "mlp-m": classifier(784, 128, 10, batch=64),
    "mlp-l": classifier(784, 1024, 1024, 10, batch=256),
    "lenet": classifier(256, 120, 84, 10, batch=64, convolutions=((1, 6, 5), (6, 16, 5))),
}

# The same kinds of model at sizes that nothing was tuned to.
OTHER_SIZES = {
    "line-2": Workload((3, 2), 57, "relu", "mse", "sgd", 0.01),
    "neuron-2": Workload((13, 1), 150, "tanh", "mse", "sgd", 0.1, activate_last=True),
    "mlp-s-2": classifier(20, 48, 24, 3, batch=25),
    "pinn-2": Workload((1, 20, 20, 20, 1), 75, "tanh", "pinn", "adam", 1e-3),
    "mlp-m-2": classifier(300, 200, 26, batch=100),
    "lenet-2": classifier(108, 50, 7, batch=40, convolutions=((1, 8, 3), (8, 12, 3)), image=20),
}
