"""hetrun.kmeans against scikit-learn and the command: its arrays, its refusals, and its faults."""

import json
import os
import sys
import textwrap

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

from support.python import AWAIT_FUNCTION, environment, execute

random = np.random.default_rng(0)
ROWS = random.normal(size=(6, 3))[random.integers(6, size=2001)] + random.normal(size=(2001, 3))
FRAME = pd.DataFrame(ROWS, columns=["x", "y", "z"], index=np.arange(2001)[::-1] * 2)


def check(fit, rows, init, kept=slice(None), **settings):
    rows, init = np.asarray(rows, float).reshape(len(rows), -1)[kept], np.asarray(init, float)
    expected = KMeans(len(init), init=init.reshape(len(init), -1), n_init=1, **settings).fit(rows)
    assert fit.iterations == expected.n_iter_
    assert_array_equal(np.asarray(fit.labels)[kept], expected.labels_, strict=True)
    assert_array_equal(fit.sizes, np.bincount(expected.labels_))
    assert_allclose(fit.centres, expected.cluster_centers_, rtol=1e-12, atol=1e-12)
    assert fit.inertia == pytest.approx(expected.inertia_, rel=1e-10)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keywords", "settings", "converged"),
    [
        ({}, {}, True),
        ({"iterations": 3}, {"max_iter": 3}, False),
        ({"tolerance": 0.1}, {"tol": 0.1}, True),
    ],
)
def test_it_matches_scikit_learn(hetrun, capfd, keywords, settings, converged):
    fit = hetrun.kmeans(ROWS, init=ROWS[:7], **keywords)
    check(fit, ROWS, ROWS[:7], **settings)
    assert fit.converged is converged and type(fit.centres) is np.ndarray
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "rows",
    [
        np.asfortranarray(ROWS),
        ROWS[::-2, ::2],
        ROWS.astype(">f4"),
        ROWS.astype(np.float16),
        ROWS.astype(np.longdouble),
        (ROWS * 20 + 128).astype(np.uint8),
        (ROWS * 1e9).astype(np.int64),
        ROWS[:, 0],
        ROWS.tolist(),
        # More than one block of the copy.
        np.tile(ROWS, (1, 50)),
    ],
    ids=lambda rows: f"{np.asarray(rows).dtype}{np.shape(rows)}",
)
def test_any_layout_and_dtype(hetrun, rows):
    init = np.asarray(rows[:4], float) + ROWS[0, 0] / 100
    check(hetrun.kmeans(rows, init=init, iterations=4), rows, init, max_iter=4)


def test_files_and_joined_columns(hetrun, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    records = np.zeros(len(ROWS), [("id", "i4"), ("x", "f8"), ("rest", "f8", 2)])
    records["id"], records["x"], records["rest"] = range(len(ROWS)), ROWS[:, 0], ROWS[:, 1:]
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"], file["records"] = ROWS, records
        mapped, joined = np.load(tmp_path / "rows.npy", mmap_mode="r"), (ROWS[:, 0], ROWS[:, 1:])
        for rows in [mapped, joined, file["rows"]]:
            check(hetrun.kmeans(rows, init=tuple(ROWS[:3])), ROWS, ROWS[:3])
        for rows in [records, file["records"]]:
            check(hetrun.kmeans(rows, init=ROWS[:3], columns=["x", "rest"]), ROWS, ROWS[:3])


def test_a_frame_keeps_its_labels_and_init_is_matched_by_name(hetrun):
    frame = FRAME.assign(name="a", y=FRAME.y.astype("Float64"))
    frame.iloc[5, 1] = pd.NA
    fit = hetrun.kmeans(frame, init=FRAME[:3], columns=["z", "x", "y"], drop_missing=True)
    check(fit, ROWS[:, [2, 0, 1]], ROWS[:3, [2, 0, 1]], kept=np.arange(len(ROWS)) != 5)
    assert list(fit.centres.columns) == ["z", "x", "y"]
    assert fit.labels.index.equals(FRAME.index) and fit.labels.iloc[5] == -1
    again = hetrun.kmeans(FRAME[6:9], init=pd.concat([fit.centres] * 2), iterations=0)
    assert again.labels.equals(fit.labels[6:9])


def test_only_a_table_with_names_is_refused_for_a_column_that_counts_the_rows(hetrun):
    frame = FRAME.reset_index()
    with pytest.raises(ValueError, match=r"'index' .* out with columns=\['x', 'y', 'z'\], or keep"):
        hetrun.kmeans(frame, 2)
    for fit in hetrun.kmeans(frame, 2, columns=frame.columns), hetrun.kmeans(frame.to_numpy(), 2):
        assert np.count_nonzero(np.diff(fit.labels)) == 1


def test_tensors_come_back_as_tensors(run_once):
    script = """
        import hetrun, torch
        fit = hetrun.kmeans(torch.tensor([[0.0, 1, 8, 9], [2, 2, 4, 4]]).T, init=[[0, 0], [9, 9]])
        assert fit.centres[fit.labels].tolist() == [[0.5, 2], [0.5, 2], [8.5, 4], [8.5, 4]]
        assert torch.equal(fit.sizes, torch.tensor([2, 2])) and fit.inertia == 1
    """
    execute(run_once, script, python=os.environ.get("HETRUN_TORCH_PYTHON", "/usr/bin/python3"))


def test_spare_clusters_give_a_warning(hetrun):
    with pytest.warns(hetrun.JobWarning, match="k is 3, but the number of distinct rows is 2"):
        assert sorted(hetrun.kmeans([True, False, True, True], 3).sizes) == [0, 1, 3]


def changed(value):
    rows = ROWS.copy()
    rows[4, 1] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (ROWS, {}, "needs the number of clusters as k"),
        (ROWS, {"k": 2.0}, "k must be a whole number"),
        (ROWS[:2], {"k": 3}, "k is 3, but the number of rows is only 2"),
        (ROWS[:0], {"k": 1}, "rows is empty"),
        (ROWS[None], {"k": 1}, "rows must have the shape"),
        (ROWS * 1j, {"k": 1}, "rows is complex"),
        (FRAME.assign(name="a"), {"k": 1}, "the column 'name' of rows"),
        ([2**60 + 1, 0], {"k": 1}, "rows has the integer 1152921504606846977"),
        (changed(np.nan), {"k": 2}, "rows[4, 1] is missing (NaN); drop_missing=True"),
        (changed(-np.inf), {"k": 2}, "rows[4, 1] is -inf"),
        (FRAME.assign(y=changed(np.nan)[:, 1]), {"k": 2}, "position 4 in the column 'y' of rows"),
        (ROWS, {"k": 2, "seed": -1}, "seed must be from 0"),
        (ROWS, {"k": 2, "iterations": 2**32}, "iterations must be"),
        (ROWS, {"k": 2, "tolerance": np.nan}, "tolerance must be"),
        (ROWS, {"k": 2, "drop_missing": "no"}, "drop_missing must be"),
        (ROWS, {"n_clusters": 2}, "no keyword n_clusters; it is called k"),
        (ROWS, {"k": 2, "init": ROWS[:3]}, "k is 2, but init has the shape (3, 3)"),
        (ROWS, {"init": ROWS[:3, :2]}, "init must have the shape (k, 3)"),
        (ROWS, {"init": changed(np.nan)[:5]}, "init[4, 1] must be a number"),
        (FRAME, {"init": FRAME[["x", "y"]]}, "init has no column 'z'"),
        (FRAME, {"k": 2, "columns": ["x", "w"]}, "columns has 'w', but rows has only"),
        (ROWS, {"k": 2, "columns": [0]}, "columns needs rows to be a DataFrame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(hetrun, rows, keywords, message):
    with pytest.raises(ValueError) as refusal:
        hetrun.kmeans(rows, **keywords)
    assert message in str(refusal.value)


# A signal handler causes the fault. The master waits for it, so the fit cannot end first.
FIT = """
    import json, os, signal, sys, time, numpy as np, hetrun
    from pathlib import Path
    options, iterations, fault = json.loads(sys.argv[1])
    def cause_fault(*_):
        events = [json.loads(line) for line in open("events.jsonl")]
        if sum(event["event"] == "round_finished" for event in events) < 3:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        elif fault == "kill":
            workers = [it for it in events if it["event"] == "worker_started" and it["rank"] == 1]
            os.kill(workers[0]["pid"], signal.SIGKILL)
        else:
            (folder,) = Path("saved").iterdir()
            (folder / "stop").touch()
            # A thread looks for that file between any two of its beats.
            (heartbeat,), beats = folder.glob("*/heartbeat"), set()
            while len(beats) < 3:
                beats.add(heartbeat.read_bytes())
                time.sleep(0.01)
    rows = np.load("rows.npy")
    with hetrun.Runtime(reproducible=True, events="events.jsonl", **options):
        if fault and hetrun.rank() == 0:
            signal.signal(signal.SIGALRM, cause_fault)
            cause_fault()
        fit = hetrun.kmeans(rows, 40, seed=3, tolerance=0, iterations=iterations)
        np.savez(f"fit{hetrun.rank()}.npz", **vars(fit))
"""


def run_fit(run, iterations, ranks=None, fault=None, code=0, **options):
    """Also runs the command on the same rows, for `check_bits`."""
    if not (run.folder / "rows.npy").exists():
        rows = np.random.default_rng(1).random((500 * iterations, 8), np.float32)
        np.save(run.folder / "rows.npy", rows)
        settings = ["-k40", "--seed=3", "--tolerance=0", f"--iterations={iterations}"]
        files = ["-o", "centres.npy", "--labels", "labels.npy", "--report", "command.json"]
        run("kmeans", "rows.npy", *settings, *files, "--reproducible")
    return execute(run, FIT, json.dumps([options, iterations, fault]), ranks=ranks, code=code)


def check_bits(run, ranks):
    for rank in range(ranks):
        fit = np.load(run.folder / f"fit{rank}.npz")
        for name in "centres", "labels":
            assert_array_equal(fit[name], np.load(run.folder / f"{name}.npy"), strict=True)
        for name, value in run.json("command.json")["result"].items():
            assert_array_equal(fit[name], value)


def test_ranks_share_the_rows_and_all_get_the_commands_bits(run):
    options = {"devices": "cpu:1,cpu:1,cpu:1", "schedule": "static", "cpu_schedule": "static"}
    job = run_fit(run, 10, ranks=3, report="report.json", trace="trace.json", **options)
    check_bits(run, ranks=3)
    report = run.json("report.json")
    assert report["app"] == "kmeans" and report["result"] == run.json("command.json")["result"]
    assert {device["rank"] for device in report["devices"] if device["share"] > 0.3} == {0, 1, 2}
    assert run.json("trace.json")["traceEvents"] and job.stdout == ""


def test_opencl_gives_the_commands_bits(run_once, opencl):
    run_fit(run_once, 3, devices=opencl, device_memory="100MiB")
    check_bits(run_once, ranks=1)


def test_a_killed_worker_changes_nothing(run_once):
    options = {"devices": "cpu:1,cpu:1", "schedule": "static"}
    assert "JobWarning: the worker" in run_fit(run_once, 100, 2, fault="kill", **options).stderr
    assert len(run_once.events("worker_failed")) == 1
    check_bits(run_once, ranks=2)


def test_a_stopped_fit_continues_at_its_round_on_other_ranks(run_once):
    job = run_fit(run_once, 100, ranks=2, fault="stop", code=75, checkpoint="saved")
    assert "stopped by the stop file" in job.stderr
    (folder,) = (run_once.folder / "saved").iterdir()
    run_fit(run_once, 100, checkpoint="saved")
    check_bits(run_once, ranks=1)
    rounds = [event["round"] for event in run_once.events("round_finished")]
    assert rounds == list(range(1, run_once.json("command.json")["rounds"] + 1))
    assert not folder.exists()


LAUNCHED = """
import os, signal, time, numpy as np, hetrun
def hang_once(*_):
    if open("events.jsonl").read().partition("sum_finished")[2].count("round_finished") < 3:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        os.rename("hang", "hung")
        time.sleep(100)
rows = np.random.default_rng(1).random((100_000, 8))
first = hetrun.kmeans(rows, 40, iterations=2)
if hetrun.rank() == 1 and os.path.exists("hang"):
    signal.signal(signal.SIGALRM, hang_once)
    hang_once()
np.save(f"centres{hetrun.rank()}.npy", first.centres)
second = hetrun.kmeans(rows, init=first.centres, tolerance=0, iterations=150)
np.save(f"labels{hetrun.rank()}.npy", second.labels)
"""


def test_under_launch_a_silent_rank_costs_neither_a_finished_fit_nor_a_saved_round(run_once):
    run = run_once
    (run.folder / "script.py").write_text(LAUNCHED)
    (run.folder / "hang").touch()
    options = [
        "-n2",
        "--heartbeat-timeout=2",
        "--events=events.jsonl",
        "--checkpoint-interval=0.001",
    ]
    program = ["--program", "--", sys.executable, "script.py"]
    run.launch(*options, *program, env=environment(run.mpi)).finish()
    # On a busy machine, rank 0 may have been silent for as long before.
    assert any("nothing was heard from rank 1" in it["cause"] for it in run.events("job_lost"))
    assert (run.folder / "hung").exists()
    assert [it["state"] for it in run.events("sum_finished")].count("done") == 2
    assert run.events("generation_started")[-1]["round"] > 1
    rows, start = (
        np.random.default_rng(1).random((100_000, 8)),
        np.load(run.folder / "centres1.npy"),
    )
    expected = KMeans(40, init=start, n_init=1, tol=0, max_iter=150).fit(rows)
    assert_array_equal(np.load(run.folder / "labels1.npy"), expected.labels_)


def test_an_error_on_one_rank_reaches_all_and_the_runtime_goes_on(run):
    script = """
        import numpy as np, hetrun, pytest
        rows, rank = np.random.default_rng(0).random((500, 2)), hetrun.rank()
        gap = np.where(np.arange(500)[:, None] == 7, np.nan, rows)
        for message, arguments in [
            ("k must be", (rows, [2, "two"][rank])),
            ("k differs between rank 0 and rank 1", (rows, 2 + rank)),
            ("on rank 0, but .499, 2. on rank 1", (rows[rank:], 2)),
            ("rows differs between rank 0 and rank 1", (rows + 1.7e9 + rank, 2)),
            ("rows differs between rank 0 and rank 1", (rows + rank * np.eye(500, 2, -37), 2)),
            ("rows.7, 0. is missing", (gap, 2)),
        ]:
            with pytest.raises(ValueError, match=message):
                hetrun.kmeans(*arguments)
        assert np.allclose(hetrun.kmeans(rows * (1 + 1e-13 * rank), 1).centres, rows.mean(0))
        total = hetrun.Kernel("real term(const real *item, long j) { return item[j]; }")
        assert np.allclose(total(rows, outputs=2), rows.sum(0))
    """
    execute(run, script, ranks=2)


# Each call would take a minute or more: the first in the master's seeding, the second in a round.
INTERRUPTED = """
    import os, re, signal, sys, threading, time, numpy as np, hetrun
    def handlers():
        return re.findall("Sig(?:Cgt|Ign).*", open("/proc/self/status").read())
    def interrupt():
        await_function("run")
        time.sleep(1)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)
    rows, rank = np.random.default_rng(0).random((600_000, 32), np.float32), hetrun.rank()
    hetrun.kmeans(rows[:9], 1)
    before, files = handlers(), len(os.listdir("/proc/self/fd"))
    for keywords in {"k": 500_000}, {"init": rows[:200_000]}:
        sent = []
        if rank == int(sys.argv[1]):
            threading.Thread(target=interrupt).start()
        try:
            hetrun.kmeans(rows, **keywords)
        except KeyboardInterrupt:
            print("interrupted")
        # This fit waits for every rank to have left the long one.
        assert np.allclose(hetrun.kmeans(rows[:99], 1).centres, rows[:99].mean(0))
        assert all(time.monotonic() - it < 20 for it in sent)
    assert handlers() == before and len(os.listdir("/proc/self/fd")) == files
    assert not open(f"/proc/self/task/{os.getpid()}/children").read()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_stops_all_ranks_and_leaves_nothing_behind(run_once, ranks):
    script = AWAIT_FUNCTION + textwrap.dedent(INTERRUPTED)
    job = execute(run_once, script, ranks - 1, ranks=ranks if ranks > 1 else None)
    assert job.stdout.count("interrupted") == 2 * ranks and job.stderr == ""
    assert [path.name for path in run_once.folder.iterdir()] == ["script.py"]
