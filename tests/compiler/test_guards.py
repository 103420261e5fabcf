"""Whatever a function reads and however it reads it, a change is followed or the function is refused."""

import collections
import copy
import dataclasses
import enum
import functools
import operator
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import scipy.special

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.errors import CompileError
from minigrad.ops.registry import NUMPY_FUNCTIONS

K = 2.0


class Plain:
    def __init__(self):
        self.k = 2.0

    def scaled(self, by):
        return self.k * by

    once = functools.partialmethod(scaled, 1)


class Other(Plain):
    k = property(lambda self: 3.0)


class Child(Plain):
    def scaled(self, by):
        return super().scaled(by)


@dataclasses.dataclass
class Fields:
    k: float = 2.0


class Number(float):
    pass


class Weight(nn.Parameter):
    pass


def having_k(instance):
    instance.k = 2.0
    return instance


def set_k(instance):
    instance.k = 3.0


def set_global(_):
    globals()["K"] = 3.0


def by_match(c):
    match c:
        case Fields(k=value):
            return value


def in_a_class_body(_):
    class Inner:
        k = K

    return Inner.k


def with_a_closure_in_a_class_body():
    k = 2.0

    def read():
        class Inner:
            value = k

        return Inner.value

    return read


def module(**values):
    made = types.ModuleType("settings")
    vars(made).update(values)
    return made


def with_a_module_in_its_closure():
    settings = module(k=2.0)
    return lambda: settings.k


def set_cell(value):
    return lambda function: setattr(function.__closure__[0], "cell_contents", value)


class Meta(type):
    k = property(lambda cls: K)


class MakesANumber:
    def __new__(cls):
        return K


class FromOwner:
    def __get__(self, instance, owner):
        return owner.k


def own_class():
    class Own:
        k, described = 2.0, FromOwner()

        def get(self):
            return type(self).k

        @classmethod
        def get_from_class(cls):
            return cls.k

        def __len__(self):
            return int(K)

    return Own()


call, attribute = (lambda f: f()), (lambda c: c.k)

# name: (make something, read 2 from it, change that to 3)
CHANGES = {
    "subclass of Parameter": (lambda: having_k(Weight(0.0)), attribute, set_k),
    "subclass of float": (lambda: having_k(Number(0)), attribute, set_k),
    "match": (Fields, by_match, set_k),
    "format": (Plain, lambda c: float("{0.k}".format(c)), set_k),  # noqa: UP030, UP032
    "attrgetter": (Plain, lambda c: operator.attrgetter("k")(c), set_k),
    "vars": (Plain, lambda c: vars(c)["k"], set_k),
    "copy": (lambda: copy.copy(Plain()), lambda c: copy.copy(c).k, set_k),
    "equality": (Fields, lambda c: 3 - (c == Fields()), set_k),
    "equality of namespaces": (
        lambda: types.SimpleNamespace(k=2),
        lambda c: 3 - (c == types.SimpleNamespace(k=2)),
        set_k,
    ),
    "asdict": (Fields, lambda c: dataclasses.asdict(c)["k"], set_k),
    "function attribute added later": (lambda: lambda: 0, lambda f: getattr(f, "k", 2), set_k),
    "attribute added later": (lambda: type("Empty", (), {})(), lambda c: getattr(c, "k", 2), set_k),
    "global in a class body": (object, in_a_class_body, set_global),
    "closure in a class body": (with_a_closure_in_a_class_body, call, set_cell(3.0)),
    "rebound closure that holds a module": (with_a_module_in_its_closure, call, set_cell(module(k=3.0))),
    "module passed around": (lambda: module(k=2.0), attribute, set_k),
    "module's __getattr__": (lambda: module(__getattr__=lambda name: K), attribute, set_global),
    "row of a structured array": (
        lambda: np.array([(2.0,)], [("k", float)])[0],
        lambda c: c["k"],
        lambda c: c.__setitem__("k", 3),
    ),
    "partialmethod": (Plain, lambda c: c.once(), set_k),
    "class method": (own_class, lambda c: c.get_from_class(), lambda c: set_k(type(c))),
    "descriptor that reads its class": (own_class, lambda c: c.described, lambda c: set_k(type(c))),
    "method replaced in the class": (own_class, lambda c: c.get(), lambda c: setattr(type(c), "get", lambda self: 3)),
    "super": (Child, lambda c: c.scaled(1), set_k),
    "metaclass property": (lambda: Meta("Made", (), {}), attribute, set_global),
    "__new__": (lambda: MakesANumber, call, set_global),
    "special method": (own_class, len, set_global),
    "type(self)": (own_class, lambda c: c.get(), lambda c: set_k(type(c))),
    "__class__": (own_class, lambda c: c.__class__.k, lambda c: set_k(type(c))),
    "replaced __dict__": (Plain, attribute, lambda c: setattr(c, "__dict__", {"k": 3.0})),
    "replaced __class__": (Plain, attribute, lambda c: setattr(c, "__class__", Other)),
    "method shadowed on the instance": (Plain, lambda c: c.scaled(1), lambda c: setattr(c, "scaled", lambda by: 3.0)),
    "default argument": (lambda: lambda k=2.0: k, call, lambda f: setattr(f, "__defaults__", (3.0,))),
    "keyword default": (lambda: lambda *, k=2.0: k, call, lambda f: f.__kwdefaults__.update(k=3.0)),
    "tuple of the same length": (lambda: [(1, 2.0)], lambda c: c[0][1], lambda c: c.__setitem__(0, (1, 3.0))),
    "default of a defaultdict": (
        lambda: collections.defaultdict(lambda: 2),
        lambda c: c.default_factory(),
        lambda c: setattr(c, "default_factory", lambda: 3),
    ),
    "under np.errstate": (lambda: np.errstate(all="ignore")(lambda: K), call, set_global),
    "layer added to a list": (
        lambda: having_layers(),
        lambda m: 2 + len(list(m.parameters())),
        lambda m: m.layers.append(nn.Parameter(1.0)),
    ),
}


def having_layers():
    made = nn.Module()
    made.layers = []
    return made


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, monkeypatch):
    monkeypatch.setitem(globals(), "K", 2.0)
    make, read, change = CHANGES[name]
    thing = make() if make is not object else None
    scaled = mg.compile(lambda x: x * read(thing), backend="numpy")
    assert scaled(np.ones(1)).item() == scaled(np.ones(1)).item() == 2 and (scaled.traces, scaled.eager_calls) == (1, 0)
    change(thing)
    assert scaled(np.ones(1)).item() == 3


class NoisyWeight(nn.Parameter):
    def noise(self):
        return np.random.rand()


class NoisyNumber(float):
    noise = NoisyWeight.noise


@pytest.mark.parametrize(
    ("thing", "read", "words"),
    [
        (NoisyWeight(0.0), lambda c: c.noise(), "random"),
        (NoisyNumber(0), lambda c: c.noise(), "random"),
        (np, lambda xp: xp.random.rand(), "random"),
        (Path("flag"), lambda path: path.is_file(), "is_file may have effects"),
        (Path("flag"), lambda path: (path / "inner").exists(), "may have effects"),
        (Plain(), lambda c: object.__getattribute__(c, "k"), "__getattribute__"),
        (2.0, lambda c: type(c) is float, "isinstance"),
        (functools.cache(lambda: K), call, "may have effects"),
        (collections.deque([2]), lambda c: c[0], "deque"),
    ],
)
def test_what_cannot_be_followed_is_refused(thing, read, words):
    with pytest.raises(CompileError, match=words):
        mg.compile(lambda x: x * read(thing), backend="numpy")(np.ones(1))


def test_the_text_of_a_traced_array_is_refused():
    for text in (repr, lambda x: repr(Tensor(x))):
        with pytest.raises(CompileError, match="needs the numbers"):
            mg.compile(lambda x, text=text: x * len(text(x)), backend="numpy")(np.ones(1))


class Candle(NamedTuple):
    open: float


class Mode(enum.Enum):
    A = 1
    B = 2


class Talkative(nn.Module):
    def __init__(self):
        self.path, self.log = Path("figures"), []

    def forward(self, x):
        if x.ndim > 1:
            raise ValueError(f"{type(x)} has too many axes.")
        return 2 * x.sum(keepdims=True)

    def sum(self):
        print("never called")

    __repr__ = __iter__ = sum


class Counter:
    calls = 0

    @classmethod
    def count(cls):
        cls.calls += 1
        return cls.calls


@pytest.mark.parametrize(
    ("thing", "use"),
    [
        (Candle(2.0), lambda c, x: x * c.open),
        (Mode.A, lambda mode, x: x * (2 if mode is Mode.A else 3)),
        (Mode.B, lambda mode, x: x * mode.value),
        (Talkative(), lambda model, x: model.zero_grad() or model(x)),
        (types.SimpleNamespace(k=2, out=Path("figures")), lambda c, x: x * c.k),
        (Talkative(), lambda model, x: model.eval()(x) * isinstance(model, Talkative)),
        (Weight([2.0]), lambda w, x: x * w.reshape(w.shape)),
        (np, lambda xp, x: xp.add(x, x)),
        (Fields(), lambda c, x: x * dataclasses.replace(c).k),
    ],
)
def test_what_is_harmless_compiles(thing, use):
    compiled = mg.compile(lambda x: use(thing, x), backend="numpy")
    assert [compiled(np.ones(1)).item() for _ in range(3)] == [2] * 3 and compiled.eager_calls == 0


def test_a_namespace_is_guarded_only_where_it_is_read():
    config = types.SimpleNamespace(k=2, epoch=0, rng=np.random.default_rng())
    compiled = mg.compile(lambda x: x * config.k, backend="numpy")
    for config.epoch in range(3):
        compiled(np.ones(1))
    assert compiled.traces == 1


@pytest.fixture
def erf():
    declared = mg.op(numpy=scipy.special.erf)(lambda x: scipy.special.erf(x))
    declared.defvjp(lambda g, out, x: g * np.exp(-x * x) * (2 / np.pi**0.5))
    yield declared
    del NUMPY_FUNCTIONS[scipy.special.erf]


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_an_op_that_numpy_dispatches_to_compiles_on_one_element_and_follows_a_new_rule(erf, backend):
    slope = mg.compile(mg.grad(lambda x: scipy.special.erf(x[0])), backend=backend)
    assert slope(np.zeros(1)) == pytest.approx(2 / np.pi**0.5) and slope.eager_calls == 0
    erf.defvjp(lambda g, out, x: 3 * g)
    assert slope(np.zeros(1)) == 3


def test_a_change_to_a_class_is_refused_and_put_back():
    counter = Counter()
    with pytest.raises(CompileError, match=r"changes Counter\.calls"):
        mg.compile(lambda x: x * counter.count())(np.ones(1))
    assert Counter.calls == 0


def test_a_refused_function_has_changed_nothing_and_left_no_hook():
    model, slots, before = nn.Linear(1, 1), types.SimpleNamespace(n=0), dict(vars(nn.Linear))

    def keeps(x):
        model.last, slots.n = model(x), 1

    with pytest.raises(CompileError, match="changes"):
        mg.compile(keeps)(np.ones(1))
    assert not hasattr(model, "last") and slots.n == 0 and dict(vars(nn.Linear)) == before


@pytest.mark.parametrize("make", [lambda kind: kind(), lambda kind: kind], ids=["instance", "class"])
@pytest.mark.parametrize("base", [object, nn.Module])
def test_an_assignment_that_changes_nothing_at_first_is_not_dropped(make, base):
    holder = make(type("Holder", (base,), {"is_stale": True, "__module__": __name__}))
    holder.is_stale = True

    def f(x):
        holder.is_stale = True
        return x + 1

    compiled = mg.compile(f, backend="numpy")
    with pytest.raises(CompileError, match="is_stale"):
        compiled(np.ones(1))
        holder.is_stale = False
        compiled(np.ones(1))
