"""kmeans gives scikit-learn's answer from the same start, on every device and through faults."""

import signal
from pathlib import Path

import numpy as np
import pytest
from sklearn.cluster import KMeans

from support.harness import public_file, wait_for

FILES = ["-o", "centres.npy", "--labels", "labels.npy", "--report", "report.json"]
EVENTS = ["--events", "events.jsonl"]
TWO = ["--devices", "cpu:1,cpu:1"]


def blobs(rows, width, count=6, seed=0):
    """Clusters that overlap, so that many iterations are needed and many calls are close."""
    random = np.random.default_rng(seed)
    middles = random.normal(size=(count, width)) * 2 / width**0.5
    return middles[random.integers(count, size=rows)] + random.normal(size=(rows, width))


def arguments(run, rows, start):
    np.save(run.folder / "rows.npy", rows)
    np.save(run.folder / "start.npy", start)
    return ["kmeans", "rows.npy", "--init", "start.npy", *FILES]


def outcome(run):
    centres, labels = (np.load(run.folder / f"{name}.npy") for name in ("centres", "labels"))
    return centres, labels, run.json("report.json")["result"]


def everything(run):
    centres, labels, result = outcome(run)
    return centres.tobytes(), labels.tobytes(), result


def check(run, rows, start, kept=slice(None), **settings):
    rows, start = np.asarray(rows, float)[kept], np.asarray(start, float)
    expected = KMeans(len(start), init=start, n_init=1, algorithm="lloyd", **settings).fit(rows)
    centres, labels, result = outcome(run)
    assert result["iterations"] == expected.n_iter_
    assert labels.dtype == np.int32 and np.array_equal(labels[kept], expected.labels_)
    assert result["sizes"] == np.bincount(expected.labels_, minlength=len(start)).tolist()
    np.testing.assert_allclose(centres, expected.cluster_centers_, rtol=1e-14, atol=1e-10)
    assert result["inertia"] == pytest.approx(expected.inertia_, rel=1e-10)


@pytest.mark.parametrize(("width", "k"), [(1, 3), (3, 1), (32, 64), (70, 37)])
def test_the_cpu_matches_scikit_learn(run_once, width, k):
    rows = blobs(5003, width)
    run_once(*arguments(run_once, rows, rows[:k]))
    check(run_once, rows, rows[:k])


@pytest.mark.parametrize(
    ("options", "settings", "has_converged"),
    [
        (["--tolerance", "0"], {"tol": 0}, True),
        (["--tolerance", "0.01"], {"tol": 0.01}, True),
        (["--iterations", "3"], {"max_iter": 3}, False),
    ],
)
def test_it_stops_when_scikit_learn_does(run_once, options, settings, has_converged):
    rows = blobs(6000, 4) * [1, 10, 0.1, 3]
    run_once(*arguments(run_once, rows, rows[:7]), *options, *TWO, "--chunk", "500")
    check(run_once, rows, rows[:7], **settings)
    assert outcome(run_once)[2]["converged"] == has_converged


@pytest.mark.parametrize("schedule", ["dynamic", "learned"])
@pytest.mark.quick
def test_ranks_share_the_rows(run, schedule):
    rows = blobs(40_000, 8) + 1e7
    options = ["--schedule", schedule, "--iterations", "12", *TWO]

    def is_shared():
        run(*arguments(run, rows, rows[:9]), *options, ranks=3)
        check(run, rows, rows[:9], max_iter=12)
        return sum(device["share"] > 0 for device in run.json("report.json")["devices"]) == 2

    # The job is so short that a worker which starts late may find nothing left.
    wait_for(is_shared)


def awkward(width, k, dtype):
    """Rows with a gap, of which many lie almost halfway between the first centres."""
    rows = blobs(1100, width) + 100
    start = rows[:k].copy()
    nudges = np.random.default_rng(1).normal(size=(k - 1, width)) * 1e-7
    rows[k : 2 * k - 1] = (start[1:] + start[:-1]) / 2 + nudges
    rows[500, -1] = np.nan
    return rows.astype(dtype), start, np.arange(1100) != 500


@pytest.mark.parametrize(("width", "k", "dtype"), [(3, 5, ">f4"), (37, 70, "<f8")])
def test_opencl_matches_scikit_learn(run_once, opencl, width, k, dtype):
    rows, start, kept = awkward(width, k, dtype)
    run_once(*arguments(run_once, rows, start), "--devices", opencl, "--drop-missing")
    check(run_once, rows, start, kept)
    assert outcome(run_once)[1][500] == -1


@pytest.mark.quick
def test_the_cuda_kernel_gives_the_bytes_of_the_cpu(run_once, stand_in):
    rows, start, kept = awkward(34, 35, "<f8")
    job = [*arguments(run_once, rows, start), "--drop-missing", "--iterations", "2"]
    run_once(*job, "--devices", "cuda:0", env=stand_in)
    check(run_once, rows, start, kept, max_iter=2)
    run_once(*job, "--reproducible", "--devices", "cuda:0", env=stand_in)
    found = everything(run_once)
    run_once(*job, "--reproducible", "--devices", "cpu")
    assert found == everything(run_once)


def test_reproducible_gives_the_same_bytes_on_any_devices(run_once, opencl):
    rows = blobs(9000, 5).astype(np.float32)
    # The outlier must not cost the others their digits, and the last centre starts out empty.
    rows[7] = 3e9
    start = np.vstack([rows[:8], [[-50] * 5]])
    job = [*arguments(run_once, rows, start), "--reproducible", "--iterations", "8"]
    run_once(*job, "--devices", "cpu:1")
    expected = everything(run_once)
    centres, labels, result = outcome(run_once)
    assert min(result["sizes"]) == 1
    assert result["inertia"] == pytest.approx(((rows - centres[labels]) ** 2).sum(), rel=1e-12)
    for options, launch in [
        (["--devices", "cpu:2", "--chunk", "1000"], {"env": {"HETRUN_SIMD": "portable"}}),
        (["--devices", f"cpu:1,{opencl}", "--schedule", "static"], {"ranks": 3}),
    ]:
        run_once(*job, *options, **launch)
        assert everything(run_once) == expected
    run_once(*job[:-3], *job[-2:])
    np.testing.assert_allclose(centres, outcome(run_once)[0], rtol=0, atol=1e-12)


def test_an_empty_cluster_takes_the_farthest_row(run_once):
    rows = blobs(3000, 4)
    start = np.vstack([rows[:2], [[99] * 4], rows[2:4]])
    run_once(*arguments(run_once, rows, start), *TWO)
    check(run_once, rows, start)


def test_clusters_stay_empty_only_for_want_of_distinct_rows(run_once):
    rows = np.repeat([[0.1, 7], [0.3, 8], [5.7, -1]], 50, axis=0)
    job = run_once(*arguments(run_once, rows, np.zeros((5, 2))), "--tolerance", "0")
    centres, _, result = outcome(run_once)
    assert sorted(result["sizes"]) == [0, 0, 50, 50, 50] and result["converged"], job.stderr
    assert np.isfinite(centres).all() and result["inertia"] < 1e-20


@pytest.mark.parametrize(
    ("name", "options", "start", "inertia", "sizes"),
    [
        ("wine-quality.csv", [], slice(None), 2748616.89, [1125, 1977, 1796]),
        (
            "penguins.csv",
            ["--columns", "3,4,5,body_mass_g"],
            slice(2, 6),
            29652295.5,
            [117, 81, 144],
        ),
    ],
)
def test_public_tables_give_the_recorded_figures(run_once, name, options, start, inertia, sizes):
    path = public_file(f"csv/{name}")
    # The head of the file will do as a start, since its columns are matched by name.
    (run_once.folder / "start.csv").write_text("\n".join(path.read_text().splitlines()[:4]))
    options = [*options, "--init", "start.csv", "--tolerance", "0", "--drop-missing"]
    run_once("kmeans", path, "-k", "3", *FILES, *options)
    _, labels, result = outcome(run_once)
    assert (result["inertia"], result["sizes"]) == (pytest.approx(inertia, rel=2e-9), sizes)
    rows = np.genfromtxt(path, delimiter=",", skip_header=1)[:, start]
    kept = ~np.isnan(rows).any(axis=1)
    assert np.array_equal(labels < 0, ~kept)
    check(run_once, rows, rows[:3], kept, tol=0)


@pytest.mark.parametrize(
    ("dtype", "order"), [("<f4", "C"), (">f8", "F"), ("<i2", "F"), ("<f2", "C")]
)
def test_arrays_of_any_type_are_read_in_place(run_once, dtype, order):
    rows = np.asarray(blobs(2000, 6) * 100, dtype, order)
    start = rows[:4] + blobs(4, 6)
    run_once(*arguments(run_once, rows, start))
    check(run_once, rows, start)


def test_csv_results_read_back_exactly(run_once):
    rows = blobs(500, 3)
    np.savetxt(run_once.folder / "rows.txt", rows, header="x y z")
    job = ["kmeans", "rows.txt", "-k", "4", "--columns", "z,x", "--reproducible"]
    run_once(*job, *FILES)
    run_once(*job, "-o", "centres.csv", "--labels", "labels.csv")
    centres, labels, _ = outcome(run_once)
    assert np.array_equal(np.loadtxt(run_once.folder / "centres.csv", delimiter=","), centres)
    assert np.array_equal(np.loadtxt(run_once.folder / "labels.csv", dtype=int), labels)
    assert np.array_equal(((rows[:, None, [2, 0]] - centres) ** 2).sum(2).argmin(1), labels)


def on_text(run, rows, *options, start=None, code=0):
    (run.folder / "rows.csv").write_text(rows)
    if start:
        (run.folder / "start.csv").write_text(start)
        options = [*options, "--init", "start.csv", "--iterations=0"]
    return run("kmeans", "rows.csv", *FILES, "--quiet", *options, code=code)


def test_a_centre_at_zero_reads_back(run_once):
    (run_once.folder / "in.csv").write_text("x\n0\n0\n7.25\n7.75\n")
    np.save(run_once.folder / "start.npy", [1, 6])
    run_once("kmeans", "in.csv", "--init", "start.npy", "-o", "centres.csv")
    written = (run_once.folder / "centres.csv").read_text()
    assert written == "# x\n0.0\n7.5\n"
    assert "warning" not in on_text(run_once, "x\n1\n8\n", start=written).stderr
    assert outcome(run_once)[1].tolist() == [0, 1]


def test_a_doubtful_first_row_is_refused_until_it_is_settled(run_once):
    rows = "400,410,420\n1.5,2.5,9.5\n"
    assert "--no-header" in on_text(run_once, rows, "-k", "1", code=2).error()
    on_text(run_once, rows, "-k", "1", "--header")
    assert outcome(run_once)[0].tolist() == [[1.5, 2.5, 9.5]]


def test_labels_line_up_with_empty_rows_and_names_with_a_hash(run_once):
    rows = "tag,a\n# 1,0.5\n,\nn,9.5\n# 4,9\n,\n"
    on_text(run_once, rows, "--drop-missing", "--skip-rows=none", start="a\n0\n9\n")
    assert outcome(run_once)[1].tolist() == [0, -1, 1, 1]


def test_centres_are_matched_by_name_in_any_case(run_once):
    assert "warning" not in on_text(run_once, "a,b\n1,9\n", start="B,A\n8,2\n").stderr
    assert outcome(run_once)[0].tolist() == [[2, 8]]


def test_a_column_that_starts_late_is_refused_with_a_remedy(run_once):
    rows = "a,b\n" + "1,\n" * 1500 + "2,3\n"
    assert "--columns" in on_text(run_once, rows, "-k", "1", code=2).error()
    on_text(run_once, rows, "-k", "1", "--columns", "a,b", "--drop-missing")
    assert outcome(run_once)[0].tolist() == [[2, 3]]


def test_reproducible_refuses_a_value_that_would_round_the_others_away(run_once):
    rows = blobs(50_000, 2)
    rows[9, 1] = 1e20
    job = arguments(run_once, rows, rows[7:10])
    assert "rows.npy: row 10, column 2" in run_once(*job, "--reproducible", code=2).error()
    run_once(*job)
    assert outcome(run_once)[2]["sizes"][2] == 1


def test_a_large_array_is_never_loaded(run_once):
    shape = (4_000_000, 16)
    rows = np.lib.format.open_memmap(run_once.folder / "rows.npy", "w+", ">f4", shape, True)
    rows[::2, 0] = 1
    rows.flush()
    job = run_once.start("kmeans", "rows.npy", "-k", "2", "-o", "c.npy", "--report", "report.json")
    peak_kb = 0
    while not job.has_ended():
        peak_kb = max(peak_kb, sum(map(private_kb, job.pids())))
    job.finish()
    assert run_once.json("report.json")["result"]["sizes"] == [2_000_000] * 2
    assert 0 < peak_kb * 1024 < rows.nbytes / 4


def private_kb(pid):
    """The memory of a process that is not a file's pages, which the system can take back."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


@pytest.fixture
def long_job(run_once):
    """The arguments of a job of many rounds, and what it gives undisturbed."""
    rows = np.random.default_rng(0).random((150_000, 16), np.float32)
    job = [
        *arguments(run_once, rows, rows[:64]),
        "--reproducible",
        "--tolerance=0",
        "--iterations=150",
    ]
    run_once(*job)
    expected = everything(run_once)
    for name in ("centres", "labels"):
        (run_once.folder / f"{name}.npy").unlink()
    return [*job, *EVENTS], expected


def test_a_stopped_job_continues_at_its_round_on_other_ranks(run_once, long_job):
    run, (job, expected) = run_once, long_job
    job = [*job, "--checkpoint", "saved"]
    first = run.start(*job, *TWO, ranks=3)
    wait_for(lambda: len(run.events("round_finished")) >= 3)
    (run.folder / "saved/stop").touch()
    first.finish(75)
    assert not (run.folder / "centres.npy").exists()
    assert "--tolerance" in run(*[a.replace("=0", "=1") for a in job], code=2).error()
    run(*job, ranks=2)
    assert everything(run) == expected
    assert [event["round"] for event in run.events("round_finished")] == list(range(1, 152))


def test_a_killed_worker_changes_nothing(run_once, long_job):
    run, (job, expected) = run_once, long_job
    started = run.start(*job, *TWO, "--schedule", "learned", ranks=3)
    wait_for(lambda: len(run.events("round_finished")) >= 3)
    assert started.signal(run.events("worker_started")[0]["pid"], signal.SIGKILL)
    started.finish()
    assert everything(run) == expected
    assert len(run.events("worker_failed")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("gap.csv -k 1", 'gap.csv: line 3, column "y": the value is missing (NA); --drop-missing'),
        ("gap.npy -k 1", "gap.npy: row 2, column 2: the value is missing (NaN); --drop-missing"),
        ("gap.csv -k 3 --drop-missing", "2 usable rows, too few for 3 clusters"),
        ("huge.npy -k 1 --drop-missing", "huge.npy: row 1, column 2: inf is beyond"),
        ("cut.npy -k 1", "cut.npy: it is cut off in row 3 of the 3"),
        ("absent.csv -k 1", "cannot read absent.csv"),
        ("gap.csv -k 1 --columns x,z", 'no column "z", only "x", "y"'),
        ("rows.npy -k 2 --init rows.npy", "rows.npy has 3 rows, but -k is 2"),
        ("rows.npy --init rows.npy --columns 1", "has 2 columns, but the rows to cluster have 1"),
        ("rows.npy -k 1 --labels ./out.csv", "the same file"),
        ("rows.npy -k 1 --labels rows.npy", "it is an input"),
        ("rows.npy -k 0", "-k"),
        ("rows.npy -k 1 --tolerance nan", "0 or more"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(run_once, options, message):
    folder = run_once.folder
    (folder / "gap.csv").write_text("x,y\n1,2\n3,NA\n5,6\n")
    np.save(folder / "gap.npy", [[1, 2], [3, np.nan]])
    np.save(folder / "huge.npy", [[1, np.inf], [3, 4]])
    np.save(folder / "rows.npy", np.ones((3, 2)))
    (folder / "cut.npy").write_bytes((folder / "rows.npy").read_bytes()[:-1])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in run_once("kmeans", *options.split(), "-o", "out.csv", code=2).error()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
