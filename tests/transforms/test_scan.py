"""scan against the plain loop, and compiled against eager."""

from collections import deque
from functools import partial

import numpy as np
import pytest
from checking import make
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn, optim
from minigrad.errors import CompileError, DataError, MinigradError


def compiled(f):
    return mg.compile(f, backend="numpy")


EVERY_WAY = pytest.mark.parametrize(
    "wrap", [lambda f: f, compiled, partial(mg.compile, backend="llvm")], ids=["eager", "numpy", "llvm"]
)


@EVERY_WAY
def test_trees_numbers_and_dtypes_are_as_in_the_loop(wrap):
    def step(carry, x):
        carry["last"][0] = x["v"]
        return {"last": carry["last"], "count": carry["count"] + 1, "sum": carry["sum"] + x["v"]}, (
            carry["sum"] + x["v"],
            None,
        )

    start, xs = np.zeros(1), np.float32([1, 2, 4])
    carry, (sums, nothing) = wrap(lambda xs: mg.scan(step, {"sum": 0.0, "count": 0, "last": start}, {"v": xs}))(xs)
    assert_array_equal(sums, np.float32([1, 3, 7]), strict=True)
    assert (carry["count"], carry["last"].tolist(), nothing, start.tolist()) == (3, [4], None, [0])


@EVERY_WAY
@pytest.mark.parametrize("length", [0, 1, 2])
def test_a_short_scan(wrap, length):
    carry, ys = wrap(lambda x: mg.scan(lambda c, _: (2 * c, c), x, length=length))(np.ones(3))
    assert carry.tolist() == [2**length] * 3 and ys.shape == (length, 3)


@EVERY_WAY
@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (lambda c, x: ({"h": c["h"][:1]}, None), {"length": 3}, r"carry\['h'\] from float64 of shape \(2,\)"),
        (lambda c, x: ({"h": c["h"].astype(np.float32)}, None), {"length": 3}, r"carry\['h'\].*to float32"),
        (lambda c, x: ({"g": c["h"]}, None), {"length": 3}, r"carry from a dict of \['h'\]"),
        (lambda c, x: c, {"length": 3}, r"return \(carry, y\)"),
        (lambda c, x: (c, x), {}, "found none"),
        (lambda c, x: (c, x), {"xs": np.ones(2), "length": 3}, "3 for length, 2 for xs"),
    ],
)
def test_a_mistake_is_named(wrap, step, options, words):
    with pytest.raises(MinigradError, match=words):
        wrap(lambda h: mg.scan(step, {"h": h}, **options))(np.ones(2))


def test_the_step_is_traced_once_whatever_the_length(monkeypatch):
    def size_of_the_program(length):
        def loss(w, xs):
            inner = lambda h, x: (mg.scan(lambda h, _: (np.tanh(w * h + x), None), h, length=length)[0], h)
            return mg.scan(inner, w, xs)[1].sum()

        second = compiled(mg.grad(mg.grad(loss)))
        xs = np.linspace(0, 1, length)
        assert_allclose(second(0.5, xs), second.function(0.5, xs))
        assert second.eager_calls == 0
        return len(str(second).splitlines())

    assert size_of_the_program(3) == size_of_the_program(12)


def test_a_recurrent_network_with_dropout_trains_alike_eager_and_compiled():
    noisy = make(lambda h: np.asarray(h) * mg.generator().normal(1, 0.1), lambda g, out, h: g * out.sum())

    def trained(wrap):
        mg.manual_seed(0)
        table, cell = nn.Embedding(5, 3), nn.GRUCell(3, 4)
        optimizer = optim.SGD([*table.parameters(), *cell.parameters()], lr=0.1)

        @wrap
        def train(tokens):
            gain = cell.weight_hh.sum()  # Made outside, from a parameter that the step uses too.

            def step(h, token):
                h = mg.scan(lambda h, _: (F.dropout(h, 0.2), None), cell(table(token), h), length=2)[0]
                return noisy(h) * mg.generator().random(), (h * gain).sum()

            optimizer.zero_grad()
            loss = (mg.scan(step, np.zeros((2, 4), np.float32), tokens)[1] ** 2).mean()
            loss.backward()
            optimizer.step()
            return loss

        losses = [train(np.arange(12).reshape(6, 2) * k % 5).item() for k in range(1, 4)]
        with pytest.raises(DataError, match="index 5"):
            train(np.arange(12).reshape(6, 2) % 6)
        return train, [*losses, *table.weight.numpy().flat, *cell.weight_hh.numpy().flat, mg.generator().random()]

    train, found = trained(compiled)
    assert_allclose(found, trained(lambda f: f)[1], 1e-4, 1e-6)
    assert train.eager_calls == 1 and str(train).count("run_loop") == 4


def test_draws_under_vmap_in_a_compiled_scan_match_eager():
    walk = mg.vmap(lambda x: mg.scan(lambda c, _: (c + mg.generator().normal(), c), x, length=4)[1])
    results = []
    for f in (walk, compiled(walk)):
        mg.manual_seed(0)
        results.append(f(np.zeros(3)))
    assert_array_equal(*results)
    assert len(set(results[0][:, 1])) == 3


def test_a_step_that_cannot_be_traced_once_is_unrolled():
    total = Tensor(np.zeros(1))

    def run(x):
        scales = iter([1, 2, 3])
        mg.scan(lambda c, each: (c, total.__iadd__(each)), x, x)
        chosen = mg.scan(lambda c, i: (c * 2 if i > 0 else c, None), x, np.arange(3))[0]
        return mg.scan(lambda c, _: (c * next(scales), None), chosen, length=3)[0]

    assert compiled(run)(np.ones(3)).tolist() == [24] * 3 and total.item() == 3


def test_a_compiled_step_may_not_change_pythons_own_state():
    def run(x):
        count = 0

        def step(c, _):
            nonlocal count
            count += 1
            return c * count, None

        return mg.scan(step, x, length=3)[0]

    assert run(np.ones(())) == 6
    with pytest.raises(CompileError, match="Put that in the carry"):
        compiled(run)(np.ones(()))


class Slotted:
    __slots__ = ("value",)


def halved(state, c, _):
    state[0] = state[0] / 2
    return c + state[0], None


def holding_a_slot(x):
    box = Slotted()
    box.value = x
    return lambda c, _: (c + box.value, setattr(box, "value", box.value / 2))


def holding_a_queue(x):
    queue = deque([1, 2, 3])
    return lambda c, _: (c + queue.popleft(), None)


def adding_in_place(x):
    total = x + 1
    return lambda c, _: (c + total.__iadd__(1), None)


@pytest.mark.parametrize("build", [lambda x: partial(halved, [x]), holding_a_slot, holding_a_queue, adding_in_place])
def test_state_is_seen_wherever_a_step_keeps_it(build):
    with pytest.raises(CompileError, match="Put that in the carry"):
        compiled(lambda x: mg.scan(build(x), x, length=3)[0])(np.ones(2))


@EVERY_WAY
@pytest.mark.parametrize("start", [0, 0.0])
def test_a_python_number_that_is_stacked_takes_the_dtype_of_the_rest(wrap, start):
    sums = wrap(lambda xs: mg.scan(lambda c, x: (c + x, c), start, xs)[1])(np.float32([1, 2, 4]))
    assert_array_equal(sums, np.float32([0, 1, 3]), strict=True)


def test_a_carry_that_the_gradient_does_not_need_may_have_an_infinite_slope():
    def loss(w):
        def step(carry, _):
            h, clock, _ = carry
            return (h * w + np.sqrt(clock) * w, clock + 1, np.sqrt(h * 0)), None

        return mg.scan(step, (w, np.zeros(()), np.zeros(())), length=3)[0][0]

    for derivative in (mg.grad(loss), mg.hessian(loss)):
        program = compiled(derivative)
        assert program(0.5) == pytest.approx(derivative(0.5)) and program.eager_calls == 0


@pytest.mark.parametrize("part", [lambda new: new, lambda new: new[1:-1], lambda new: new.reshape(2, 3)])
def test_a_step_may_write_to_its_own_tensor_and_stay_a_loop(part):
    def step(u, _):
        new = u + 0.1 * np.roll(u, 1) ** 2
        new[0] = 0.0
        return new, part(new)

    slope = mg.grad(lambda u: mg.scan(step, u, length=5)[1].sum())
    compiled, u = mg.compile(slope), np.arange(6.0) / 9
    assert_allclose(compiled(u), slope(u))
    assert "run_loop" in str(compiled)


def counting_in_a_class(x):
    class State:
        n = 0

    def step(c, _):
        State.n += 1
        return c * State.n, None

    return step


def counting_in_bytes(x):
    count = bytearray(1)

    def step(c, _):
        count[0] += 1
        return c * count[0], None

    return step


PENDING = []


def counting_in_a_global(x):
    return lambda c, _: (PENDING.append(1) or c * len(PENDING), None)


@pytest.mark.parametrize("build", [counting_in_a_class, counting_in_bytes, counting_in_a_global])
def test_state_in_a_class_in_bytes_or_in_a_global_is_seen_too(build):
    run = lambda x: (mg.scan(build(x), x, length=3)[0], PENDING.clear())[0]
    assert run(np.ones(())) == 6
    with pytest.raises(CompileError, match="Put that in the carry|changes PENDING"):
        compiled(run)(np.ones(()))


@EVERY_WAY
@pytest.mark.parametrize("length", [1, 2, 3, 6])
@pytest.mark.parametrize("taps", [2, 3])
def test_numbers_in_a_delay_line_take_the_dtype_that_reaches_them(wrap, length, taps):
    xs, line, expected = np.arange(1, length + 1, dtype=np.float32), [0.0] * taps, []
    for x in xs:
        expected.append(0.5 * line[-1] + x)
        line = [x, *line[:-1]]
    step = lambda c, x: ((x, *c[:-1]), 0.5 * c[-1] + x)
    carry, ys = wrap(lambda xs: mg.scan(step, (0.0,) * taps, xs))(xs)
    assert_array_equal(ys, np.array(expected), strict=True)
    assert [(each, each.dtype) for each in carry] == [(each, np.asarray(each).dtype) for each in line]


@EVERY_WAY
def test_a_carry_may_be_reset_to_a_number(wrap):
    ys = wrap(lambda xs: mg.scan(lambda c, x: (0.0, c + x), xs[0], xs)[1])(np.float32([1, 2, 4]))
    assert_array_equal(ys, np.float32([2, 2, 4]), strict=True)


@EVERY_WAY
def test_a_step_cannot_look_a_tensor_up_in_a_dict_and_miss(wrap):
    doses = {0: 100.0, 3: 50.0}
    amount = lambda dose: lambda days: mg.scan(lambda c, day: (0.5 * c + dose(day), None), 0.0, days)[0]
    with pytest.raises(MinigradError, match=r"t\.item\(\)"):
        wrap(amount(lambda day: doses.get(day, 0.0)))(np.arange(6))
    assert amount(lambda day: doses.get(day.item(), 0.0))(np.arange(6)) == 15.625


def test_a_class_counter_that_is_put_back_afterwards_is_refused_too():
    class State:
        n = 0

    def step(c, _):
        State.n += 1
        return c + State.n, None

    def total(x):
        result, State.n = mg.scan(step, x, length=4)[0], 0
        return result

    with pytest.raises(CompileError, match="changes"):
        mg.compile(total)(np.zeros(()))
