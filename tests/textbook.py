"""The textbook's right values, and strategies for its models."""

import itertools

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

# Each epoch's ŷ, δ, Δw and new w, from w = [0.4, 0.5], b = -0.6 held fixed, x = [4, 2], y = 0.5 and η = 1.
WORKED_EXAMPLE = [
    (0.8807970780, -0.03998125053, [-0.1599250021, -0.07996250106], [0.2400749979, 0.4200374989]),
    (0.7685914853, -0.04777130931, [-0.1910852373, -0.09554261863], [0.04898976063, 0.3244948803]),
    (0.5609328412, -0.01500697818, [-0.06002791271, -0.03001395635], [-0.01103815208, 0.2944809240]),
    (0.4862058112, 0.003445922454, [0.01378368981, 0.006891844907], [0.002745537736, 0.3013727689]),
]

# x, y, W and δ, for tanh with no bias.
EXERCISE = (
    np.array([5.0, 2, 9]),
    np.array([-1.0, 1, 1, -1]),
    np.array([[0.1, -0.6, 0.3, -0.1], [0.7, -0.6, 0, -0.6], [-0.9, -0.8, 0.7, -0.5]]),
    np.array([-1.357005068e-10, 1.002711047e-9, 2.254768365e-13, -1.357005068e-10]),
)


def numbers(*shape):
    """Multiples of 1/16, whose sums are exact in any order, so that h is often exactly 0."""
    return arrays(float, shape, elements=st.integers(-40, 40).map(lambda n: n / 16), fill=st.nothing())


def activations():
    return st.sampled_from(["sigmoid", "tanh", "relu", "leaky_relu"])


@st.composite
def lines(draw):
    points = draw(st.integers(1, 8))
    return draw(numbers(2)), draw(numbers(points)), draw(numbers(points))


@st.composite
def neurons(draw):
    """(w, b, x, y), for one example or several, and one output or several."""
    examples, inputs = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    outputs = draw(st.sampled_from([(), (1,), (2,), (4,)]))
    w, x = draw(numbers(inputs, *outputs)), draw(numbers(examples, inputs))
    b = -x[0] @ w if draw(st.booleans()) else draw(numbers(*outputs))  # The first choice makes an h exactly 0.
    return w, np.asarray(b), x, draw(numbers(examples, *outputs))


@st.composite
def networks(draw):
    """(layers, x, y, activations), of any depth and widths."""
    examples, widths = draw(st.integers(1, 4)), draw(st.lists(st.integers(1, 4), min_size=2, max_size=6))
    layers = [(draw(numbers(*pair)), draw(numbers(pair[1]))) for pair in itertools.pairwise(widths)]
    names = [draw(activations() | st.just("linear")) for _ in layers]
    return layers, draw(numbers(examples, widths[0])), draw(numbers(examples, widths[-1])), names
