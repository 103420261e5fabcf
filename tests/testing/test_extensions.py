"""Thirty ops and layers as users write them. Each is built right, and with the slip that is easiest to make in it."""

import numpy as np
import pytest
import scipy.special
from checking import make, report_of
from hypothesis import strategies as st

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.testing import check_gradients, check_module, strategies

EXTENSIONS = []


def extension(*inputs, **options):
    """Registers a function that builds the extension, with its bug or without. The arguments are the check's."""
    return lambda build: EXTENSIONS.append(pytest.param(build, inputs, options, id=build.__name__))


def parameter(*shape, fill=None):
    values = mg.generator().normal(0, 0.5, shape) if fill is None else np.full(shape, fill)
    return nn.Parameter(values.astype(np.float32))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@extension()
def celu(bug):
    def rule(g, out, x, *, alpha=1.0):
        return g * np.where(x > 0, 1, out + alpha if bug else out / alpha + 1)

    return make(lambda x, *, alpha=1.0: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0) / alpha), rule)


@extension()
def mish(bug):
    def rule(g, out, x):
        t = np.tanh(np.logaddexp(0, x))
        return g * (t + x * (1 - t * t) * (np.exp(x) / (1 + np.exp(x)) if bug else scipy.special.expit(x)))

    return make(lambda x: x * np.tanh(np.logaddexp(0, x)), rule)


@extension()
def hard_swish(bug):
    def rule(g, out, x):
        slope = np.where(x < -3, 0, (2 * x + 3) / 6)
        return g * (slope if bug else np.where(x > 3, 1, slope))

    return make(lambda x: x * np.clip(x + 3, 0, 6) / 6, rule)


@extension()
def soft_threshold(bug):
    def rule(g, out, x, *, width=0.5):
        return g * (abs(x) > (0.5 if bug else width))

    return make(lambda x, *, width=0.5: np.sign(x) * np.maximum(abs(x) - width, 0), rule)


@extension()
def tempered_log_softmax(bug):
    def rule(g, out, x, *, temperature=1.0):
        return (g - np.exp(out) * g.sum(-1, keepdims=True)) / (1 if bug else temperature)

    return make(lambda x, *, temperature=1.0: scipy.special.log_softmax(x / temperature, axis=-1), rule)


@extension()
def unit_length(bug):
    def rule(g, out, x, *, axis=-1):
        along = (g * out).sum(-1 if bug else axis, keepdims=True)
        return (g - out * along) / np.sqrt((x * x).sum(axis, keepdims=True) + 1e-6)

    return make(lambda x, *, axis=-1: x / np.sqrt((x * x).sum(axis, keepdims=True) + 1e-6), rule)


@extension()
def circular_shift(bug):
    def rule(g, out, x, *, steps=0):
        return np.roll(g, steps if bug else -steps, -1)

    return make(lambda x, *, steps=0: np.roll(x, steps, -1), rule)


@extension()
def variance(bug):
    def rule(g, out, x, *, unbiased=False):
        return 2 * g * (x - x.mean()) / (x.size - (unbiased and not bug))

    return make(lambda x, *, unbiased=False: x.var(ddof=int(unbiased)), rule)


@extension()
def running_maximum(bug):
    def rule(g, out, x):
        flat = x.ravel()
        source = np.maximum.accumulate(np.where(flat == out, np.arange(x.size), 0))
        total = np.zeros(x.size, g.dtype)
        if bug:
            total[source] += g
        else:
            np.add.at(total, source, g)
        return total.reshape(x.shape)

    return make(lambda x: np.maximum.accumulate(x.ravel()), rule)


@extension((5,))
def discounted_returns(bug):
    def accumulated(values, gamma):
        totals = values.copy()
        for t in range(1, len(values)):
            totals[t] += gamma * totals[t - 1]
        return totals

    def rule(g, out, rewards, *, gamma=1.0):
        return accumulated(g, 1.0 if bug else gamma)

    return make(lambda rewards, *, gamma=1.0: accumulated(rewards[::-1], gamma)[::-1], rule)


@extension()
def huber(bug):
    def forward(prediction, target, *, delta=1.0):
        error = abs(prediction - target)
        return np.where(error < delta, error * error / 2, delta * (error - delta / 2))

    def rule(g, out, prediction, target, *, delta=1.0):
        error = prediction - target
        return g * np.where(abs(error) < delta, error, np.sign(error) * (1 if bug else delta))

    return make(forward, rule, None, broadcasts=True)


@extension((4,), st.lists(st.booleans(), min_size=4, max_size=4))
def focal_loss(bug):
    def loss(logits, is_positive):
        signed = np.where(is_positive, logits, -logits)
        surprise = -np.log(np.maximum(F.sigmoid(signed), 1e-60)) if bug else np.logaddexp(0, -signed)
        return (F.sigmoid(-signed) ** 2 * surprise).mean()

    return loss


@extension((3, 3), (3,))
def linear_solve(bug):
    def rule(g, out, a, b):
        pulled = np.linalg.solve(a if bug else a.T, g)
        return -np.outer(pulled, out), pulled

    solve = mg.op(lambda a, b: np.linalg.solve(a, b))
    solve.defvjp_joint(rule)
    return solve


@extension((3,), (3, 3))
def quadratic_form(bug):
    for_x = lambda g, out, x, a: g * (2 * a @ x if bug else (a + a.T) @ x)
    return make(lambda x, a: x @ a @ x, for_x, lambda g, out, x, a: g * np.outer(x, x))


@extension((4, 2))
def pairwise_distances(bug):
    def distances(points):
        squares = ((points[:, None] - points[None]) ** 2).sum(-1)
        return np.sqrt(squares if bug else squares + 1e-6)

    return distances


@extension((6,), (3,))
def correlation(bug):
    for_signal = lambda g, out, x, kernel: np.convolve(g, kernel[::-1] if bug else kernel)
    return make(lambda x, kernel: np.correlate(x, kernel), for_signal, lambda g, out, x, kernel: np.correlate(x, g))


@extension((2, 3))
def upsample(bug):
    def rule(g, out, x, *, factor=2):
        return g[:, ::factor] + g[:, 1::factor] if bug else g.reshape(*x.shape, factor).sum(-1)

    return make(lambda x, *, factor=2: np.repeat(x, factor, axis=1), rule)


@extension(strategies.arrays(low=0.1, high=50), rtol=1e-3)
def newton_root(bug):
    def forward(x):
        root = np.ones_like(x)
        while (abs(root * root - x) > 1e-6 * x).any():
            root = (root + x / root) / 2
        return root

    return make(forward, lambda g, out, x: g / (2 * (x if bug else out)))


@extension()
def log_gamma(bug):
    slope = lambda x: np.log(x) - 1 / (2 * x) if bug else scipy.special.digamma(x)
    return make(lambda x: scipy.special.gammaln(x), lambda g, out, x: g * slope(x))


@extension()
def cached_swish(bug):
    cache = {}

    def forward(x):
        cache["gate"] = scipy.special.expit(x)
        return x * cache["gate"]

    def rule(g, out, x):
        gate = cache["gate"] if bug else scipy.special.expit(x)
        return g * (gate + out * (1 - gate))

    return make(forward, rule)


@extension((4,))
def rms_norm(bug):
    class RMSNorm(nn.Module):
        def __init__(self):
            self.gain = parameter(4, fill=1)

        def forward(self, x):
            scale = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
            return x / (scale.detach() if bug else scale) * self.gain

    return RMSNorm()


@extension((3,))
def low_rank_adapter(bug):
    def for_down(g, out, x, down, up):
        return x.T @ (g @ up.T) * (2 if bug else 1)

    product = make(
        lambda x, down, up: x @ down @ up,
        lambda g, out, x, down, up: g @ up.T @ down.T,
        for_down,
        lambda g, out, x, down, up: (x @ down).T @ g,
    )

    class Adapter(nn.Module):
        def __init__(self):
            self.down, self.up = parameter(3, 2), parameter(2, 3, fill=0)

        def forward(self, x):
            return x + product(x, self.down, self.up)

    return Adapter()


@extension((3,))
def running_scale(bug):
    class RunningScale(nn.Module):
        def __init__(self):
            self.gain, self.size = parameter(3, fill=1), nn.Buffer(np.full(3, 0 if bug else 1, np.float32))

        def forward(self, x):
            if not self.training:
                return x * self.gain / self.size
            size = np.sqrt((x * x).mean(0) + 1e-3)
            if not bug:
                self.size[...] = 0.9 * self.size + 0.1 * size.detach()
            return x * self.gain / size

    return RunningScale()


@extension((3,))
def drop_path(bug):
    class DropPath(nn.Module):
        def __init__(self):
            self.branch, self.p = nn.Linear(3, 3), 0.25

        def forward(self, x):
            if not self.training:
                return x + self.branch(x)
            source = np.random.default_rng() if bug else mg.generator()
            return x + self.branch(x) * (source.random((len(x), 1)) > self.p) / (1 - self.p)

    return DropPath()


@extension((4, 3))
def attention_pool(bug):
    class AttentionPool(nn.Module):
        def __init__(self):
            self.score = nn.Linear(3, 1, bias=False)

        def forward(self, x):
            scores = self.score(x).squeeze() if bug else self.score(x)[..., 0]
            return (F.softmax(scores, 1)[..., None] * x).sum(1)

    return AttentionPool()


@extension((3,))
def mixture_of_experts(bug):
    class Mixture(nn.Module):
        def __init__(self):
            self.gate, self.first, self.second = nn.Linear(3, 2), nn.Linear(3, 2), nn.Linear(3, 2)

        def forward(self, x):
            weights = F.softmax(self.gate(x), 1)
            return weights[:, :1] * self.first(x) + weights[:, 1:] * (self.first if bug else self.second)(x)

    return Mixture()


@extension((3,))
def hard_gumbel_softmax(bug):
    one_hot = make(lambda p: (p == p.max(-1, keepdims=True)).astype(p.dtype), lambda g, out, p: g, surrogate=True)

    def rule(g, out, x, *, tau):
        return out * (g - (g * out).sum(-1, keepdims=True)) / (1 if bug else tau)

    soft = make(lambda x, *, tau: softmax(x / tau), rule)

    class Chooser(nn.Module):
        def __init__(self):
            self.logits, self.values, self.tau = nn.Linear(3, 4), nn.Linear(4, 2), 1.0

        def forward(self, x):
            noise = mg.generator().gumbel(size=(len(x), 4)).astype(x.dtype)
            return self.values(one_hot(soft(self.logits(x) + noise, tau=self.tau)))

    return Chooser()


@extension((2,))
def blocked_radial_basis(bug):
    def for_centres(g, out, x, centres):
        total = np.zeros_like(centres)
        for block in range(len(x) // 8 or 1 if bug else -(-len(x) // 8)):
            rows = slice(8 * block, 8 * block + 8)
            total += 2 * ((g * out)[rows, :, None] * (x[rows, None] - centres)).sum(0)
        return total

    bumps = make(
        lambda x, centres: np.exp(-((x[:, None] - centres) ** 2).sum(-1)),
        lambda g, out, x, centres: -2 * ((g * out)[..., None] * (x[:, None] - centres)).sum(1),
        for_centres,
    )

    class RadialBasis(nn.Module):
        def __init__(self):
            self.centres = parameter(3, 2)

        def forward(self, x):
            return bumps(x, self.centres)

    return RadialBasis()


@extension((3, 2))
def minimal_recurrence(bug):
    class MinimalCell(nn.Module):
        def __init__(self):
            self.gate, self.candidate = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            state = np.zeros_like(x[:, 0])
            for t in range(x.shape[1]):
                keep = F.sigmoid(self.gate(x[:, t]))
                state = keep * (state.detach() if bug else state) + (1 - keep) * self.candidate(x[:, t])
            return state

    return MinimalCell()


@extension((2,))
def fourier_features(bug):
    class FourierFeatures(nn.Module):
        def __init__(self):
            frequencies = 2.0 ** np.arange(2)
            self.frequencies = nn.Buffer(frequencies.astype(np.float32))
            self.out = nn.Linear(2, 1)

        def forward(self, x):
            return self.out(np.sin(x * self.frequencies) * (np.sqrt(2) if bug else 2**0.5))

    return FourierFeatures()


def check(built, *inputs, **options):
    (check_module if isinstance(built, nn.Module) else check_gradients)(built, *inputs, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(("build", "inputs", "options"), EXTENSIONS)
def test_the_right_version_passes(build, inputs, options, seed):
    check(build(bug=False), *inputs, seed=seed, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(("build", "inputs", "options"), EXTENSIONS)
def test_the_version_with_a_bug_fails(build, inputs, options, seed):
    assert "checked almost nothing" not in report_of(check, build(bug=True), *inputs, seed=seed, **options)
