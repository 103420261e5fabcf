"""Generated programs: Tensors give NumPy's values, and gradients are the slopes of NumPy's values."""

import numpy as np
import pytest
from hypothesis import given, note, reject, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from programs import VIEWS, programs

import minigrad as mg
from minigrad.errors import GraphError

many = settings(max_examples=5 * settings().max_examples)


def unless_refused(program, function, x):
    """The one write that may be refused is through a reshape of something that is not in C order."""
    note(program.source)
    try:
        return function(x)
    except GraphError as error:
        assert "not in C order" in str(error)
        reject()


@many
@given(programs(), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_a_program_gives_numpys_values(program, dtype, is_recorded):
    x, function = program.input(dtype), program.function()
    found = unless_refused(program, function, mg.Tensor(x, requires_grad=is_recorded))
    expected = function(x)
    precision = 1000 * np.finfo(dtype).eps
    assert_allclose(found.numpy(), expected, precision, precision * abs(expected).max(), strict=True)


@many
@given(programs())
def test_a_programs_gradient_is_the_slope_of_numpys_values(program):
    x, function = program.input(float, shift=0.3), program.function()  # An exact 0 would make products tie in a sort.
    weights, direction = np.cos(np.arange(function(x).size)), program.input(float, shift=1)
    gradient = unless_refused(program, mg.grad(lambda x: function(x) @ weights), x)

    def slope(step):
        moved = [function(x + side * direction) for side in (step, -step)]
        return (moved[0] - moved[1]) @ weights / (2 * step)

    # np.sort has corners close together. The gap between two step lengths measures their effect, and rounding's.
    doubt = 10 * abs(slope(1e-7) - slope(1e-8)) + 1e-7 * abs(function(x)).sum() ** 0.5
    assert_allclose(np.sum(gradient * direction), slope(1e-7), rtol=1e-6, atol=doubt)


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_views_that_are_held_across_compiled_calls_follow_their_base(backend):
    """An array is NumPy's answer. Each action is a call, or the source of a view to take and hold."""
    views = st.builds(
        str.format, st.sampled_from(VIEWS), a=st.just("a"), i=st.sampled_from([":1", "1:, ::2"]), k=st.just(1)
    )

    @settings(max_examples=settings().max_examples // 2)
    @given(st.lists(st.one_of(st.integers(1, 4), views), min_size=3, max_size=8))
    def follows(actions):
        array, held = np.arange(1.0, 41).reshape(10, 4), []
        tensor = mg.Tensor(array)
        step = mg.compile(lambda: tensor.__setitem__(..., tensor + 1), backend=backend)
        for action in [1, *actions, 2]:
            if isinstance(action, str):
                held.append([eval(action, {"np": np, "a": a}) for a in (tensor, array)])
                continue
            for _ in range(action):
                step()
                array += 1
            assert all(found.tolist() == expected.tolist() for found, expected in held)
        assert step.eager_calls == 0

    follows()
