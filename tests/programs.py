"""Whole programs of views, copies and writes, as source that runs on an ndarray and on a Tensor alike."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

# With 16, 400, 1,024 and 4,096 elements on either side, where the code changes its route.
SHAPES = [(3, 2), (2, 3, 2), (4,), (4, 4), (1, 5), (3, 6), (18, 22), (21, 20), (1030, 2), (2, 2060)]
LAYOUTS = {"C": np.ascontiguousarray, "Fortran": np.asfortranarray, "strided": lambda x: np.repeat(x, 2, -1)[..., ::2]}

# {a} and {b} are earlier variables, {i} is an index that fits {a}, and {k} one of its axes.
VIEWS = ["{a}[{i}]", "{a}[{i}]", "{a}[{i}]", "{a}.T", "{a}.swapaxes(0, {k})", "np.flip({a}, {k})", "np.squeeze({a})"]
VIEWS += ["{a}.reshape(-1)", "{a}.ravel()", "{a}.reshape(2, -1)", "{a}.reshape(-1, order='F')", "{a}.ravel('F')"]
COPIES = ["{a}.copy()", "np.copy({a})", "{a}.flatten()", "{a} * 0.5", "np.sin({a})", "{a}.sum({k})", "{a} + {b}.mean()"]
COPIES += [
    "np.ones_like({a})",
    "{a}[[0, -1, 0]]",
    "np.cumsum({a}, {k}) / 9",
    "np.roll({a}, 1, {k})",
    "{a} - {a}.mean(0)",
]
COPIES += ["np.concatenate([{a}, {a}], {k})", "np.pad({a}, 1)", "{a}.astype({a}.dtype)", "np.sort({a}, {k})"]
COPIES += ["np.where({a} > 99, 0, {a})", "np.einsum('...i,...i->...', {a}, {a}) / 9", "np.tile({a}, 2)"]
COPIES += [
    "np.diff({a}, 1, {k}, append={a})",
    "np.repeat({a}, 2, {k})",
    "np.stack([{a}, {a}], {k})",
    "np.triu({a}[:3, ...][..., :3])",
]
COPIES += [
    "np.take({a}, [0, 0], {k})",
    "np.clip({a}, -99, 99)",
    "{a}.var({k})",
    "{a}.max({k})",
    "np.pad({a}, 1, 'edge')",
]
COPIES += [
    "np.polyval(np.ones(2, {a}.dtype), {a})",
    "np.linalg.norm({a} + 99, axis={k}) / 99",
    "np.tensordot({a}, {a}.ravel()[:2], 0)",
]
WRITES = [
    "{a} += 1",
    "{a} *= np.cos({b}.mean())",
    "{a}[{i}] = {b}.mean()",
    "{a}[{i}] *= 0.5",
    "{a} -= np.sin({a}[::-1])",
]
WRITES += ["np.multiply({a}, -0.5, out={a})", "{a}[[0, 0]] = {a}[-1]", "{a}[...] = np.flip({a})", "{a} += {a}.copy()"]
WRITES += [f"write_repeatedly({{a}}, {index}, {flip})" for index in ("I", "I.T", "I.T[::-1]") for flip in (True, False)]


def write_repeatedly(a, index, is_transposed):
    """Whatever the memory order, the last value in C order stays. NumPy does not promise that, so it gets a loop."""
    values = np.stack([np.stack([a[0], a[-1] * 0.5]), np.stack([np.sin(a[0]), -a[-1]])])
    values = values.swapaxes(0, 1) if is_transposed else values
    index = index + (a.sum() > 1e30)  # The same, but no longer a constant of a compiled program.
    if isinstance(a, np.ndarray):
        for position in np.ndindex(2, 2):
            a[index[position]] = values[position]
    else:
        a[index] = values


NAMES = {"np": np, "write_repeatedly": write_repeatedly, "I": np.array([[0, -1], [-1, 0]])}


class Program(NamedTuple):
    source: str
    shape: tuple
    layout: str

    def input(self, dtype, shift=0.0):
        values = np.sin(np.arange(np.prod(self.shape)) ** 1.5 + shift).reshape(self.shape)
        return LAYOUTS[self.layout](values.astype(dtype))

    def function(self):
        """It returns every variable as the writes have left it, end to end."""
        names = NAMES | {"__name__": "program"}
        exec(self.source, names)
        return names["program"]


@st.composite
def _indices(draw, shape):
    choices = lambda n: st.sampled_from([":", "::-1", "::2", "0", "-1", *["1:", ":-1"] * (n > 1)])
    parts = [draw(choices(n)) for n in shape[: draw(st.integers(1, len(shape)))]]
    return ", ".join(parts + draw(st.sampled_from([[], [], ["..."], ["None"]])))


@st.composite
def programs(draw):
    """Each line is tried on NumPy as it is drawn, so that the next can fit the shapes."""
    program = Program("", draw(st.sampled_from(SHAPES)), draw(st.sampled_from(list(LAYOUTS))))
    variables, lines = {"v0": program.input(float) * 1}, ["v0 = x * 1"]
    for templates in draw(st.lists(st.sampled_from([VIEWS, VIEWS, WRITES, WRITES, COPIES]), min_size=4, max_size=12)):
        a = draw(st.sampled_from([name for name in reversed(variables) if variables[name].ndim]))
        shape, b = variables[a].shape, draw(st.sampled_from(list(variables)))
        line = draw(st.sampled_from(templates)).format(
            a=a, b=b, i=draw(_indices(shape)), k=draw(st.integers(0, len(shape) - 1))
        )
        line = line if templates is WRITES else f"v{len(variables)} = {line}"
        if "reshape(2" not in line or variables[a].size % 2 == 0:
            exec(line, dict(NAMES), variables)
            lines.append(line)
    lines.append(f"return np.concatenate([{', '.join(variables)}], axis=None)")
    return program._replace(source="\n    ".join(["def program(x):", *lines]))
