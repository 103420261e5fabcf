"""Machine code against NumPy, for each kind of step, at every remainder of a vector's width."""

import _thread
import gc
import itertools
import signal
import threading
import weakref
from functools import partial

import numpy as np
import pytest
from guard_bytes import guard_bytes
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import CASES
from programs import LAYOUTS

import minigrad as mg
from minigrad import Tensor, optim, tree
from minigrad.compiler.native import kernels, machine, schedule, ufuncs
from minigrad.compiler.replay import Replay
from minigrad.compiler.trace.recording import record

FLOATS = [np.float32, np.float64]
DTYPES = [*FLOATS, bool, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64]
floats, layouts, seeds = st.sampled_from(FLOATS), st.sampled_from(list(LAYOUTS.values())), st.integers(0, 99)
sides = st.one_of(st.integers(1, 5), st.integers(1, 40), st.integers(1, 70))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def whole_numbers(seed, shape, dtype, layout=np.asarray):
    """Small ones, whose sums and products are exact in any order."""
    values = np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)
    return layout(values) if values.ndim else values


def in_a_kernel(function, *args, numpy_calls=0, in_registers=True):
    """The result of a later call, on a program that left just so many calls to NumPy."""
    calls, call = [], schedule._Writer._call
    with pytest.MonkeyPatch.context() as patch, guard_bytes(in_registers):
        patch.setattr(schedule._Writer, "_call", lambda self, step: calls.append(step.instruction) or call(self, step))
        compiled = mg.compile(function, backend="llvm")
        compiled(*tree.mapped(lambda x: np.zeros_like(x) if x.dtype.kind != "f" else np.ones_like(x) / 2, args))
        result = compiled(*args)
    assert (compiled.traces, compiled.eager_calls) == (1, 0)
    assert numpy_calls is None or len(calls) == numpy_calls, calls
    return result


def assert_same(found, expected, rtol=0):
    for a, b in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        a, b = mg.ops.plain(a), mg.ops.plain(b)
        assert_allclose(a, b, rtol, rtol, strict=True) if rtol else assert_array_equal(a, b, strict=True)


def awkward_values(dtype):
    if dtype in FLOATS:
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 1e-9, 0.5, 1, 2.5, 80, info.max, np.inf, np.nan]
        return np.array([*sizes, *np.negative(sizes)], dtype)
    limits = [] if dtype is bool else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.array([0, 1, 2, 100, *limits], object).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_is_numpys_on_awkward_values(dtype):
    values = awkward_values(dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    known = [f for f in vars(np).values() if isinstance(f, np.ufunc) and ufuncs.our_form(f, np.dtype(dtype))]
    known = [f for f in known if f not in ufuncs.ONE_AT_A_TIME]
    loops = [f for f in known if any(kind.startswith(np.dtype(dtype).char * f.nin) for kind in f.types)]

    def every(x, y):
        casts = [x.astype(to) for to in DTYPES if dtype not in FLOATS or to in (*FLOATS, bool)]
        return [f(*(x, y)[: f.nin]) for f in loops] + casts

    assert len(loops) > 15
    for found, expected in zip(in_a_kernel(every, x, y), every(x, y)):
        if expected.dtype in FLOATS:
            info = np.finfo(expected.dtype)
            assert_allclose(found, expected, 4 * info.eps, info.smallest_subnormal, strict=True)
        else:
            assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_elementary_functions_keep_their_digits_and_their_signed_zeros(dtype):
    info = np.finfo(dtype)
    sizes = [np.geomspace(float(info.smallest_subnormal), info.max / 2, 50_000), np.linspace(0, 760, 50_000)]
    sizes = np.concatenate([*sizes, np.linspace(0, 2, 50_000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    every = lambda x: [f(*(x, x * 0)[: f.nin]) for f in ufuncs.LONG]
    for found, exact in zip(in_a_kernel(every, x), every(x.astype(np.longdouble))):
        assert_allclose(found, exact.astype(dtype), rtol=3 * info.eps, atol=info.smallest_subnormal)
        assert_array_equal(np.signbit(found[x == 0]), np.signbit(exact[x == 0]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_c_librarys_functions_and_whole_powers(dtype):
    def every(x):
        return [f(*(x, x[::-1])[: f.nin]) for f in ufuncs.ONE_AT_A_TIME] + [x**n for n in range(-9, 18)] + [x**0.3]

    x = np.array([-np.inf, -1.7, -0.6, 0, 0.1, 0.9, 1.3, np.inf, np.nan], dtype)
    for found, expected in zip(in_a_kernel(every, x), every(x)):
        assert_allclose(found, expected, 10 * np.finfo(dtype).eps, strict=True)


@given(st.data(), st.lists(sides, min_size=1, max_size=3), st.sampled_from(DTYPES), layouts, seeds, st.booleans())
def test_reductions_over_any_axes(data, shape, dtype, layout, seed, in_registers):
    axes = data.draw(st.lists(hnp.valid_tuple_axes(len(shape)), min_size=1, max_size=3))
    kinds = [np.add] if dtype is bool else [np.add, np.maximum, np.minimum]
    choices = [(data.draw(st.sampled_from(kinds)), axis, data.draw(st.booleans())) for axis in axes]

    def reductions(x, row):
        x = x * row
        return [f.reduce(x, axis, keepdims=keepdims) for f, axis, keepdims in choices]

    args = whole_numbers(seed, shape, dtype, layout), whole_numbers(seed + 1, shape[-1:], dtype)
    assert_same(in_a_kernel(reductions, *args, in_registers=in_registers), reductions(*args))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_long_sum_keeps_its_digits(dtype):
    x = np.full((500_001, 3), 0.1, dtype)
    total, columns = in_a_kernel(lambda x: (np.add.reduce(x, None), np.add.reduce(x, 0)), x)
    assert_allclose([total / 3, *columns], len(x) * float(x[0, 0]), rtol=4 * np.finfo(dtype).eps)


@given(st.data(), sides, st.one_of(sides, st.integers(250, 300)), sides, floats, seeds, st.booleans())
def test_products_of_any_shape_and_layout(data, rows, inner, columns, dtype, seed, in_registers):
    batches = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3)).input_shapes
    shapes = [(*batches[0], rows, inner), (*batches[1], inner, columns)]
    shapes = [data.draw(st.sampled_from([shape, shape, shape, (inner,)])) for shape in shapes]
    a, b = (whole_numbers(seed + i, shape, dtype, data.draw(layouts)) for i, shape in enumerate(shapes))
    after = data.draw(st.sampled_from([lambda p, c: p, lambda p, c: np.maximum(p + c, 0), lambda p, c: (p, p * c)]))
    c = whole_numbers(seed, (a @ b).shape[-data.draw(st.integers(1, 2)) :], dtype, data.draw(layouts))

    found = in_a_kernel(lambda a, b, c: after(a @ b, c), a, b, c, in_registers=in_registers)
    assert_same(found, after((a.astype(int) @ b.astype(int)).astype(dtype), c))


def test_a_large_product_is_left_to_numpy():
    a = whole_numbers(0, (220, 220), np.float32)
    assert_same(in_a_kernel(lambda a: a @ a + 1, a, numpy_calls=1), a @ a + 1)


@st.composite
def indexings(draw):
    """A shape, arrays of indices, and a function from those to an index that has other parts too."""
    shape = draw(st.lists(st.one_of(st.integers(1, 4), st.integers(1, 20)), min_size=1, max_size=4))
    shapes = draw(hnp.mutually_broadcastable_shapes(num_shapes=4, max_dims=2, max_side=11)).input_shapes
    parts, arrays = [], []
    for size, array_shape in zip(shape, shapes):
        kind = draw(st.sampled_from(["array", "array", "constant", "slice", "int"]))
        values = draw(hnp.arrays(draw(st.sampled_from("lib")), array_shape, elements=st.integers(-size, size - 1)))
        if kind == "array":
            parts.append(partial(lambda place, arrays: arrays[place], len(arrays)))
            arrays.append(values)
        else:
            slices = st.sampled_from([slice(None), slice(None, None, -1), slice(None, None, 2), slice(size // 2, None)])
            parts.append({"constant": values, "int": size - 1}.get(kind, draw(slices)))
    start = draw(st.integers(0, len(parts)))
    if draw(st.booleans()):
        parts[start : start + draw(st.integers(0, 2))] = [...]
    if draw(st.booleans()):
        parts.insert(draw(st.integers(0, len(parts))), None)
    return shape, arrays, lambda arrays: tuple(part(arrays) if callable(part) else part for part in parts)


@given(indexings(), floats, layouts, seeds, st.booleans())
def test_gathers_and_scatters(indexing, dtype, layout, seed, in_registers):
    shape, arrays, index = indexing
    note(index(arrays))
    x = whole_numbers(seed, shape, dtype, layout)
    weights = whole_numbers(seed + 1, x[index(arrays)].shape, dtype)

    def both(x, weights, *arrays):
        return x[index(arrays)], mg.grad(lambda x: (x[index(arrays)] * weights).sum())(x)

    scattered = np.zeros_like(x)
    np.add.at(scattered, index(arrays), weights)
    assert_same(in_a_kernel(both, x, weights, *arrays, in_registers=in_registers), (x[index(arrays)], scattered))


@pytest.mark.parametrize("wrong", [5, -6, 2**40, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("f", [lambda x, i: x[i], mg.grad(lambda x, i: x[i].sum())], ids=["gather", "scatter"])
def test_an_index_out_of_range_raises_and_touches_no_memory(f, wrong):
    x, indices = np.ones((5, 3)), np.arange(21) % 5
    with guard_bytes(in_registers=False):
        compiled = mg.compile(f, backend="llvm")
        compiled(x, indices)
        for place in (0, 20):
            with pytest.raises(IndexError):
                compiled(x, np.where(np.arange(21) == place, wrong, indices))


# Ways to get a new carry from the old ones, `a` and `b`, a row `x`, and a matrix `w` from outside.
NEW_CARRIES = ["a", "b", "b.T", "a.T * 0.5 + x", "np.tanh(a @ w)", "np.tanh(w.T @ b.T) + a", "w", "x + 0 * a"]
NEW_CARRIES += [
    "a[::-1] - b / 2",
    "a - b.mean(0)",
    "np.zeros_like(a)",
    "a[order] * 0.9",
    "np.sin(b) * a",
    "a / 2 + x[0]",
]
NEW_CARRIES += ["np.cumsum(a, 0) / len(a)", "mg.scan(lambda c, row: (c / 2 + row, c), x, b)[1]"]
NEW_CARRIES += ["a * mg.generator().random(a.shape)", "np.concatenate([b[1:], a[:1]])"]


@given(st.lists(st.sampled_from(NEW_CARRIES), min_size=3, max_size=3), st.sampled_from([1, 2, 4, 5, 19]), st.data())
def test_a_generated_scan_and_its_gradient_match_the_plain_loop(formulas, size, data):
    length, order = data.draw(st.integers(2, 5)), np.arange(size) ** 2 % size
    step = eval("lambda a, b, x, w, order: (({}, {}), {})".format(*formulas), {"np": np, "mg": mg, "__name__": "steps"})

    def loss(a, b, xs, w):
        (a, b), ys = mg.scan(lambda carry, x: step(*carry, x, w, order), (a, b), xs)
        return np.sum(np.sin(a) + 2 * np.cos(b)) + np.sum(ys * ys), (a, b, ys)

    rng, both = np.random.default_rng(0), mg.value_and_grad(loss, (0, 1, 2, 3), has_aux=True)
    shapes = [(size, size), (size, size), (length, size), (size, size)]
    args = [data.draw(layouts)(rng.normal(size=shape) / 2) for shape in shapes]
    with guard_bytes(data.draw(st.booleans())), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_TASKS_IN_A_FUNCTION", data.draw(st.sampled_from([400, 12])))
        compiled = mg.compile(both, backend="llvm")
        for scale in (1, 0.7):
            mg.manual_seed(0)
            found = compiled(*[scale * each for each in args])
            mg.manual_seed(0)
            assert_same(found, both(*[scale * each for each in args]), rtol=1e-10)
    assert compiled.eager_calls == 0


@pytest.mark.parametrize("size", [3, 19])
def test_a_carry_is_not_overwritten_while_other_elements_still_need_it(size):
    loop = lambda a: mg.scan(lambda a, _: (a.T + a[::-1], None), a, length=3)[0]
    a = whole_numbers(0, (size, size), float)
    assert_same(in_a_kernel(loop, a), loop(a))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_rows_times_long_columns_that_end_part_way_through_a_vector(dtype):
    a, b = whole_numbers(0, (5, 259), dtype) / 64, whole_numbers(1, (7, 259), dtype) / 64
    assert_same(in_a_kernel(lambda a, b: a @ b.T, a, b), a @ b.T)


def pendulum(y):
    slope = lambda y: np.stack([y[1], -np.sin(y[0])])
    k1 = slope(y)
    k2 = slope(y + 0.005 * k1)
    k3 = slope(y + 0.005 * k2)
    return y + (k1 + 2 * k2 + 2 * k3 + slope(y + 0.01 * k3)) * (0.01 / 6)


@pytest.fixture
def sources(monkeypatch):
    """The assembly language of each kernel that is built."""
    seen, build = [], machine._machine_code
    monkeypatch.setattr(machine, "_machine_code", lambda source, cpu: seen.append(source) or build(source, cpu))
    return seen


def test_an_ode_and_its_gradient_are_one_kernel_whatever_the_length(sources):
    for length in (20, 200):
        gradient = mg.grad(lambda y, length=length: mg.scan(lambda y, _: (pendulum(y), None), y, length=length)[0][0])
        assert_same(in_a_kernel(gradient, np.ones(2)), gradient(np.ones(2)), rtol=1e-12)
    assert len(sources) == 2 and sources[0].count("\n") == sources[1].count("\n")


@pytest.mark.sweep
def test_a_long_program_is_cut_into_short_functions_and_waits_for_them_unless_asked(sources):
    def solve(y):
        for _ in range(40):
            y = pendulum(y)
        return y[0]

    expected = mg.grad(solve)(np.ones(2))
    assert_same(mg.compile(mg.grad(solve))(np.ones(2)), expected, rtol=1e-12)
    assert sources == []
    assert_same(in_a_kernel(mg.grad(solve), np.ones(2)), expected, rtol=1e-12)
    lengths = [function.count("\n") for function in sources[0].split("define")]
    assert max(lengths) < sum(lengths) / 5


def test_ctrl_c_ends_a_loop_that_would_never_end(request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    recording = record(lambda y: mg.scan(lambda y, _: (pendulum(y), None), y, length=2)[0], (np.ones(2),), {})
    (loop,) = (each for each in recording.program.instructions if each.step)
    loop.args = (loop.args[0], 10**18, *loop.args[2:])
    replay = Replay(recording, kernels=True, calls_until_kernels=0)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()  # That thread, too, needs the loop to give it a turn.
        replay.run((np.ones(2),), {})


def test_machine_code_is_freed_with_its_program(monkeypatch):
    engines, create = [], machine.llvm.create_mcjit_compiler

    def noted(*args):
        engines.append(weakref.ref(engine := create(*args)))
        return engine

    monkeypatch.setattr(machine.llvm, "create_mcjit_compiler", noted)
    compiled = mg.compile(lambda x: x + 1, backend="llvm")
    compiled(np.ones(3))
    gc.collect()
    assert engines[0]() is not None and compiled(np.ones(3)).tolist() == [2, 2, 2]
    del compiled
    gc.collect()
    assert engines[0]() is None


@pytest.mark.parametrize(
    ("formula", "start"),
    [
        (lambda n: n * 1000 + 7, 1),
        (lambda n: 1 / (n - 1) + 1.5, 3.0),
        (lambda n: n**3, 7.0),
        (lambda n: n - 1, 2**70),
    ],
)
def test_pythons_own_numbers_stay_exact_or_raise_as_in_python(formula, start, sources):
    def history(wrap):
        w = Tensor([1.0], requires_grad=True)
        optimizer = optim.Optimizer([w], lambda p, g, state, *, lr: (p - g, {"n": formula(state["n"])}), lr=1.0)
        step = wrap(lambda: [optimizer.zero_grad(), w.sum().backward(), optimizer.step()])
        optimizer.state, seen = [{"n": start}], []
        for _ in range(9):
            try:
                step()
            except ArithmeticError as error:
                return [*seen, type(error)]
            seen.append(optimizer.state[0]["n"])
        return seen

    found, expected = history(lambda step: mg.compile(step, backend="llvm")), history(lambda step: step)
    assert found == expected and list(map(type, found)) == list(map(type, expected)) and sources


def test_a_small_array_that_is_written_a_vector_at_a_time():
    """With AVX2's vectors, LLVM 22 once joined these in the wrong order."""

    def step(x):
        x = Tensor(x, requires_grad=True)
        out = np.concatenate(list(itertools.accumulate(range(4), lambda view, _: view[:], initial=x * 1)), axis=None)
        (out * np.cos(np.arange(out.size))).sum().backward()
        return out.detach(), x.grad

    for layout in LAYOUTS.values():
        x = layout(np.arange(12.0).reshape(2, 3, 2))
        compiled = mg.compile(step, backend="llvm")
        compiled(x)
        assert_same(compiled(x), step(x), rtol=1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("assign", "empty_like"))])
@pytest.mark.filterwarnings("ignore::minigrad.errors.BroadcastWarning")
@settings(max_examples=max(1, settings().max_examples // 10), phases=[Phase.generate])
@given(data=st.data())
def test_a_call_reaches_the_same_kernel_on_an_array_as_on_a_tensor(name, data, monkeypatch):
    """Only a Tensor can be assigned into."""
    function, strategy = CASES[name]
    arguments = data.draw(strategy)
    moving = [i for i, x in enumerate(arguments) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    arrays = [
        np.asarray(np.sin(arguments[i] + 0.3 + np.arange(arguments[i].size).reshape(arguments[i].shape)))
        for i in moving
    ]
    on = lambda wrap: (
        lambda *given: function(*(dict(enumerate(arguments)) | dict(zip(moving, map(wrap, given)))).values())
    )
    try:
        expected = on(np.asanyarray)(*arrays)
        on(Tensor)(*arrays)
    except (ValueError, IndexError, AttributeError, TypeError):  # As for a case that uses a Tensor's own methods.
        return
    calls, call, counts = [], schedule._Writer._call, []
    monkeypatch.setattr(schedule._Writer, "_call", lambda self, step: calls.append(step) or call(self, step))
    for wrap in (Tensor, lambda x: x):
        compiled = mg.compile(on(wrap), backend="llvm")
        found = compiled(*arrays)
        counts.append(len(calls) - sum(counts))
    monkeypatch.undo()
    assert_same(found, expected, rtol=1e-10)
    assert counts[1] <= counts[0], [each.instruction.function for each in calls]


@pytest.mark.parametrize(
    "call",
    [
        *(np.sum, np.mean, np.max, np.var, np.transpose, np.diff),
        lambda x: x.sum(0) + x.min(1, keepdims=True) + np.mean(x, axis=1)[:, None],
        lambda x: np.dot(x, x.T),
        lambda x: np.einsum("ij,kj->ik", x, x),
        lambda x: np.stack([x, x]) + np.stack((x, x), axis=0),
        lambda x: np.concatenate([x, x]) + np.vstack([x, x]) + np.concatenate((x, x), axis=0),
    ],
)
def test_everyday_calls_on_a_bare_array_leave_nothing_to_numpy(call):
    x = np.sin(np.arange(12.0) ** 2).reshape(3, 4)
    assert_same(in_a_kernel(call, x), call(x), rtol=1e-13)
