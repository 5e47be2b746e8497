"""Values and reductions at their edges: NaN, infinity, no pair, many values, and bad options."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from support.kernel_files import POINTS, ROWS, arguments, compute, refusal

PLAIN = "real term(const real *item, long j) { return item[0]; }"
OUT = "void term(const real *item, long j, real *out) { out[0] = out[1] = item[0]; }"
INF, NAN = np.inf, np.nan
ARITHMETIC = [[], ["--fast-math", "--precision=f32"], ["--reproducible"]]
each_arithmetic = pytest.mark.parametrize("options", ARITHMETIC, ids=["plain", "fast", "exact"])


def reduce(run, terms, *options, **others):
    """The terms are made in the kernel, since a table may not hold NaN or infinity."""
    terms = np.array(terms)
    codes = np.select([np.isnan(terms), terms == INF, terms == -INF], [1, 2, 3], 0)
    source = """real term(const real *item, const real *target) {
        real code = CODES(TARGET_INDEX, ITEM_INDEX);
        return code == 1 ? NAN : code == 2 ? INFINITY : code == 3 ? -INFINITY : target[ITEM_INDEX];
    }"""
    np.save(run.folder / "codes.npy", codes)
    tables = {"rows": np.zeros(terms.shape[1]), "targets": np.where(codes, 0, terms)}
    return compute(run, source, "--array=CODES=codes.npy", *options, **tables, **others)


@each_arithmetic
def test_nan_comes_first_and_no_pair_has_no_row(run_once, options):
    terms = [[3, NAN, 1, NAN], [INF, 2, INF, INF], [0.0, -0.0, -INF, 0.0], [INF] * 4]
    found = reduce(run_once, terms, "--reduce=smallest:3", "--indices=rows.csv", *options)
    np.testing.assert_array_equal(found, [[NAN, NAN, 1], [2, INF, INF], [-INF, 0, 0], [INF] * 3])
    assert (run_once.folder / "rows.csv").read_text() == "1,3,2\n1,-1,-1\n2,0,1\n-1,-1,-1\n"
    assert "2 of the outputs are NaN" in run_once.jobs[-1].stderr
    found = reduce(run_once, -np.array(terms), "--reduce=max", *options)
    np.testing.assert_array_equal(found, [NAN, -2, INF, -INF])


@each_arithmetic
def test_logsumexp_of_extreme_terms(run_once, options):
    terms = np.random.default_rng(0).integers(-40, 40, (9, 600)) / 4
    terms += np.array([1e5, -1e5, 0, 0, 0, 0, 0, 0, 0])[:, None]
    terms[2], terms[3], terms[4] = -INF, np.linspace(-1e5, 1e5, 600).round(), -3e38
    terms[5, 550], terms[6, [3, 590]], terms[7, :-1], terms[8, ::2] = NAN, INF, -INF, -1e5
    found = reduce(run_once, terms, "--reduce=logsumexp", *options)
    tolerance = 2e-7 if "--fast-math" in options else 1e-15
    np.testing.assert_allclose(found, logsumexp(terms, 1), rtol=tolerance)


def test_a_reproducible_softmax_keeps_small_weights(run_once):
    source = """void term(const real *item, long j, real *out) {
        out[0] = item[0], out[1] = item[1], out[2] = 0;
    }"""
    rows = np.column_stack([np.r_[0, np.full(99_999, -30.0)], np.r_[0, np.ones(99_999)]])
    options = ["--outputs=1", "--values=3", "--reduce=softmax", "--reproducible"]
    found = compute(run_once, source, *options, rows=rows)
    np.testing.assert_allclose(found, [[softmax(rows[:, 0]) @ rows[:, 1], 0]], rtol=1e-9)


@pytest.mark.parametrize("precision,tolerance", [("f32", 1e-6), ("f64", 1e-14)])
def test_a_reproducible_softmax_is_blind_to_values_without_weight(run_once, precision, tolerance):
    source = """void term(const real *item, const real *target, real *out) {
        out[0] = item[0] + target[0], out[1] = item[1], out[2] = item[1] * 1e-30;
    }"""
    rows, shifts = (
        np.array([[0, 1], [1, 2], [-1024, 2.0**100], [0.5, -3]]),
        np.array([0, 1e5, 2.0**99]),
    )
    options = ["--values=3", "--reduce=softmax", "--reproducible", "--precision", precision]
    found = compute(run_once, source, *options, rows=rows, targets=shifts)
    expected = softmax(rows[:, 0] + shifts[:, None], 1) @ rows[:, 1]
    np.testing.assert_allclose(found, np.outer(expected, [1, 1e-30]), rtol=tolerance)


@pytest.mark.parametrize("how", ["sum", "min", "softmax"])
@pytest.mark.parametrize("columns", [40, 1024, 16384])
def test_many_values_and_wide_rows(run_once, how, columns):
    rows, values = np.random.default_rng(1).normal(size=(75, columns)), min(columns, 1024)
    source = """void term(const real *item, const real *target, real *out) {
        for (int c = 0; c < V; c++) out[c] = item[M - 1 - c] * target[c];
    }"""
    options = [f"--values={values}", f"--param=V={values}", f"--reduce={how}"]
    found = compute(run_once, source, *options, rows=rows, targets=rows[:11])
    terms = rows[None, :, ::-1][..., :values] * rows[:11, None, :values]
    mean = np.einsum("ti,tiv->tv", softmax(terms[..., 0], 1), terms[..., 1:])
    expected = {"sum": terms.sum(1), "min": terms.min(1), "softmax": mean}[how]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_files_own_infinity_and_exp_stay_its_own(run_once):
    source = """#undef INFINITY
    #define INFINITY 5
    real exp(real x) { return x + INFINITY; }
    real term(const real *item, long j) { return exp(item[0]); }"""
    options = {"rows": [1.0, 2.0, 3.0]}
    found = compute(run_once, source, "--outputs=1", "--reduce=smallest:2", **options)
    assert found.tolist() == [[6, 7]]
    found = compute(
        run_once, source, "--outputs=1", "--reduce=logsumexp", "--reproducible", **options
    )
    np.testing.assert_allclose(found, [logsumexp([6, 7, 8])])


def test_out_may_be_added_to_where_it_starts_at_zero_or_has_been_set(run_once):
    source = (
        "void term(const real *x, long j, real *out) { out[0] = 0, out[0] += x[0], out[1] += 4; }"
    )
    found = compute(run_once, source, "--outputs=1", "--values=2", "--reduce=softmax", rows=[1, 2])
    assert found.tolist() == [[pytest.approx(4)]]


def test_the_most_terms_that_can_be_kept(run_once):
    options = ["--outputs=40", "--reduce=largest:1024", "--indices=rows.npy"]
    found = compute(run_once, PLAIN, *options, ranks=2, devices="cpu:1,cpu:2")
    rows = np.argsort(-ROWS[:, 0], kind="stable")[:1024]
    assert (np.load(run_once.folder / "rows.npy") == rows).all() and (found == ROWS[rows, 0]).all()


@pytest.mark.parametrize("precision,kind", [("f32", "c8"), ("f64", "c16")])
def test_complex_results_read_back(run_once, precision, kind):
    source = """void term(const real *item, long j, real *out) {
        out[0] = j, out[1] = -0.5, out[2] = 0.25, out[3] = j;
    }"""
    options = ["--outputs=2", "--values=4", "--complex", "--precision", precision]
    found = compute(run_once, source, *options, rows=np.zeros(2))
    assert found.dtype == kind and found.tolist() == [[-1j, 0.5], [2 - 1j, 0.5 + 2j]]
    words = arguments(run_once, source, *options, rows=np.zeros(2))
    run_once(*[word.replace("out.npy", "out.csv") for word in words])
    assert (np.loadtxt(run_once.folder / "out.csv", complex, delimiter=",") == found).all()


@pytest.mark.parametrize(
    "source,options,words",
    [
        (PLAIN, "--values 2", "this must be void term(const real *item, long j, real *out)"),
        (OUT, "", "real term(const real *item, long j); to fill out, give --values V"),
        (OUT.replace("void", "real"), "--values 2", "this must be void term("),
        (OUT.replace("real *out", "const real *out"), "--values 2", "this must be void term("),
        (PLAIN.replace("real term", "void term"), "", "this must be real term("),
        (OUT, "--values 1", "own.c:1: this uses out[1], but --values is 1"),
        (OUT.replace("out[1]", "out[j]"), "--values 2", "term uses out[2], but --values is 2"),
        (OUT.replace("= out[1] =", "+="), "--values 2 --reduce min", "set it to 0 first"),
        (OUT, "--values 1025", "--values must be from 1 to 1024"),
        (OUT, "--values 3 --complex", "--values must be even"),
        (OUT, "--complex --reduce min", "--complex goes with"),
        (OUT, "--values 2 --reduce smallest:2", "cannot go with --values"),
        (PLAIN, "--reduce softmax", "needs --values V of 2 or more"),
        (PLAIN, "--reduce smallest:0", "from 1 to 1024"),
        (PLAIN, "--reduce largest:1025", "from 1 to 1024"),
        (PLAIN, "--reduce smallest:302", "keeps more terms than the 301 items"),
        (PLAIN, "--reduce smallest", "smallest:K"),
        (PLAIN, "--indices rows.npy", "--indices needs a reduction that keeps some terms"),
        (PLAIN, "--reduce min --indices ./out.npy", "name the same file"),
        (PLAIN, "--reduce min --indices in.npy", "it is an input"),
        ("void scatter(const real *item, Sums sums) {}", "--reduce max", "write real term("),
    ],
)
def test_options_that_do_not_fit_are_refused(run_once, source, options, words):
    assert words in refusal(run_once, source, "--outputs=3", *options.split(), rows=POINTS)
