"""Values against SciPy's own, in the tails too, and slopes there against closed forms."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from checking import leaf
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.errors import DataError, GraphError, UnsupportedError
from minigrad.scipy import linalg, special, stats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
POINTS = np.array([-1e150, -1e5, -40, -1, 0, 1e-300, 1e-9, 0.3, 1 - 1e-12, 1, 2, 7, 40, 800, 1e8, 1e150, np.nan])
SHAPES = [1e-3, 0.5, 1, 2, 30, 1e4, 0, -1]
RNG = np.random.default_rng(0)


def assert_as_scipys(ours, theirs, *args, rtol=1e-10, atol=0, **options):
    """On arrays, and on Tensors that are being recorded."""
    expected = theirs(*args, **options)
    for given in (args, [leaf(x) if isinstance(x, np.ndarray) else x for x in args]):
        assert_allclose(mg.ops.plain(ours(*given, **options)), expected, rtol, atol, strict=True)


@pytest.mark.parametrize(("name", "count"), [("norm", 0), ("t", 1), ("gamma", 1), ("chi2", 1), ("beta", 2)])
def test_densities(name, count):
    ours, theirs = getattr(stats, name), getattr(scipy.stats, name)
    for shapes, (loc, scale) in itertools.product(
        itertools.product(SHAPES, repeat=count), [(0, 1), (-1, 2.5), (0, -1)]
    ):
        assert_as_scipys(ours.logpdf, theirs.logpdf, POINTS, *shapes, loc, scale, atol=1e-11)
        frozen = theirs(*shapes, loc=loc, scale=scale)
        assert_as_scipys(
            ours(*shapes, loc=loc, scale=scale).pdf, lambda x, f=frozen: np.exp(f.logpdf(x)), POINTS, rtol=1e-9
        )
    assert ours.pdf(0.5, *[2] * count) == pytest.approx(theirs.pdf(0.5, *[2] * count))
    assert ours.logpdf(np.float32([0.5]), *[2] * count).dtype == np.float32


def test_students_t_tends_to_the_normal():
    for df in (1e9, 1e15, np.inf):
        assert_as_scipys(stats.t.logpdf, scipy.stats.t.logpdf, np.array([0, 1.5, 30]), df)


@pytest.mark.parametrize("name", ["cdf", "sf", "logcdf", "logsf"])
def test_the_normals_tails(name):
    x = np.array([-np.inf, np.inf, *POINTS])
    for scale in (0.5, -1):
        assert_as_scipys(getattr(stats.norm, name), getattr(scipy.stats.norm, name), x, 1, scale)


def test_poisson():
    for mu, name in itertools.product([0, 1e-9, 3, 1e6, -1], ["logpmf", "pmf"]):
        assert_as_scipys(getattr(stats.poisson, name), getattr(scipy.stats.poisson, name), POINTS[1:-2], mu, 1)
    assert stats.poisson.pmf(2.5, 3) == 0


@pytest.mark.parametrize(
    ("x", "mean", "cov"),
    [
        ((3,), (3,), (3, 3)),
        ((2, 4, 3), (3,), (3, 3)),
        ((1, 3), None, (3, 3)),
        ((5,), (), ()),
        ((4, 2), (2,), (2,)),
        ((), None, ()),
    ],
)
def test_multivariate_normal(x, mean, cov):
    root = RNG.normal(size=cov)
    cov = np.asarray(root @ root.T + np.eye(len(root)) if len(cov) == 2 else root**2)
    args = 30 * RNG.normal(size=x), None if mean is None else RNG.normal(size=mean), cov
    assert_as_scipys(stats.multivariate_normal.logpdf, scipy.stats.multivariate_normal.logpdf, *args)


def test_points_outside_the_support_and_infinite_bounds_add_nothing_to_a_gradient():
    x = np.array([-1, 0.5, 7])
    for density in (
        lambda x, a: stats.beta.pdf(x, a, 2),
        lambda x, a: stats.gamma.pdf(np.minimum(x, 0.5) * (x < 2) - (x > 2), a),
    ):
        assert_allclose(mg.grad(lambda a, f=density: f(x, a).sum())(3.0), mg.grad(density, 1)(np.array(0.5), 3.0))
    between = lambda scale: np.diff(stats.norm.cdf(np.array([-np.inf, 1, np.inf]), 0, scale))[0]
    assert_allclose(mg.grad(between)(2.0), -scipy.stats.norm.pdf(0.5) / 4)
    assert mg.grad(lambda mu: stats.poisson.logpmf(0, mu))(0.0) == -1


@pytest.mark.parametrize(
    ("f", "x", "slope", "bend"),
    [
        (scipy.special.log_ndtr, -1e3, 1e3 + 1e-3, -1 + 1e-6),
        (scipy.special.log_ndtr, -1e9, 1e9, -1),
        (scipy.special.log_ndtr, 30.0, scipy.stats.norm.pdf(30), -30 * scipy.stats.norm.pdf(30)),
        (scipy.special.log_ndtr, 50.0, 0, 0),
        (scipy.special.expit, 100.0, np.exp(-100), -np.exp(-100)),
        (scipy.special.gammaln, 1e12, np.log(1e12), 1e-12),
        (scipy.special.gammaln, -0.5, 2 - np.euler_gamma - 2 * np.log(2), np.pi**2 / 2 + 4),
        (scipy.special.j1, 0.0, 0.5, 0),
        (scipy.special.i0, 0.0, 0, 0.5),
        (lambda y: scipy.special.xlogy(0, y), 0.0, 0, 0),
        (np.sinc, 0.0, 0, -(np.pi**2) / 3),
    ],
)
def test_slopes_where_the_plain_formula_fails(f, x, slope, bend):
    assert_allclose([mg.grad(f)(x), mg.hessian(f)(x)], [slope, bend], rtol=1e-9)


def test_the_bend_of_log_ndtr_is_the_same_on_both_sides_of_its_change_of_formula():
    bend = mg.hessian(scipy.special.log_ndtr)
    assert_allclose(bend(np.nextafter(-10, -11)), bend(-10.0), rtol=1e-13)
    assert_allclose(bend(np.float32(-1e4)), np.float32(-1), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "density",
    [
        lambda lib, n: lib.poisson.logpmf(n, mu=n),
        lambda lib, n: lib.gamma.logpdf(n, a=n),
        lambda lib, n: lib.chi2(n).logpdf(n),
        lambda lib, n: lib.beta.logpdf(0.5, n, n),
        lambda lib, n: lib.t.logpdf(0.5, n),
    ],
)
def test_large_parameters_keep_their_digits_in_float32(density):
    value, slope = mg.value_and_grad(lambda n: density(stats, n))(np.float32(1e5))
    assert_allclose(value, np.float32(density(scipy.stats, 1e5)), rtol=1e-6, strict=True)
    assert_allclose(slope, mg.grad(lambda n: density(stats, n))(1e5), rtol=1e-3, atol=1e-13)


@pytest.mark.parametrize(
    ("density", "good", "bad"),
    [
        (stats.gamma.logpdf, (1, 2, 0, 1), (1, -1.5, 0, 1)),
        (stats.gamma.logpdf, (1, 2, 0, 1), (-1, np.nan, 0, 1)),
        (stats.gamma.pdf, (1, 2, 0, 1), (1, 2, 0, -1)),
        (stats.chi2.logpdf, (1, 2, 0, 1), (1, -2.5, 0, 1)),
        (stats.beta.logpdf, (0.5, 2, 3, 0, 1), (7, 2, -0.5, 0, 1)),
        (stats.t.logpdf, (1, 3, 0, 1), (1, -0.5, 0, 1)),
        (stats.t.logpdf, (1, 3, 0, 1), (1, np.inf, 0, -1)),
        (stats.norm.logpdf, (1, 0, 2), (1, 0, -2)),
        (stats.norm.cdf, (1, 0, 2), (np.inf, 0, -2)),
        (stats.norm.logsf, (1, 0, 2), (1, 0, -2)),
        (lambda mu: stats.poisson.logpmf(2, mu), (3,), (-1,)),
        (lambda mu: stats.poisson.pmf(0.5, mu), (3,), (-1,)),
    ],
)
def test_where_a_density_is_nan_so_are_its_derivatives(density, good, bad):
    f, both = lambda v: density(*v), np.float32([good, bad])
    assert np.isnan(f(both[1])) and np.isnan(np.diagonal(mg.hessian(f)(both[1]))).all()
    assert np.isnan(mg.jvp(f, (both[1],), (both[0],))[1])
    for slopes in (mg.vmap(mg.grad(f)), mg.compile(mg.vmap(mg.grad(f)), backend="numpy")):
        slopes(both[[0, 0]])
        assert_allclose(slopes(both), [mg.grad(f)(both[0]), both[0] * np.nan], 1e-6, strict=True)


def test_a_nan_density_that_is_left_out_does_no_harm():
    found = mg.grad(lambda a: stats.gamma.logpdf(1, a)[0])(np.array([2, -1.5]))
    assert_allclose(found, [np.euler_gamma - 1, 0])


def test_a_grid_may_include_the_ends_of_the_support():
    grid, step = np.linspace(0, 1, 5), 1e-6
    for total in (lambda lib, p: lib.beta.pdf(grid, p, 3).sum(), lambda lib, p: lib.gamma.pdf(grid, p, 0, p).sum()):
        slope = (total(scipy.stats, 2.5 + step) - total(scipy.stats, 2.5 - step)) / (2 * step)
        assert_allclose(mg.grad(total, 1)(stats, 2.5), slope, rtol=1e-7)


@pytest.mark.parametrize("scale", [10, 50])
def test_expm_of_a_decay_chain_with_nearly_equal_rates(scale):
    a, rate = scale * np.array([[-0.3, 0], [0.3, -(0.1 + 0.2)]]), 0.3 * scale
    value, slope = mg.value_and_grad(lambda a: linalg.expm(a)[1, 0])(a)
    assert_allclose([value, slope[1, 0]], np.exp(-rate) * np.array([rate, 1]))


def test_logsumexp_has_slopes_beside_impossible_terms():
    rows = np.array([[-np.inf, -np.inf], [0, 0]])
    assert_allclose(mg.grad(lambda a: special.logsumexp(special.logsumexp(a, 1)))(rows), [[0, 0], [0.5, 0.5]])
    assert mg.grad(lambda b: special.logsumexp([0.0, 800], b=b))([1.0, 0])[1] > 1e307


def test_logsumexp():
    a = np.array([[0, -5, -6], [1e4, 1e4, 3], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [-1e4, -1e4 - 1, -np.inf]])
    for b, axis, keepdims in itertools.product([None, 2.0, np.array([1, 3, 0.5])], [1, 0, None], [False, True]):
        assert_as_scipys(special.logsumexp, scipy.special.logsumexp, a, axis, b, keepdims)
    assert_as_scipys(special.logsumexp, scipy.special.logsumexp, a[:2], 1, np.array([0, 1, 0.5]))
    assert_allclose(special.logsumexp([0.0, -50, -60]), np.exp(-50) + np.exp(-60), rtol=1e-14)
    signed = {"b": np.array([1.0, -3, 1]), "axis": 1, "return_sign": True}
    for found, expected in zip(special.logsumexp(a[:2], **signed), scipy.special.logsumexp(a[:2], **signed)):
        assert_allclose(found, expected)
    assert_allclose(special.logsumexp([1e4, 1.0], b=[0, 2]), np.log(2) + 1)
    assert_allclose(mg.grad(lambda b: special.logsumexp([2.0, 1.0], b=b))([0.0, 1.0]), [np.e, 1])


def test_polygamma():
    for n in (0, 1, 4, np.array([[0], [3]]).tolist()):
        assert_as_scipys(special.polygamma, scipy.special.polygamma, n, np.array([-2.5, 1e-8, 1, 1e9]))
    with pytest.raises(DataError, match="whole number"):
        special.polygamma(0.5, 1.0)


def test_linear_algebra():
    a, b = RNG.normal(size=(4, 4)) + 4 * np.eye(4), RNG.normal(size=(4, 2))
    for trans, lower, unit in itertools.product([0, "T", 2], [False, True], [False, True]):
        assert_as_scipys(linalg.solve_triangular, scipy.linalg.solve_triangular, a, b, trans, lower, unit)
        assert_as_scipys(linalg.cho_solve, scipy.linalg.cho_solve, (a, lower), b[:, 0].copy())
    with_ones = lambda a: linalg.solve_triangular(a, b, unit_diagonal=True).sum()
    assert not np.tril(mg.grad(with_ones)(a)).any()
    assert_as_scipys(linalg.expm, scipy.linalg.expm, np.stack([a, -30 * a]))
    stacks = linalg.solve_triangular(np.stack([a, 2 * a]), b[:, 0])
    assert_allclose(stacks, scipy.linalg.solve_triangular(a, b[:, 0]) / [[1], [2]])
    for size in (1e-30, 1e30):
        found = mg.vjp(linalg.expm, a)[1](size * a)[0]
        assert_allclose(found, size * scipy.linalg.expm_frechet(a.T, a)[1])
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        linalg.solve_triangular(np.triu(a, 1), b)
    with pytest.raises(DataError, match="NaN"):
        linalg.solve_triangular(a, b * np.nan)


@pytest.mark.parametrize("flags", [[False, False], [True, True], [True, False]])
def test_cho_solve_takes_a_flag_for_each_matrix_of_a_stack(flags):
    root, b = RNG.normal(size=(2, 2, 3, 3))
    a = root @ root.mT + np.eye(3)
    factors = np.stack([scipy.linalg.cho_factor(each, lower)[0] for each, lower in zip(a, flags)])
    whole = lambda c, lower: linalg.cho_solve((c, lower), b[0])
    for solve in (whole, mg.compile(whole), mg.vmap(whole)):
        assert_allclose(solve(factors, np.array(flags)), np.linalg.solve(a, b[0]))
    slope = mg.grad(lambda c, lower: whole(c, lower).sum())
    assert_allclose(slope(factors, np.array(flags)), [slope(*pair) for pair in zip(factors, flags)])
    assert_allclose(linalg.cho_solve(scipy.linalg.cho_factor(a[0]), b[0]), np.linalg.solve(a[0], b[0]))


@pytest.mark.parametrize(
    ("mistake", "rewrite"),
    [
        (scipy.stats.norm.logpdf, "minigrad.scipy.stats.norm.logpdf"),
        (scipy.special.logsumexp, "likewise special"),
        (lambda t: np.ones((3, 2)).dot(t), r"np.dot\(data, t\)"),
        (lambda t: np.array([t[0], t[1]]), r"np.stack\(\[a, b\]\)"),
    ],
)
def test_a_library_that_converts_a_tensor_gets_its_rewrite(mistake, rewrite):
    with pytest.raises(GraphError, match=rewrite):
        mistake(leaf([1, 2]))


def test_a_ufunc_with_no_rule_is_named():
    with pytest.raises(UnsupportedError, match="dawsn"):
        scipy.special.dawsn(leaf(1))


def test_scipy_is_imported_only_by_the_user_and_may_first_be_met_while_compiling():
    script = """
import sys, numpy as np, minigrad as mg
np.cbrt(mg.Tensor(8.0))
assert "scipy" not in sys.modules
from scipy.special import erf
slope = mg.compile(mg.grad(lambda x: erf(x).sum()), backend="numpy")
print(slope(np.zeros(1))[0] * np.pi**0.5, slope.eager_calls)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert list(map(float, result.stdout.split())) == pytest.approx([2, 0]), result.stderr
