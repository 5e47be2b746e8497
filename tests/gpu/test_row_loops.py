"""The shapes at which the GPU's loops for `hetrun kernel` change, on PoCL and on the stand-in."""

import re

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from support.harness import wait_for
from support.kernel_files import compute, refusal

SQUARE = """#define SQUARE real square = 0; \\
    for (int c = 0; c < TARGET_COLUMNS; c++) square += (a[c] - t[c]) * (a[c] - t[c]);
"""
DISTANCE = SQUARE + "real term(const real *a, const real *t) { SQUARE return square; }"
# Neither fills its last tile, and the many end within one thread's lanes.
FEW, MANY = 3, 1027
shapes = pytest.mark.parametrize("targets", [FEW, MANY])


@pytest.fixture(params=["opencl", "stand-in"])
def gpu(request):
    if request.param == "stand-in":
        env = {**request.getfixturevalue("stand_in"), "STAND_IN_LOG": "log"}
        return {"devices": "cuda:0", "env": env}
    return {"devices": request.getfixturevalue("opencl")}


def tables(items, targets, columns=3):
    """Small integers, whose squared distances are exact and often tie."""
    random = np.random.default_rng(items + targets)
    rows = [random.integers(-9, 9, (count, columns)).astype("f8") for count in (items, targets)]
    return {"rows": rows[0], "targets": rows[1]}, cdist(rows[1], rows[0], "sqeuclidean")


def launches(run):
    """The function and the threads of each launch on the stand-in."""
    log = (run.folder / "log").read_text()
    found = re.findall(r"name=(\w+) grid=(\d+),1,1 block=(\d+)", log)
    return [(name, int(groups) * int(threads)) for name, groups, threads in found]


@shapes
def test_the_best_of_all_copies_with_ties(run_once, gpu, targets):
    given, squares = tables(20000 if targets == FEW else 700, targets)
    options = ["--reduce=smallest:10", "--indices=rows.npy", "--precision=f32", "--schedule=static"]
    rows = np.argsort(squares, kind="stable")[:, :10]

    def has_joined():
        found = compute(run_once, DISTANCE, *options, **given, **gpu)
        assert found.tolist() == np.sort(squares)[:, :10].tolist()
        assert np.load(run_once.folder / "rows.npy").tolist() == rows.tolist()
        return "env" not in gpu or "join_copies" in dict(launches(run_once))

    # Launches are sized by time, and those of a slow run use too few copies to need that kernel.
    wait_for(has_joined)
    if "env" in gpu:
        entry = "add_items" if targets == FEW else "add_tiles"
        assert {name for name, _ in launches(run_once)} == {entry, "join_copies"}


@shapes
def test_exponentials_whose_shift_keeps_rising(run_once, gpu, targets):
    given, squares = tables(1300, targets)
    source = """void term(const real *a, const real *t, real *out) {
        SQUARE
        for (int v = 1; v < 7; v++) out[v] = a[v % 3] * v;
        if (ITEM_INDEX % 3 && ITEM_INDEX < 1200) out[0] = ITEM_INDEX * 0.75 - square - 1e5;
    }"""
    rows = np.arange(1300)
    terms = np.where((rows % 3 > 0) & (rows < 1200), rows * 0.75 - squares - 1e5, -np.inf)
    values = np.stack([given["rows"][:, v % 3] * v for v in range(1, 7)], 1)
    found = compute(run_once, SQUARE + source, "--values=7", "--reduce=softmax", **given, **gpu)
    np.testing.assert_allclose(found, softmax(terms, 1) @ values, atol=1e-12)
    found = compute(run_once, DISTANCE, "--reduce=logsumexp", "--precision=f32", **given, **gpu)
    np.testing.assert_allclose(found, logsumexp(squares, 1), rtol=2e-7)


@pytest.mark.parametrize("outputs", [FEW, MANY])
def test_a_reproducible_sum_adds_each_block_in_its_order(run_once, gpu, outputs):
    # Blocks of 8 items, whose sums are multiples of the job's step.
    rows = np.random.default_rng(1).uniform(1, 2, (4100, 1)).astype("f4")
    source = "real term(const real *a, long j) { return a[0] * (j + 1); }"
    options = [f"--outputs={outputs}", "--precision=f32", "--reproducible", "--bound=1e7"]
    found = compute(run_once, source, *options, rows=rows, **gpu)
    terms = np.pad(rows, [(0, 4), (0, 0)]) * np.arange(1, outputs + 1, dtype="f4")
    blocks = terms.reshape(-1, 8, outputs).cumsum(1, dtype="f4")[:, -1]
    assert found.tolist() == blocks.sum(0, dtype="f8").astype("f4").tolist()


@pytest.mark.parametrize("outputs,items", [(1, 40), (515, 2)])
def test_a_sum_over_pairs_with_more_targets_than_a_segment(run_once, gpu, outputs, items):
    given, squares = tables(items, 1100)
    source = """real term(const real *a, const real *t, long j) {
        SQUARE return square * (ITEM_INDEX + 1) + (j + 1) * TARGET_INDEX;
    }"""
    found = compute(run_once, SQUARE + source, f"--outputs={outputs}", **given, **gpu)
    weighted = (squares * np.arange(1, items + 1)).sum()
    assert found.tolist() == (weighted + np.arange(1, outputs + 1) * items * 1099 * 550).tolist()


# 32 bins for each sum in shared memory, one, and none.
@pytest.mark.parametrize(
    "bins,targets,options",
    [
        (50, MANY, []),
        (50, FEW, ["--reproducible", "--bound=1e7"]),
        (2048, 130, []),
        (2049, 130, []),
    ],
)
def test_histograms_of_counts_and_of_weights(run_once, gpu, bins, targets, options):
    given, squares = tables(300, targets)
    source = """void scatter(const real *a, const real *t, Sums sums) {
        SQUARE add(sums, OUTPUTS - 1 - square, a[0] / 4);
    }"""
    found = compute(run_once, SQUARE + source, f"--outputs={bins}", *options, **given, **gpu)
    weights = np.broadcast_to(given["rows"][:, 0] / 4, squares.shape)
    assert (weights == 1).any()
    sums = np.bincount(squares.astype(int).ravel(), weights.ravel(), bins)[:bins]
    assert found.tolist() == sums[::-1].tolist()
    assert re.search(rf"outside\D+{(squares >= bins).sum()}\b", run_once.jobs[-1].stdout)


# Under OpenCL its rows stay in device memory. Those that a macro reads are copied.
INDEXED = """real term(const real a[], real const *t) {
    real square = 0;
    for (int c = 0; c < M; c++) square += (a[c] - t[c]) * (a[c] - t[c]);
    return square;
}"""


@pytest.mark.parametrize(
    "columns,targets,source",
    [
        pytest.param(130, 131, DISTANCE, id="in-registers"),
        pytest.param(300, 21, INDEXED, id="in-patches"),
        pytest.param(16384, 2, DISTANCE, id="widest"),
    ],
)
def test_wide_rows(run_once, gpu, columns, targets, source):
    given, squares = tables(37, targets, columns)
    found = compute(run_once, source, "--precision=f32", "--reduce=largest:2", **given, **gpu)
    assert found.tolist() == np.sort(squares)[:, :-3:-1].tolist()


def test_the_most_values(run_once, gpu):
    given, squares = tables(20, 9)
    source = """void term(const real *a, const real *t, real *out) {
        SQUARE for (int v = 0; v < 1024; v++) out[v] = square * v;
    }"""
    found = compute(run_once, SQUARE + source, "--values=1024", **given, **gpu)
    assert found.tolist() == np.outer(squares.sum(1), np.arange(1024)).tolist()


@pytest.mark.parametrize("options", [[], ["--cutoff=40"]])
def test_one_bad_index_fails_the_job_and_names_its_array(run_once, gpu, options):
    given, _ = tables(700, MANY)
    np.save(run_once.folder / "one.npy", np.ones(1))
    source = """real term(const real *a, const real *t) {
        return GOOD(0) + BAD(ITEM_INDEX == 613 && TARGET_INDEX == 1026);
    }"""
    arrays = ["--array=GOOD=one.npy", "--array=BAD=one.npy"]
    message = refusal(run_once, source, *arrays, *options, code=1, **given, **gpu)
    assert "BAD" in message and "GOOD" not in message
