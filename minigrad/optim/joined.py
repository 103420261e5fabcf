"""Stepping all of a small model's parameters in one call, since on small arrays NumPy's time goes into starting."""

import operator
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.ops.shape import end_to_end
from minigrad.optim.updates import Job, State, Update

_MOST_ELEMENTS = 30_000


class Joined:
    """Parameters and their states laid end to end, for an elementwise rule."""

    def __init__(self, jobs: list[Job]) -> None:
        params, _, states = zip(*jobs)
        self.places = list(zip(end_to_end([param.size for param in params]), [param.shape for param in params]))
        self.param = np.concatenate(params, None)
        self.state = {
            name: value if name == "step" else np.concatenate([state[name] for state in states], None)
            for name, value in states[0].items()
        }
        self.pieces = _pieces(jobs)

    @staticmethod
    def suits(jobs: list[Job]) -> bool:
        if len(jobs) < 3 or not jobs[0][2] or sum([param.size for param, _, _ in jobs]) > _MOST_ELEMENTS:
            return False
        arrays = [piece for piece in _pieces(jobs) if type(piece) is not int]
        return (
            all(type(array) in (np.ndarray, np.float32, np.float64) for array in arrays)
            and len({array.dtype for array in arrays}) == 1
            and len({(*state, state.get("step")) for _, _, state in jobs}) == 1
        )

    def is_current(self, jobs: list[Job]) -> bool:
        """Whether these are just what the last step left, so that they need not be joined again."""
        pieces = _pieces(jobs)
        return len(pieces) == len(self.pieces) and all(map(operator.is_, pieces, self.pieces))

    def step(self, update: Update, jobs: list[Job], options: dict[str, Any]) -> list[tuple[Array, State]]:
        whole, state = update(self.param, np.concatenate([job[1] for job in jobs], None), self.state, **options)
        arrays = [(name, value) for name, value in state.items() if name != "step"]
        results, pieces = [], []
        for place, shape in self.places:
            param, own = whole[place].reshape(shape).copy(), state.copy()  # A view would keep all of `whole` alive.
            for name, value in arrays:
                own[name] = value[place].reshape(shape)
            results.append((param, own))
            pieces += [param, *own.values()]
        self.param, self.state, self.pieces = whole, state, pieces
        return results


def _pieces(jobs: list[Job]) -> list[Any]:
    pieces = []
    for param, _, state in jobs:
        pieces += [param, *state.values()]
    return pieces
