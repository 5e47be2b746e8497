"""A term is computed as it is written, whichever loops hetrun puts around it."""

import shutil

import numpy as np
import pytest

from support.harness import ROOT
from support.kernel_files import EXAMPLES, POINTS, ROWS, arguments, compute, refusal

# Each output is a term that fast math gets wrong. An item is (49 k, a small fraction, a height).
GUARDS = """real term(const real *x, long j) {
    const real far = x[0] * 0x1p60, root = sqrt(x[2]), ratio = sin(x[2] - x[2]) / (x[2] - x[2]);
    switch (j % 6) {
    case 0: return root < 1 ? 1 : 0;
    case 1: return root != root;
    case 2: return x[0] - 49 * floor(x[0] / 49);
    case 3: return (far + x[1]) - far;
    case 4: return ratio == ratio ? ratio : 1;
    default: return 1 / (1 + exp(x[2] * 1e5)) + (1 / (x[1] - x[1]) > 1e30);
    }
}"""
COUNT = 200
HEIGHTS = np.where(np.arange(COUNT) % 3, ROWS[:COUNT, 0], 0.5)
GUARDED = np.column_stack([49.0 * np.arange(1, COUNT + 1), np.full(COUNT, 0.25), HEIGHTS])


@pytest.mark.parametrize("precision", ["f32", "f64"])
def test_guards_against_nan_and_rounding_hold(run_once, device, precision):
    """There are enough outputs for lanes of outputs, and some left for lanes of rows."""
    below = (HEIGHTS < 0).sum()
    expected = [((HEIGHTS >= 0) & (HEIGHTS < 1)).sum(), below, 0, 0, COUNT, below + COUNT]
    options = ["--outputs=72", f"--precision={precision}"]
    assert compute(run_once, GUARDS, *options, rows=GUARDED, **device).tolist() == expected * 12


def test_a_time_in_two_parts_keeps_its_fraction(run_once):
    random = np.random.default_rng(0)
    events = np.column_stack([np.full(70, 1.7e9), random.integers(0, 50, 70) * 1e-9])
    source = """real term(const real *a, const real *b) {
        return fabs((a[0] - b[0]) + (a[1] - b[1])) < 2.5e-9;
    }"""
    expected = (abs(events[:, None, 1] - events[None, :, 1]) < 2.5e-9).sum(1)
    assert compute(run_once, source, rows=events, targets=events).tolist() == expected.tolist()


def test_a_point_is_at_no_distance_from_itself(run_once, device):
    """A fused product would leave its rounding error in the difference."""
    source = """real term(const real *a, const real *b) {
        real square = 0;
        for (int c = 0; c < M; c++) square += pow(a[c] * 0.529 - b[c] * 0.529, 2);
        return square > 0 ? 1 / sqrt(square) : 0;
    }"""
    points = np.random.default_rng(0).random((70, 3))
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.diag([np.inf] * 70)
    found = compute(run_once, source, rows=points, targets=points, **device)
    np.testing.assert_allclose(found, (1 / (0.529 * distances)).sum(1), rtol=1e-12)


def test_infinity_is_kept_and_reported(run_once):
    source = "real term(const real *x, long j) { return 1 / sqrt(0 * x[0] + j); }"
    found = compute(run_once, source, "--outputs=2", "--precision=f32")
    assert found.tolist() == [np.inf, 1300] and "not finite" in run_once.jobs[-1].stderr
    source = "real term(const real *x, long j) { return isinf(1 / (x[0] * j)) != 0; }"
    assert compute(run_once, source, "--outputs=2", "--fast-math").tolist() == [1300, 0]


def test_fast_math_takes_an_overflow_in_a_denominator_as_zero(run_once):
    source = "real term(const real *x, long j) { return 1 / (1 + exp(x[0] * 200)); }"
    options, rows = ["--outputs=1", "--precision=f32", "--fast-math"], np.tile([-1.0, 1.0], 50)
    assert compute(run_once, source, *options, rows=rows) == 50


def test_fast_math_goes_with_no_other_level(run_once):
    source = "real term(const real *x, long j) { return x[0]; }"
    for other in [["--strict-math"], ["--reproducible", "--bound=9000"]]:
        assert other[0] in refusal(run_once, source, "--outputs=1", "--fast-math", *other)


def test_bins_have_the_same_edges_on_every_device(run_once, device):
    source = "void scatter(const real *x, Sums s) { add(s, x[0] / W, 1); }"
    rows, options = np.append(49.0 * np.arange(8), -0.5), ["--outputs=8", "--param=W=49.0"]
    assert compute(run_once, source, *options, rows=rows, **device).tolist() == [1] * 8


def each_target(run, expression, targets, precision):
    """The expression's value for each target `t`, as the only term of its output."""
    source = f"real term(const real *x, const real *t) {{ return {expression}; }}"
    return compute(run, source, f"--precision={precision}", rows=np.ones(1), targets=targets)


@pytest.mark.parametrize("precision,real", [("f32", np.float32), ("f64", np.float64)])
def test_constant_powers_are_within_two_ulp(run_once, precision, real):
    exponents = [3, -1, -2, 7, -12, 31, 0.5, -0.5, 1.5, -2.5, 0]
    bases = [*np.random.default_rng(0).uniform(0.2, 9, 40).astype(real), -1.5, 0, -0.0, 1e30, 1e-30]
    targets = np.array([(base, k) for k in range(len(exponents)) for base in bases], real)
    choice = "".join(f"t[1] == {k} ? pow(t[0], {e}) : " for k, e in enumerate(exponents)) + "0"
    found = each_target(run_once, choice, targets, precision)
    with np.errstate(all="ignore"):
        wide = targets[:, 0].astype(np.longdouble)
        expected = (wide ** np.repeat(exponents, len(bases))).astype(real)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
    np.testing.assert_array_max_ulp(found[is_finite], expected[is_finite], 2)


@pytest.mark.parametrize("precision,real", [("f32", np.float32), ("f64", np.float64)])
def test_math_functions_are_within_four_ulp(run_once, precision, real):
    functions = {"sin": np.sin, "cos": np.cos, "exp": np.exp, "log": np.log, "tanh": np.tanh}
    values = np.random.default_rng(0).uniform(0.01, 60, 128).astype(real)
    targets = np.array([(value, k) for k in range(len(functions)) for value in values], real)
    terms = " + ".join(f"(t[1] == {k}) * {name}(t[0])" for k, name in enumerate(functions))
    expected = np.concatenate([f(values.astype(np.longdouble)) for f in functions.values()])
    found = each_target(run_once, terms, targets, precision)
    np.testing.assert_array_max_ulp(found, expected.astype(real), 4)


PRODUCT = """real term(const real *a, const real *b) {
    real sum = 0;
    for (int c = 0; c < TARGET_COLUMNS; c++) sum += a[c] * b[c];
    return sum * sum;
}"""
PRODUCT_BY_HELPER = """static real dot(const real *a, const real *b) {
    real sum = 0;
    for (int c = 0; c < M; c++) sum += *a++ * *b++;
    return sum;
}
real term(const real *a, const real *b) { return dot(a, b) * dot(b, a); }"""


@pytest.mark.parametrize(
    "source,items,targets,columns,level",
    [
        (PRODUCT, 600, 70, 3, []),
        (PRODUCT, 5, 70, 20, []),
        (PRODUCT, 150, 70, 20, []),
        (PRODUCT, 150, 3, 90, []),
        (PRODUCT, 150, 3, 90, ["--fast-math"]),
        (PRODUCT_BY_HELPER, 150, 70, 20, []),
        (PRODUCT_BY_HELPER, 150, 70, 90, []),
    ],
    ids=lambda value: {PRODUCT: "indices", PRODUCT_BY_HELPER: "helper"}.get(str(value)),
)
def test_every_shape_of_table_gives_the_same_sums(run_once, source, items, targets, columns, level):
    a, b = np.split(np.random.default_rng(0).normal(size=(items + targets, columns)), [items])
    found = compute(run_once, source, *level, rows=a, targets=b)
    np.testing.assert_allclose(found, ((b @ a.T) ** 2).sum(1), rtol=1e-12)


def test_wide_rows_and_few_items(run_once, device):
    rows, targets = np.split(ROWS.reshape(-1, 200), [5])
    found = compute(run_once, PRODUCT, rows=rows, targets=targets, **device)
    np.testing.assert_allclose(found, ((targets @ rows.T) ** 2).sum(1), rtol=1e-12)


@pytest.mark.parametrize("columns,outputs", [(3, 1), (3, 70), (30, 2)])
def test_a_sum_over_pairs_with_few_outputs(run_once, columns, outputs):
    a, b = np.split(np.random.default_rng(0).normal(size=(600, columns)), [45])
    source = (
        "real term(const real *a, const real *b, long j) { return a[0] * b[M - 1] * (j + b[1]); }"
    )
    found = compute(run_once, source, f"--outputs={outputs}", rows=a, targets=b)
    expected = [a[:, 0].sum() * (b[:, -1] * (j + b[:, 1])).sum() for j in range(outputs)]
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize("level", [[], ["--fast-math"]])
def test_targets_on_a_grid(run_once, level):
    points = np.indices([3, 5, 11]).reshape(3, -1).T + 4.0
    found = compute(run_once, (EXAMPLES / "potential.c").read_text(), *level, targets=points)
    distances = np.linalg.norm(points[:, None] - ROWS[None, :, :3], axis=2)
    np.testing.assert_allclose(found, (1 / distances) @ ROWS[:, 3], atol=1e-12)


def test_f32_warns_of_a_column_far_from_zero(run_once):
    source = (EXAMPLES / "potential.c").read_text()
    far = [0, 5e6, 0, 0]
    compute(run_once, source, "--precision=f32", rows=ROWS + far, targets=POINTS)
    assert "in.npy: --precision f32 rounds column 2" in run_once.jobs[-1].stderr
    for rows, precision in [(ROWS + far, "f64"), (ROWS * 1e6 + 0.1, "f32")]:
        compute(run_once, source, f"--precision={precision}", rows=rows, targets=POINTS)
        assert "warning" not in run_once.jobs[-1].stderr


@pytest.mark.parametrize("precision,bits", [("f32", 24), ("f64", 53)])
def test_integers_that_real_cannot_hold_are_refused(run_once, precision, bits):
    source = "real term(const real *x, long j) { return x[0]; }"
    options = ["--outputs=1", f"--precision={precision}"]
    assert str(2**bits + 1) in refusal(run_once, source, *options, rows=np.array([5, 2**bits + 1]))
    found = compute(run_once, source, *options, rows=np.array([2, 2**bits + 2]))
    assert int(found[0]) == 2**bits + 4


SLOW_TERM = """real term(const real *item, long j) {
    for (volatile int spent = 0; spent < 30000;) spent++;
    return item[0] * (j + 1) / STEPS;
}"""
SLOW_SCATTER = """void scatter(const real *item, Sums sums) {
    for (volatile int spent = 0; spent < 120000;) spent++;
    add(sums, fmod(item[0], STEPS + 1), 1);
}"""


def stored_job(run, name, source):
    """The arguments of a job whose checkpoint the first release has written."""
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-kernel-v1" / name, run.folder / "saved")
    options = ["--outputs=4", "--param=STEPS=4", "--checkpoint=saved", "--report=report.json"]
    return arguments(run, source, *options, rows=np.arange(6000.0))


def test_a_released_checkpoint_continues_under_fast_math(run_once):
    words = stored_job(run_once, "term", SLOW_TERM)
    assert "give --fast-math to continue" in run_once(*words, code=2).error()
    run_once(*words, "--fast-math")
    assert np.load(run_once.folder / "out.npy").tolist() == [5999 * 750 * j for j in range(1, 5)]
    assert run_once.json("report.json")["resumed_share"] > 0


def test_the_folder_of_a_finished_job_is_not_taken_for_a_released_checkpoint(run_once):
    run_once("ep", "--class", "S", "--checkpoint=saved")
    source = "void scatter(const real *item, Sums sums) { add(sums, item[0], 1); }"
    options = ["--outputs=4", "--checkpoint=saved", "--report=report.json"]
    run_once(*arguments(run_once, source, *options, rows=np.arange(6.0)))
    assert run_once.json("report.json")["result"]["outside"] == 2


def test_a_checkpoint_belongs_to_the_rows_and_not_to_their_files(run_once):
    words = [*stored_job(run_once, "term", SLOW_TERM), "--fast-math", "--input", "rest.npz"]
    np.save(run_once.folder / words[words.index("--input") + 1], np.arange(99))
    np.savez(run_once.folder / "rest.npz", np.arange(99, 6000)[::-1])
    assert "another job" in run_once(*words, code=2).error()
    np.savez(run_once.folder / "rest.npz", np.arange(99, 6000))
    run_once(*words)
    assert np.load(run_once.folder / "out.npy").tolist() == [5999 * 750 * j for j in range(1, 5)]
    assert run_once.json("report.json")["resumed_share"] > 0


def test_a_released_scatter_continues_without_a_count_of_misses(run_once):
    words = stored_job(run_once, "scatter", SLOW_SCATTER)
    assert "leave out --fast-math" in run_once(*words, "--fast-math", code=2).error()
    run_once(*words)
    assert np.load(run_once.folder / "out.npy").tolist() == [1200] * 4
    report = run_once.json("report.json")
    assert report["resumed_share"] > 0 and report["result"]["outside"] is None
