"""A cut-off finds exactly the near pairs, wherever the points lie."""

import platform

import numpy as np
import pytest

from support.kernel_files import compute, refusal

NEIGHBOURS = """void term(const real *item, const real *target, real *out) {
    out[0] = 1, out[1] = ITEM_INDEX, out[2] = item[M - 1];
    for (int c = 0; c < D; c++) out[3] += fabs(item[c] - target[c]);
}"""
COUNT = "real term(const real *item, const real *target) { return 1; }"


def cloud(count, columns, low=0, high=8, seed=0):
    """Multiples of 1/8, so that every distance is exact, and many equal the cut-off."""
    return np.random.default_rng(seed).integers(8 * low, 8 * high, (count, columns)) / 8


def with_outliers(points):
    return np.vstack([points, 2.0**60 * np.eye(3), -(2.0**40) * np.ones((1, 3))])


CLUSTERS = np.vstack([cloud(900, 3, 0, 1), cloud(300, 3, -500, 500), cloud(200, 3, 90, 92)])
LINE = np.outer(np.arange(900) / 8, [0, 0, 1])
# The items, the targets, the dimensions, the cut-off, and the periods.
SHAPES = {
    "clusters": (CLUSTERS, CLUSTERS[::3] + 0.25, 3, 1, None),
    "outliers": (with_outliers(cloud(800, 3)), with_outliers(cloud(99, 3, seed=1)), 3, 1.5, None),
    "far from 0": (cloud(800, 3) - 2**17, cloud(99, 3, seed=1) - 2**17, 3, 1.25, None),
    "one place": (np.ones((1500, 3)), np.array([[1, 1, 1], [1, 1, 2.0]]), 3, 1, [4]),
    "a line": (LINE**2, LINE[::7] ** 2, 3, 30, None),
    "one item": (cloud(1, 3), cloud(200, 3), 3, 4, [8]),
    "all near": (cloud(1100, 3), cloud(9, 3), 3, 1000, None),
    "half the period": (cloud(700, 3), cloud(99, 3, seed=1), 3, 4, [8]),
    "unwrapped": (cloud(900, 3, -40, 40), cloud(99, 3, -99, 99), 3, 2, [8, 5, 4.25]),
    "an open axis": (cloud(900, 3, -6, 6), cloud(99, 3, -6, 6, 1), 3, 2, [6, np.inf, 5]),
    "one dimension": (cloud(900, 2), cloud(99, 1, seed=1), 1, 0.5, [7]),
    "two dimensions": (cloud(900, 2), cloud(99, 3, seed=1), 2, 1.25, [7, 8]),
    "five dimensions": (cloud(900, 6), cloud(99, 5, seed=1), 5, 3, [8]),
    "wide rows": (cloud(600, 300), cloud(40, 3, seed=1), 3, 3, [8]),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("arithmetic", [[], ["--precision=f32", "--fast-math"]], ids=["f64", "f32"])
def test_the_near_pairs_are_those_of_a_search_through_all(run_once, name, arithmetic):
    items, targets, dimensions, cutoff, periods = SHAPES[name]
    options = ["--values=4", f"--cutoff={cutoff}", f"--dimensions={dimensions}", *arithmetic]
    gaps = np.abs(items[None, :, :dimensions] - targets[:, None, :dimensions])
    if periods:
        options.append(f"--periodic={','.join(map(str, periods))}")
        gaps = np.minimum(gaps % periods, periods - gaps % periods)
    items = np.column_stack([items, np.arange(len(items)) % 7])
    found = compute(
        run_once, NEIGHBOURS, *options, f"--param=D={dimensions}", rows=items, targets=targets
    )
    near = (gaps**2).sum(2) < cutoff**2
    assert near.any()
    assert found[:, :2].T.tolist() == [
        near.sum(1).tolist(),
        (near @ np.arange(len(items))).tolist(),
    ]
    np.testing.assert_allclose(found[:, 2], near @ items[:, -1], rtol=1e-5)
    np.testing.assert_allclose(found[:, 3], (near * gaps.sum(2)).sum(1), rtol=1e-5)


@pytest.mark.parametrize("precision,reduction", [("f32", "logsumexp"), ("f64", "sum")])
def test_every_kind_of_vector_gives_the_same_bytes(run_once, precision, reduction):
    source = COUNT.replace("return 1", "return item[3] / 3 + ITEM_INDEX / 700.0")
    items, targets, found = cloud(4000, 4), cloud(60, 3, seed=1), set()
    options = ["--cutoff=3.5", "--reproducible", "--precision", precision, "--reduce", reduction]
    near = np.linalg.norm(items[None, :, :3] - targets[:, None], axis=2) < 3.5
    terms = items[:, 3] / 3 + np.arange(4000) / 700
    expected = near @ terms if reduction == "sum" else np.log(near @ np.exp(terms))
    for vectors in ["", "-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else [""]:
        tables = {"rows": items, "targets": targets, "env": {"CC": f"cc {vectors}"}}
        sums = compute(run_once, source, *options, **tables)
        np.testing.assert_allclose(sums, expected, rtol=1e-6)
        found.add(sums.tobytes())
    assert len(found) == 1 and near.sum(1).max() > 1000


@pytest.mark.parametrize("options", [[], ["--cutoff=3"]])
def test_a_scatter_may_add_twice_miss_and_fail(run_once, device, options):
    source = """void scatter(const real *item, const real *target, Sums sums) {
        if (fabs(item[0] - target[0]) >= 1) return;
        add(sums, item[3], 1);
        if (item[3] > 2) add(sums, item[3] == FATAL ? NAN : item[3] - 4, 0.5);
    }"""
    items, targets = cloud(1200, 4) * [1, 0, 0, 1], cloud(600, 3, seed=1) * [1, 0, 0]
    items[1111, 3], tables = 9, {"rows": items, "targets": targets, **device}
    options = [*options, "--outputs=6"]
    message = refusal(run_once, source, *options, "--set=FATAL=9", code=1, **tables)
    assert "NaN to add as an index, for item 1111" in message
    found = compute(run_once, source, *options, "--set=FATAL=-1", **tables)
    pairs, place = (np.abs(items[:, :1] - targets[:, 0]) < 1).sum(1), np.floor(items[:, 3])
    expected = [pairs @ ((place == j) + 0.5 * (place - 4 == j)) for j in range(6)]
    misses = pairs @ ((place >= 6) | (items[:, 3] > 2) & (place < 4))
    assert found.tolist() == expected and f"outside: {misses}" in run_once.jobs[-1].stdout


@pytest.mark.parametrize(
    "options,words",
    [
        ("--cutoff 4.5 --periodic 20,8,20", "more than half the period 8"),
        ("--cutoff 0", "--cutoff must be a length above 0"),
        ("--cutoff -1", "--cutoff must be a length above 0"),
        ("--cutoff nan", "--cutoff must be a length above 0"),
        ("--cutoff 1e-30 --precision f32", "fits f32"),
        ("--periodic 8,0,8", "or inf for an open axis"),
        ("--periodic 8,8 --dimensions 3", "2 periods, but --dimensions is 3"),
        ("--cutoff 1 --dimensions 4", "targets.npy has 3 columns of numbers; give --dimensions"),
        ("--dimensions 2", "--dimensions needs --cutoff or --periodic"),
    ],
)
def test_bad_lengths_are_refused(run_once, options, words):
    assert words in refusal(run_once, COUNT, *options.split(), targets=cloud(9, 3))


def test_tables_that_cannot_be_sorted_within_the_limit_are_refused(run_once):
    points, options = cloud(600_000, 3), ["--cutoff=1", "--memory-limit=100MiB"]
    message = refusal(run_once, COUNT, *options, rows=points, targets=points)
    assert "sorting both tables for --cutoff needs 154 MB of memory" in message


def test_a_position_that_is_no_number_is_refused(run_once):
    points = cloud(9, 3)
    points[7, 1] = np.inf
    message = refusal(run_once, COUNT, "--cutoff=1", targets=points)
    assert "targets.npy" in message and ("row 7 (counted from 0)" in message or "row 8" in message)


def test_a_crash_names_the_users_target(run_once):
    source = COUNT.replace("return 1", "return *(volatile real *)(item + (long)target[3])")
    targets = np.hstack([cloud(50, 3), np.zeros((50, 1))])
    targets[37, 3] = 2.0**44
    message = refusal(run_once, source, "--cutoff=3", rows=cloud(500, 3), targets=targets, code=1)
    assert "target 37 (counted from 0) kills" in message.split("hetrun: error:")[1]
