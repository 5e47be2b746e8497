"""The GPU kernel of kmeans: its results for each shape of tile, and its code for an H100."""

import re

import numpy as np
import pytest

from support.sass import Function

FILES = ["-o", "centres.npy", "--report", "report.json"]


def job(run, rows, start):
    np.save(run.folder / "rows.npy", rows)
    np.save(run.folder / "start.npy", start)
    return ["kmeans", "rows.npy", "--init", "start.npy", *FILES]


def outcome(run):
    return np.load(run.folder / "centres.npy").tobytes(), run.json("report.json")["result"]


def nearest(rows, centres):
    """Of equally near centres, the first."""
    squares = [((rows.astype(float) - centre) ** 2).sum(axis=1) for centre in centres]
    return np.argmin(squares, axis=0)


@pytest.mark.parametrize(
    ("count", "width", "k", "dtype", "size"),
    [
        pytest.param(20_001, 2, 3, "f4", 1, id="one lane, several tiles in a batch"),
        pytest.param(1500, 3, 1100, "f4", 1, id="more clusters than buckets"),
        pytest.param(300, 70, 12, "f8", 1, id="three slabs, two lanes"),
        pytest.param(700, 9, 30, "f4", 1e-30, id="a scale beyond f32, four lanes"),
    ],
)
def test_an_iteration_gives_the_means_and_the_bytes_of_the_cpu(
    run_once, stand_in, count, width, k, dtype, size
):
    rows = (np.random.default_rng(0).normal(size=(count, width)) * size).astype(dtype)
    words = [*job(run_once, rows, rows[:k]), "--iterations=1", "--reproducible"]
    run_once(*words, "--devices=cuda:0", env=stand_in)
    found, labels = outcome(run_once), nearest(rows, rows[:k].astype(float))
    means = [rows[labels == label].mean(axis=0, dtype=float) for label in range(k)]
    centres = np.load(run_once.folder / "centres.npy")
    np.testing.assert_allclose(centres, means, rtol=0, atol=1e-12 * size)
    run_once(*words, "--devices=cpu")
    assert found == outcome(run_once)


def test_a_group_takes_many_batches(run_once, opencl):
    """Launches are sized by time, so the stand-in's never have rows enough for this."""
    rows = np.random.default_rng(0).normal(size=(1_000_003, 2)).astype("f4")
    words = [*job(run_once, rows, rows[:3]), "--iterations=4", "--reproducible"]
    run_once(*words, f"--devices={opencl}")
    found = outcome(run_once)
    run_once(*words, "--devices=cpu")
    assert found == outcome(run_once) and sum(found[1]["sizes"]) == len(rows)


def test_ties_go_to_the_first_centre_in_any_lane_and_panel(run_once, stand_in):
    """Small whole numbers make most rows as near to several centres, some of which are equal."""
    random = np.random.default_rng(0)
    rows, start = random.integers(3, size=(600, 5)), random.integers(3, size=(150, 5))
    # f32 cannot tell these from the others.
    start = start + 2.0**-30 * random.integers(2, size=start.shape)
    words = [*job(run_once, rows.astype("f4"), start), "--iterations=0", "--labels=labels.npy"]
    run_once(*words, "--devices=cuda:0", env=stand_in)
    found = np.load(run_once.folder / "labels.npy")
    # The squares in units of 2^-60 are whole numbers, and f64 rounds only their lowest part away.
    steps = ((rows[:, None] - start) * 2**30).astype(np.int64).astype(object)
    exact = (steps**2).sum(axis=2)
    assert (exact[np.arange(600), found] - exact.min(axis=1) <= 5).all()
    run_once(*words, "--devices=cpu")
    assert np.array_equal(found, np.load(run_once.folder / "labels.npy"))


def test_ten_million_rows_fill_an_h100_with_a_tight_loop(run_once, stand_in):
    count, width, k, multiprocessors = 10**7, 32, 64, 132
    words = job(run_once, [], np.random.default_rng(0).random((k, width)))
    # The file is a hole, and the stand-in runs nothing.
    np.lib.format.open_memmap(run_once.folder / "rows.npy", "w+", "f4", (count, width)).flush()
    log, cache = run_once.folder / "log", run_once.folder / "cache"
    h100 = {"STAND_IN_CAPABILITY": "90", "STAND_IN_MULTIPROCESSORS": str(multiprocessors)}
    h100 |= {"STAND_IN_MEMORY": str(80 << 30), "STAND_IN_DRY": "1", "STAND_IN_LOG": str(log)}
    env = {**stand_in, **h100, "HETRUN_CACHE": str(cache)}
    run_once(*words, "--iterations=0", "--devices=cuda:0", env=env)

    launches = re.findall(r"name=add_items grid=(\d+),1,1 block=(\d+),", log.read_text())
    groups, threads = np.array(launches, int).T
    assert groups.min() >= 2 * multiprocessors
    # A thread takes a row, and the launches have rows for those groups.
    assert count / len(launches) / threads.max() >= 2 * multiprocessors

    (cubin,) = [path for path in cache.iterdir() if b".text.add_items" in path.read_bytes()]
    function = Function(cubin, "add_items")
    assert not {"LDL", "STL"} & {instruction.opcode for instruction in function.code}

    def innermost_with(count, opcode):
        loops = [loop for loop in function.loops() if function.whole(*loop)[opcode] >= count]
        return min(loops, key=lambda loop: loop[1] - loop[0])

    product = function.whole(*innermost_with(256, "FFMA"))
    assert product["FFMA"] == 256 and product["LDS"] == 16 and product.total() < 1.15 * 256
    # Within a run of equal labels, a value is read, converted and added, with no atomic.
    sums = function.shortest_trip(*innermost_with(32, "F2F"))
    assert sums["F2F"] == 32 and not sums["REDG"] and sums.total() < 10 * 32
