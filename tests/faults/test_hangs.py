"""A rank that freezes, at whatever moment, hangs no job. SIGSTOP stands in for the frozen node."""

import os
import random
import signal
import subprocess

import numpy as np
import pytest

from support.harness import BUILDS, ROOT, parent_of, wait_for

TRIALS = range(int(os.environ.get("HETRUN_TEST_TRIALS", 3)))
QUICK = ["--heartbeat-timeout", "2"]
OUTPUTS = ["centres.npy", "labels.npy"]
ROUNDS = 12


@pytest.fixture(scope="module")
def clustering(tmp_path_factory):
    """The arguments of a job of many short rounds, and the bytes that it gives undisturbed."""
    folder = tmp_path_factory.mktemp("clustering")
    np.save(folder / "rows.npy", np.random.default_rng(0).random((20_000, 16)))
    job = ["kmeans", folder / "rows.npy", "-k", "40", "--iterations", str(ROUNDS), "--reproducible"]
    job += ["-o", OUTPUTS[0], "--labels", OUTPUTS[1], "--devices", "cpu:1,cpu:1"]
    subprocess.run([BUILDS[0].folder / "hetrun", *job, "--quiet"], cwd=folder, check=True)
    return job, [(folder / name).read_bytes() for name in OUTPUTS]


def written(run):
    return [(run.folder / name).read_bytes() for name in OUTPUTS]


def has_stopped(run):
    return not (run.folder.parent / "not-yet-stopped").exists()


def launch(run, job, env, ranks=3):
    options = ["-n", ranks, "--start-timeout", "8", "--events", "events.jsonl", *QUICK]
    return run.launch(*options, "--", *job, env=env).finish()


@pytest.mark.parametrize(
    "rank,function,count",
    [(1, "MPI_Ireduce", 4), (1, "MPI_Ibcast", 5), (2, "MPI_Isend", 2), (0, "MPI_Isend", 3)],
)
def test_a_launch_goes_on_after_a_rank_has_frozen(
    run_once, clustering, stop_at, rank, function, count
):
    job, expected = clustering
    launch(run_once, job, stop_at(run_once, rank, function, count), ranks=4)
    assert has_stopped(run_once) and run_once.events("job_lost")
    assert written(run_once) == expected


@pytest.mark.parametrize("seed", TRIALS)
def test_a_rank_that_freezes_at_a_random_time_changes_no_byte(run, clustering, stop_at, seed):
    rng = random.Random(f"{run.mpi.name} {seed}")
    function, count, delay_s = rng.choice(
        [
            ("MPI_Init_thread", 1, rng.uniform(0, 0.4)),
            ("MPI_Isend", rng.randint(1, 4), rng.uniform(0, 0.02)),
            ("MPI_Ibcast", rng.randint(1, ROUNDS), rng.uniform(0, 0.01)),
            ("MPI_Ireduce", rng.randint(1, ROUNDS), rng.choice([0, rng.uniform(0, 0.002)])),
            ("MPI_Ireduce", ROUNDS, rng.uniform(0, 0.1)),
            ("MPI_Finalize", 1, rng.uniform(0, 0.03)),
        ]
    )
    ranks, (job, expected) = rng.choice([2, 3, 3, 4]), clustering
    env = stop_at(run, rng.randrange(ranks), function, count, delay_s)
    print(env["STOP_AT"])
    launch(run, [*job, "--checkpoint-interval", rng.choice([0.01, 60])], env, ranks)
    assert has_stopped(run) and written(run) == expected


@pytest.mark.parametrize("rank,function", [(1, "MPI_Finalize"), (1, "exit"), (0, "exit")])
def test_a_rank_that_freezes_at_the_end_does_not_hang_mpirun(
    run, clustering, stop_at, rank, function
):
    job, expected = clustering
    run.start(*job, *QUICK, ranks=3, env=stop_at(run, rank, function)).finish(timeout=60)
    assert has_stopped(run) and written(run) == expected


def test_a_rank_that_hears_of_the_end_before_its_reduce_is_over_leaves_in_order(run, tmp_path):
    source, library = ROOT / "tests/support/programs/late_reduce.c", tmp_path / "late_reduce.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    job = ["ep", "--class", "S", "--devices", "cpu:1,cpu:1", "--schedule", "static", "--quiet"]
    assert run(*job, ranks=3, env={"LD_PRELOAD": str(library)}).stderr == ""


def test_the_ranks_in_a_reduce_save_when_another_has_frozen(run, stop_at):
    """With so many outputs, no rank can leave the reduce before the others have entered it."""
    options = ["--checkpoint", "saved", "--report", "report.json", "--devices", "cpu:1,cpu:1"]
    rows = np.random.default_rng(0).random((4000, 64))
    np.save(run.folder / "rows.npy", rows)
    np.save(run.folder / "first.npy", rows[:2000])
    job = ["kmeans", "rows.npy", "--init", "first.npy", "-o", "centres.npy", *options]
    env = stop_at(run, 1, "MPI_Ireduce")
    failed = run(*job, *QUICK, "--schedule", "static", ranks=3, env=env, code=1)
    assert "nothing was heard from rank 1" in failed.error()
    run(*job, "--iterations", "300")
    assert run.json("report.json")["resumed_share"] > 0


def test_exec_ends_although_a_programs_parent_was_stopped(run_once):
    run, wait = run_once, "until [ -e go ]; do sleep 0.05; done"
    job = run.start("exec", "--devices=cpu:1", "--events=events.jsonl", "--", "sh", "-c", wait)
    pid = wait_for(lambda: run.events("worker_started"))[0]["pid"]
    job.signal(parent_of(pid), signal.SIGSTOP)
    (run.folder / "go").touch()
    job.finish(timeout=30)
