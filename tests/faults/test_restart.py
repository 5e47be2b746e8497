"""A worker that fails is replaced, and the sum stays right. The test app checks it exactly."""

import os
import random
import signal
import time

import pytest

from support.harness import every_launcher, wait_for

WATCHED = ["--events", "events.jsonl", "--report", "report.json"]
TWO = ["--devices", "cpu:1,cpu:1"]
TRIALS = range(int(os.environ.get("HETRUN_TEST_TRIALS", 3)))


def workers(run):
    """The latest worker of each device."""
    return {event["device"]: event["pid"] for event in run.events("worker_started")}


def await_both_computing(run):
    wait_for(lambda: len(run.events("worker_computing")) == 2)


def patience(fault, seconds):
    """Only a hang needs a short timeout, which a worker on a busy machine may pass too."""
    return ["--stall-timeout", seconds] * (fault == "hang")


@pytest.mark.parametrize("partition", ["both", "input", "output"])
@pytest.mark.parametrize("fault", ["panic", "segfault", "exit", "hang"])
@pytest.mark.quick
def test_one_failure_costs_one_restart(run, fault, partition):
    (run.folder / "token").touch()
    fails = ["--fault", fault, "--fault-item", "600", "--fault-token", "token"]
    division = ["--outputs", "64", "--partition", partition, "--devices", "cpu:2"]
    job = run.triangle(*fails, *division, *patience(fault, 0.5), *WATCHED, ranks=2)
    assert job.stderr.count("warning: the worker of device") == 1
    report = run.json("report.json")
    (device,) = report["devices"]
    assert (device["restarts"], device["state"], len(device["failures"])) == (1, "SUCCEEDED", 1)
    assert report["metrics"]["succeeded_with_retries"] and report["metrics"]["flakiness"] == 25
    states = ["INIT", "HEALTHY", *["UNHEALTHY"] * (fault == "hang"), "FAILED", "INIT", "HEALTHY"]
    changes = run.events("worker_state")
    assert [change["to"] for change in changes] == [*states, "SUCCEEDED"]
    assert [change["from"] for change in changes] == ["UNKNOWN", *states]


def test_a_long_chunk_is_not_a_hang(run_once):
    run_once.triangle("--item-ms", "3", "--chunk", "1000", "--stall-timeout", "0.7", *WATCHED)
    (device,) = run_once.json("report.json")["devices"]
    # The first chunk is ended early, since nothing tells yet how long it should take.
    assert device["chunks"] <= 3 and device["restarts"] == 0


@pytest.mark.parametrize("schedule", ["dynamic", "static", "learned"])
def test_a_frozen_worker_never_holds_up_the_end(run, schedule):
    options = ["--item-ms", "2", "--schedule", schedule, "--stall-timeout", "600"]
    job, let_go = run.start_held_triangle(*options, *TWO, *WATCHED, ranks=3)
    await_both_computing(run)
    run.await_progress(0.01, job)
    assert job.signal(workers(run)[1], signal.SIGSTOP)
    let_go()
    job.finish(timeout=60)
    assert run.events("chunk_recalled") and not run.events("worker_failed")


def test_a_recalled_worker_that_wakes_counts_nothing_twice(run):
    options = [
        "--item-ms",
        "6",
        "--schedule",
        "static",
        "--weights",
        "1,9",
        "--stall-timeout",
        "600",
    ]
    job = run.start_triangle(*options, *TWO, *WATCHED, ranks=3)
    await_both_computing(run)
    run.await_progress(0.1, job)
    job.signal(workers(run)[1], signal.SIGSTOP)
    wait_for(lambda: run.events("chunk_recalled"))
    job.signal(workers(run)[1], signal.SIGCONT)
    job.finish()
    assert run.json("report.json")["devices"][1]["share"] > 0.2


def test_a_device_out_of_restarts_is_retired(run):
    options = ["--item-ms", "2", "--max-restarts", "1", "--schedule", "static"]
    job, let_go = run.start_held_triangle(*options, *TWO, *WATCHED, ranks=3)
    for count in [2, 3]:
        wait_for(lambda count=count: len(run.events("worker_started")) == count)
        job.signal(workers(run)[0], signal.SIGKILL)
    let_go()
    assert "is retired" in job.finish().stderr
    assert [d["state"] for d in run.json("report.json")["devices"]] == ["FAILED", "SUCCEEDED"]


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("fault", ["segfault", "hang"])
@pytest.mark.quick
def test_an_item_that_kills_every_worker_is_named(run, ranks, fault):
    options = ["--fault", fault, "--fault-item", "777", *patience(fault, 0.2)]
    message = run.triangle(*options, *WATCHED, ranks=ranks, code=1).error()
    assert "item 777 (counted from 0) kills every worker" in message
    assert run.json("report.json")["metrics"]["flakiness"] == 100


def test_a_workers_output_can_be_logged_and_shown(run_once):
    options = ["--fault", "chatter", "--devices", "cpu:1", "--item-ms", "0.2", "--log-dir", "logs"]
    assert "chatter" not in run_once.triangle(*options).stderr
    assert "[device0]: chatter\n" in run_once.triangle(*options, "--tee").stderr
    assert (run_once.folder / "logs/attempt_0/0/stderr.log").read_text() == "chatter\n" * 2


def test_a_paused_reader_of_tee_holds_up_no_result_and_loses_no_line(run_once):
    """The lines are more than the reader's pipe holds, and the worker's own pipe takes the rest."""
    (run_once.folder / "one.csv").write_text("1\n")
    (run_once.folder / "talk.c").write_text("""int dprintf(int, const char *, ...);
        real term(const real *item, long j) {
            for (int line = 0; line < 900; line++) dprintf(2, "%99d\\n", line);
            return 1;
        }""")
    words = [
        "kernel",
        "talk.c",
        "--input=one.csv",
        "--outputs=1",
        "--devices=cpu:1",
        "-o",
        "sum.npy",
    ]
    reader = '"$@" 2>&1 >/dev/null | { until [ -e sum.npy ]; do sleep 0.01; done; sleep 1.5; cat; }'
    job = run_once(*words, "--log-dir=logs", "--tee", "--quiet", prefix=["sh", "-c", reader, "sh"])
    lines = [f"{line:99}\n" for line in range(900)]
    assert (run_once.folder / "logs/attempt_0/0/stderr.log").read_text() == "".join(lines)
    assert job.stdout == "".join(f"[device0]: {line}" for line in lines)


@every_launcher
@pytest.mark.parametrize("seed", TRIALS)
def test_signals_at_random_times_change_no_byte(run, protein, seed):
    rng = random.Random(f"{run.mpi.name} {seed}")
    arguments, expected = protein(40_000)
    division = ["--schedule", rng.choice(["dynamic", "static", "learned"])]
    division += ["--partition", rng.choice(["both", "input", "output"])]
    job = run.start(*arguments, *division, "--stall-timeout", "0.7", ranks=rng.choice([2, 3, 4]))
    hits = 0
    for done in sorted(rng.uniform(0, 0.4) * n for n in range(rng.randint(1, 3))):
        run.await_progress(done, job)
        pid = rng.choice(list(wait_for(lambda: workers(run)).values()))
        time.sleep(rng.uniform(0, 0.15))
        hits += job.signal(pid, rng.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP]))
    job.finish()
    assert hits > 0
    assert (run.folder / "map.npy").read_bytes() == expected
