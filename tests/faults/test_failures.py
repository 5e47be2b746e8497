"""A job that cannot go on ends at once, names the cause and leaves no process."""

import os
import signal
import time
from pathlib import Path

import pytest

from support.harness import every_launcher, parent_of, wait_for

LONG = ["--items", "100000", "--item-ms", "1", "--events", "events.jsonl"]


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize(
    "fault,cause",
    [
        ("panic", "panicked at tests/crates/apps/src/main.rs"),
        ("segfault", "SIGSEGV"),
        ("exit", "exited with status 0"),
        ("no-kernel", "no kernel, as asked"),
    ],
)
def test_a_worker_that_always_fails(run, ranks, fault, cause):
    arguments = ["--fault", fault, "--fault-item", "777", "--events", "events.jsonl"]
    message = run.triangle(*arguments, ranks=ranks, code=1).error()
    assert all(part in message for part in [cause, "rank ", os.uname().nodename, "cpu:"])
    assert cause in run.events("worker_failed")[0]["cause"]
    assert run.events("job_finished")[0]["state"] == "failed"


@every_launcher
@pytest.mark.parametrize("fault", ["panic-in-prepare", "panic-in-finish"])
def test_a_panic_on_the_master(run, fault):
    message = run.triangle("--fault", fault, ranks=3, code=1).error()
    assert "rank 0" in message and "as asked" in message


def test_nan_is_flagged_in_a_reproducible_sum(run_once):
    assert "NaN" in run_once.triangle("--fault", "nan", "--reproducible", code=1).error()


@every_launcher
@pytest.mark.parametrize("victim", ["mpirun", "master", "rank"])
def test_no_process_outlives_a_kill(run, victim):
    job = run.start_triangle(*LONG, "--devices", "cpu:1,cpu:1", ranks=3)
    wait_for(lambda: len(run.events("worker_started")) == 2)
    ranks = [event["pid"] for event in run.events("rank_started")]
    mapped = [line.split()[-1] for line in Path(f"/proc/{ranks[1]}/maps").read_text().splitlines()]
    os.kill(
        {"mpirun": job.process.pid, "master": ranks[0], "rank": ranks[2]}[victim], signal.SIGKILL
    )
    job.finish(None, timeout=20)
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]


@every_launcher
def test_a_silent_rank_ends_the_job(run):
    job = run.start_triangle(*LONG, "--heartbeat-timeout", "1", ranks=2)
    job.signal(wait_for(lambda: run.events("rank_started")[1:])[0]["pid"], signal.SIGSTOP)
    assert "nothing was heard from rank 1" in job.finish(None, timeout=30).error()


def test_a_job_that_is_suspended_whole_loses_nothing(run):
    timeouts = ["--heartbeat-timeout", "1.5", "--stall-timeout", "1.5", "--report", "report.json"]
    job = run.start_triangle("--item-ms", "1", *timeouts, "--events", "events.jsonl", ranks=2)
    run.await_progress(0.1, job)
    pids = job.pids()
    for number, pause in [(signal.SIGSTOP, 3), (signal.SIGCONT, 0)]:
        for pid in pids:
            job.signal(pid, number)
        time.sleep(pause)
    job.finish()
    assert run.json("report.json")["metrics"]["succeeded_without_retries"]


def test_the_master_aborts_only_when_the_launcher_has_read_the_cause(run, stop_at):
    """MPICH's launcher may drop what it has not read. The token goes when the abort begins."""
    env = stop_at(run, 0, "MPI_Abort", delay_s=600)
    job = run.start_triangle(*LONG, "--heartbeat-timeout", "2", ranks=2, env=env)
    wait_for(lambda: len(run.events("rank_started")) == 2)
    master, rank = [event["pid"] for event in run.events("rank_started")]
    launcher = parent_of(master)
    for pid in [launcher, rank]:
        job.signal(pid, signal.SIGSTOP)
    wait_for(lambda: run.events("job_finished"))
    time.sleep(0.3)
    token = run.folder.parent / "not-yet-stopped"
    assert token.exists()
    job.signal(launcher, signal.SIGCONT)
    assert "nothing was heard from rank 1" in job.finish(None).error() and not token.exists()
