"""A job that cannot go on ends at once, names the cause and leaves no process."""

import os
import signal

import pytest
from harness import wait_for

LONG = ["--items", "100000", "--item-ms", "1", "--events", "events.jsonl"]


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize(
    "fault,cause",
    [
        ("panic", "panicked at tests/apps/src/main.rs"),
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


@pytest.mark.parametrize("fault", ["panic-in-prepare", "panic-in-finish"])
def test_a_panic_on_the_master(run, fault):
    message = run.triangle("--fault", fault, ranks=3, code=1).error()
    assert "rank 0" in message and "as asked" in message


def test_nan_is_flagged_in_a_reproducible_sum(run_once):
    assert "NaN" in run_once.triangle("--fault", "nan", "--reproducible", code=1).error()


@pytest.mark.parametrize("victim", ["mpirun", "master", "rank"])
def test_no_process_outlives_a_kill(run, victim):
    job = run.start_triangle(*LONG, "--devices", "cpu:1,cpu:1", ranks=3)
    wait_for(lambda: len(run.events("worker_started")) == 2)
    ranks = [event["pid"] for event in run.events("rank_started")]
    os.kill(
        {"mpirun": job.process.pid, "master": ranks[0], "rank": ranks[2]}[victim], signal.SIGKILL
    )
    job.finish(None, timeout=20)
