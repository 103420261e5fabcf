"""Eager and compiled twins stay together, whatever is done to them and whatever they compute."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from guard_bytes import guard_bytes
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from interrupts import interrupted
from numpy.testing import assert_allclose
from numpy_cases import CASES
from programs import LAYOUTS, programs

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.errors import GraphError, MinigradError
from minigrad.randomness import drawing_from

BACKENDS = pytest.mark.parametrize("backend", ["numpy", pytest.param("llvm", marks=pytest.mark.sweep)])


@pytest.fixture(autouse=True)
def _guarded():
    with guard_bytes():
        yield


def share_of_examples(backend, numpy, llvm):
    """Building kernels takes a moment, so that back end gets fewer."""
    return settings(max_examples=max(1, int(settings().max_examples * {"numpy": numpy, "llvm": llvm}[backend])))


class Twin:
    def __init__(self, backend):
        self.stream = np.random.default_rng(0)
        with drawing_from(self.stream):
            layers = [nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 2)]
        self.model = model = nn.Sequential(*layers).astype(float)
        self.optimizer = optimizer = optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        self.config = config = SimpleNamespace(options={"smoothing": 0.0}, clip=[1.0])
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "state"

        def step(x, y):
            model.zero_grad()
            loss = F.cross_entropy(model(x), y, label_smoothing=config.options["smoothing"])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), config.clip[0])
            optimizer.step()
            return loss

        self.eager, self.step = step, mg.compile(step, backend=backend) if backend else step


class Twins(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.twins, self.losses = [Twin(None), Twin(backend)], [0, 0]

    def teardown(self):
        for twin in self.twins:
            twin.folder.cleanup()

    def both(self, action):
        results = []
        for twin in self.twins:
            with drawing_from(twin.stream):
                results.append(action(twin))
        return results

    def train(self, size=4, eagerly=False):
        x, y = np.cos(np.arange(size * 3.0) + self.losses[0]).reshape(size, 3), np.arange(size) % 2
        self.losses = self.both(lambda twin: (twin.eager if eagerly else twin.step)(x, y).item())

    def change(self, action):
        self.both(action)
        self.train()

    @rule(size=st.sampled_from([4, 3]), eagerly=st.booleans())
    def step(self, size, eagerly):
        self.train(size, eagerly)

    @rule(name=st.sampled_from(["lr", "weight_decay"]), value=st.sampled_from([0.01, 0.1]))
    def change_the_optimizer(self, name, value):
        self.change(lambda twin: setattr(twin.optimizer, name, value))

    @rule(value=st.sampled_from([0.0, 0.25]))
    def change_settings(self, value):
        self.change(lambda twin: twin.config.options.update(smoothing=value))
        self.change(lambda twin: twin.config.clip.__setitem__(0, 1 - 3 * value))

    @rule(training=st.booleans())
    def switch_mode(self, training):
        self.change(lambda twin: twin.model.train(training))

    @rule(frozen=st.booleans())
    def freeze(self, frozen):
        self.change(lambda twin: setattr(twin.model[0].weight, "requires_grad", not frozen))

    @rule(position_and_layer=st.sampled_from([(2, nn.Sigmoid), (4, lambda: nn.Linear(4, 2, dtype=float))]))
    def replace_a_layer(self, position_and_layer):
        self.change(lambda twin: twin.model.__setitem__(position_and_layer[0], position_and_layer[1]()))

    @rule()
    def save(self):
        self.change(lambda twin: mg.save((twin.model.state_dict(), twin.optimizer.state_dict()), twin.path))

    @precondition(lambda self: self.twins[0].path.exists())
    @rule()
    def load(self):
        def load(twin):
            for part, state in zip((twin.model, twin.optimizer), mg.load(twin.path)):
                part.load_state_dict(state)

        self.change(load)

    @rule(line=st.integers(0, 400))
    def interrupt_a_step(self, line):
        """The compiled twin has taken the whole step or none of it. The eager one then does the same."""
        eager, compiled = self.twins
        x, y, steps = np.cos(np.arange(12.0)).reshape(4, 3), np.arange(4) % 2, compiled.optimizer.steps
        with drawing_from(compiled.stream):
            interrupted(lambda: compiled.step(x, y), line)
        if compiled.optimizer.steps > steps:
            with drawing_from(eager.stream):
                eager.step(x, y)
        compiled.stream.bit_generator.state = eager.stream.bit_generator.state

    @rule(seed=st.integers(0, 3))
    def reseed(self, seed):
        self.change(lambda twin: mg.manual_seed(seed))

    @invariant()
    def they_agree(self):
        def everything(twin):
            grads = [p.grad.numpy() for p in twin.model.parameters() if p.grad is not None]
            moments = [value for state in twin.optimizer.state for value in state.values()]
            return np.concatenate([*twin.model.state_dict().values(), *grads, *moments, twin.stream.random()], None)

        assert_allclose(*self.losses, rtol=1e-9)
        assert_allclose(*self.both(everything), rtol=1e-7, atol=1e-10)
        assert self.twins[1].step.eager_calls == 0


@pytest.mark.sweep
@BACKENDS
def test_twins_stay_together_through_every_kind_of_change(backend):
    budget = settings(share_of_examples(backend, 0.6, 0.2), stateful_step_count=10)
    run_state_machine_as_test(lambda: Twins(backend), settings=budget)


@pytest.mark.sweep
@BACKENDS
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::minigrad.errors.BroadcastWarning")
def test_every_op_and_its_gradient_match_eager_in_a_generated_expression(name, backend):
    function, strategy = CASES[name]
    around = st.sampled_from([lambda x: x * 0.5, np.sin, lambda x: abs(x) + 1, lambda x: x.T.T[...], lambda x: x])

    @settings(share_of_examples(backend, 0.2, 0.14), phases=[Phase.generate])
    @given(strategy, around, around, st.sampled_from([np.float64, np.float32]))
    def matches(arguments, before, after, dtype):
        moving = [i for i, x in enumerate(arguments) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]

        def expression(*arrays):
            leaves = [mg.Tensor(x, requires_grad=True) for x in arrays]
            out = after(function(*(dict(enumerate(arguments)) | dict(zip(moving, map(before, leaves)))).values()))
            if out.requires_grad:
                (out * np.cos(np.arange(out.size, dtype=dtype)).reshape(out.shape)).sum().backward()
            return [out.detach(), *(x.grad for x in leaves if x.grad is not None)]

        compiled = mg.compile(expression, backend=backend)
        for shift in (0.3, 0.7):  # The second call replays on values that the trace never saw.
            arrays = [
                np.asarray(
                    np.sin(arguments[i] + shift + np.arange(arguments[i].size).reshape(arguments[i].shape)), dtype
                )
                for i in moving
            ]
            try:
                expected = expression(*arrays)
            except (MinigradError, ValueError, IndexError) as error:
                with pytest.raises(type(error)):
                    compiled(*arrays)
                continue
            fallbacks = compiled.eager_calls
            for found, wanted in zip(compiled(*arrays), expected, strict=True):
                precision = 1000 * np.finfo(dtype).eps
                assert_allclose(found.numpy(), wanted.numpy(), rtol=precision, atol=precision, strict=True)
            assert compiled.eager_calls == fallbacks

    matches()


@BACKENDS
def test_a_generated_program_and_its_gradient_match_eager_in_every_layout(backend):
    @share_of_examples(backend, 2, 1.5)
    @given(programs(), st.sampled_from([np.float64, np.float32]))
    def matches(program, dtype):
        note(program.source)
        function = program.function()

        def step(x):
            x = mg.Tensor(x, requires_grad=True)
            out = function(x)
            (out * np.cos(np.arange(out.size, dtype=dtype))).sum().backward()
            return out, x.grad

        compiled = mg.compile(step, backend=backend)
        for shift, layout in enumerate([program.layout, *LAYOUTS]):
            x = program._replace(layout=layout).input(dtype, shift)
            try:
                expected = step(x)
            except GraphError:
                with pytest.raises(GraphError):
                    compiled(x)
                continue
            eager_calls, precision = compiled.eager_calls, 2000 * np.finfo(dtype).eps
            # In float32, rounding can change the order that np.sort finds, and so where the gradient goes.
            for found, wanted in list(zip(compiled(x), expected))[
                : 1 if "sort" in program.source and dtype == np.float32 else 2
            ]:
                assert_allclose(
                    found.numpy(), wanted.numpy(), precision, precision * abs(wanted.numpy()).max(), strict=True
                )
            assert compiled.eager_calls == eager_calls

    matches()
