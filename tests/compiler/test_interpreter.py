"""What minigrad assumes of CPython's and NumPy's insides holds here, and where it does not, the result is safe."""

import contextvars
import dis
import importlib.metadata
import sys
import threading
import types

import numpy as np
import pytest
from test_guards import CHANGES, Plain

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.compiler import compiled
from minigrad.compiler.capture import bytecode, guards, hooks
from minigrad.errors import CompileError, GraphError

# Ways in which a later Python could write the same code.
REWRITES = {
    "every instruction is new": lambda each: each._replace(opname=f"NEW_{each.opname}"),
    "loads are new": lambda each: each._replace(opname="NEW") if each.opname.endswith(("GLOBAL", "DEREF")) else each,
    "lookups are new": lambda each: each._replace(opname="NEW") if each.opname.endswith(("ATTR", "METHOD")) else each,
    "no argument is decoded": lambda each: each._replace(opname="NEW", argval=each.arg),
}


@pytest.fixture(params=REWRITES)
def unknown_bytecode(request, monkeypatch):
    decode = dis.get_instructions
    monkeypatch.setattr(dis, "get_instructions", lambda code: map(REWRITES[request.param], decode(code)))
    bytecode.references.cache_clear()
    yield
    bytecode.references.cache_clear()


def test_a_closure_follows_training():
    model = nn.Linear(1, 1)
    forward, x = mg.compile(lambda x: model(x)), np.ones((1, 1), np.float32)
    before = forward(x).item()
    mg.fit(model, x, [5.0], loss=nn.MSELoss(), optimizer=optim.SGD(model.parameters(), 0.1), epochs=3)
    assert forward(x).item() == pytest.approx(model(x).item()) != before


def test_with_unknown_bytecode_a_change_is_followed_or_refused(unknown_bytecode, monkeypatch):
    followed = 0
    for name, (make, read, change) in CHANGES.items():
        monkeypatch.setattr("test_guards.K", 2.0)
        thing = make()
        scaled = mg.compile(lambda x: x * read(thing), backend="numpy")  # noqa: B023
        try:
            assert scaled(np.ones(1)).item() == 2
        except CompileError:
            continue
        change(thing)
        assert scaled(np.ones(1)).item() == 3, name
        followed += 1
    assert followed > len(CHANGES) / 2


def imports_inside(x):
    import random

    return x * random.random()


@pytest.mark.parametrize(
    "function", [imports_inside, lambda x: x * (type(x) is np.ndarray), lambda x: np.random.rand()]
)
def test_with_unknown_bytecode_what_was_refused_still_is(unknown_bytecode, function):
    with pytest.raises(CompileError):
        mg.compile(function, backend="numpy")(np.ones(1))


def test_this_pythons_bytecode_is_known_well_enough_to_narrow_the_guards():
    def reads(x):
        return lambda: (config.inner.k, x.random, np.linalg.solve(x, x))

    config = None
    found = {reference for reference in bytecode.references(reads.__code__) if reference.name != "x"}
    assert found == {("closure", "config", ("inner", "k")), ("global", "np", ("linalg", "solve"))}


def test_a_closure_variable_that_has_no_value_yet_is_guarded():
    def scaled(x):
        try:
            return x * k
        except NameError:
            return x

    def sets(x):
        nonlocal k
        k = 5

    with pytest.raises(CompileError, match="changes k"):
        mg.compile(sets)(np.ones(1))
    compiled = mg.compile(scaled, backend="numpy")
    assert compiled(np.ones(1)) == 1
    k = 3
    assert compiled(np.ones(1)) == 3


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports came with Python 3.15.")
def test_lazy_imports_compile():
    source = "lazy import numpy as np\nlazy from math import pi\nf = lambda x: np.sin(x) * pi"
    exec(source, scope := {"__name__": "user"})
    compiled = mg.compile(scope["f"], backend="numpy")
    assert [compiled(np.ones(1)).item() for _ in range(2)] == [np.sin(1) * np.pi] * 2
    assert (compiled.traces, compiled.eager_calls) == (1, 0)


def test_type_flags_tell_classes_written_in_python_from_compiled_ones():
    assert all(map(guards.is_in_python, [Plain, Tensor, type("Made", (), {"__slots__": ("a",)})]))
    compiled_ones = [int, object, np.ndarray, np.random.Generator, types.SimpleNamespace, type(threading.Lock())]
    assert not any(map(guards.is_in_python, compiled_ones))


def test_a_hook_is_told_the_frame_that_made_the_lookup(monkeypatch):
    callers, thing = [], Plain()
    monkeypatch.setattr(Plain, "__getattribute__", hooks._lookup_hook(Plain, hooks.ABSENT), raising=False)
    token = hooks.listener.set(types.SimpleNamespace(on_lookup=lambda instance, name, caller: callers.append(caller)))
    try:
        assert thing.k == 2
    finally:
        hooks.listener.reset(token)
    assert callers == [sys._getframe()]


def test_an_assignment_that_is_not_recognised_counts_as_a_shuffle(monkeypatch):
    t = Tensor(np.eye(2))
    t[0] = t[1]
    monkeypatch.setattr(dis, "opname", ["NEW"] * len(dis.opname))
    with pytest.raises(GraphError, match="shuffle"):
        t[0] = t[1]


def test_numpys_error_settings_are_found():
    before = compiled._error_settings()
    assert compiled._error_settings() is before
    with np.errstate(under="raise"):
        assert compiled._error_settings() is not before


def test_error_settings_that_are_not_found_are_read_on_each_call(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(contextvars, "copy_context", dict)
        reader = compiled._error_settings_reader()
    monkeypatch.setattr(compiled, "_error_settings", reader)
    inverse = mg.compile(lambda x: 1 / x)
    inverse(np.ones(1))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        inverse(np.zeros(1))


def test_a_supported_llvmlite_gives_kernels():
    """Otherwise a fault in loading them would only make the kernels' tests skip."""
    pytest.importorskip("llvmlite")
    version = tuple(map(int, importlib.metadata.version("llvmlite").split(".")[:2]))
    assert compiled.has_kernels() == ((0, 45) <= version < (0, 51))
