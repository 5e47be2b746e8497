"""Iterative jobs: their state, item outputs and input file outlast faults and stops."""

import json
import random
import shutil
import signal

import numpy as np
import pytest

from support.harness import ROOT, require, wait_for

BYTES = bytes((37 * i * i + 11) % 251 for i in range(300))
SAVING = ["--checkpoint", "saved", "--events", "events.jsonl", "--devices", "cpu:1,cpu:2"]


def expected(rounds, join=np.sum, data=BYTES):
    state, factors = 1, np.arange(len(data)) % 3 + 1
    for _ in range(rounds):
        values = np.frombuffer(data, "u1").astype(int) + state
        total = [join(values * factors), join(values * (factors + 1))]
        state = total[1] % 1009
    return {"sum": total, "items": values.tolist()}


def start(run, rounds, *options, **settings):
    if not (run.folder / "bytes").exists():
        (run.folder / "bytes").write_bytes(BYTES)
    words = ["bytes", "--rounds", rounds, "--report", "report.json", *options]
    return run.start(*words, program="hetrun-test-rounds", **settings)


def result(run):
    report = run.json("report.json")
    shares = report["resumed_share"] + sum(device["share"] for device in report["devices"])
    assert shares == pytest.approx(1)
    return report["result"]


@pytest.mark.parametrize("ranks,schedule", [(None, "dynamic"), (3, "learned"), (4, "static")])
@pytest.mark.quick
def test_each_round_starts_from_the_last(run, ranks, schedule):
    options = ["--schedule", schedule, "--devices", "cpu:1,cpu:2", "--events", "events.jsonl"]
    start(run, 40, *options, ranks=ranks).finish()
    assert result(run) == expected(40) and run.json("report.json")["rounds"] == 40
    assert [event["round"] for event in run.events("round_finished")] == list(range(1, 41))
    done = [event["done"] for event in run.events("progress")]
    assert done == sorted(done) and done[-1] == 1
    start(run, 3, "--min", *options, ranks=ranks).finish()
    assert result(run) == expected(3, np.min)


@pytest.mark.parametrize("seed", [1, 2])
def test_killed_workers_and_killed_jobs_change_nothing(run, seed):
    chance = random.Random(seed)
    options = [*SAVING, "--checkpoint-interval", "0.01", "--item-ms", "0.5", "--max-restarts", "99"]
    for ranks in [3, 2, None]:
        before = len(run.events("checkpoint_saved"))
        job = start(run, 150, *options, ranks=ranks)
        for count in range(2, 12, 3):
            wait_for(lambda: len(run.events("checkpoint_saved")) > before + count)  # noqa: B023
            job.signal(chance.choice(run.events("worker_started")[-2:])["pid"], signal.SIGKILL)
        job.end()
    start(run, 150, *SAVING, ranks=3).finish()
    assert result(run) == expected(150) and run.json("report.json")["resumed_share"] > 1.5 / 150


def test_a_stop_in_the_last_round_keeps_its_item_outputs(run):
    """A round takes 1.5 s, in which the stop must come."""
    job = start(run, 2, *SAVING, "--item-ms", "15", "--chunk", "5", ranks=3)
    run.await_progress(0.501, job)
    (run.folder / "saved" / "stop").touch()
    job.finish(75)
    assert 0.5 < run.json("saved/status.json")["saved"] < 1
    changed = bytearray(BYTES)
    changed[150] ^= 1
    (run.folder / "bytes").write_bytes(changed)
    assert "belongs to another job" in start(run, 2, *SAVING).finish(2).error()
    (run.folder / "bytes").write_bytes(BYTES)
    start(run, 2, *SAVING).finish()
    assert result(run) == expected(2) and run.json("report.json")["resumed_share"] > 0.5
    assert not list((run.folder / "saved").glob("*/g*"))


def test_a_damaged_state_costs_only_the_rounds_since_the_one_before(run_once):
    job = start(run_once, 99, *SAVING, "--item-ms", "0.3", "--checkpoint-interval", "0.01")
    run_once.await_progress(0.1, job)
    (run_once.folder / "saved" / "stop").touch()
    job.finish(75)
    states = list((run_once.folder / "saved").glob("*/*.state"))
    rounds = [json.loads(path.read_bytes().split(b"\n")[0])["round"]["number"] for path in states]
    assert len(states) == 2
    latest = states[rounds.index(max(rounds))]
    latest.write_bytes(latest.read_bytes()[:-1] + b"\x41")
    assert "truncated or corrupt" in start(run_once, 99, *SAVING).finish().stderr
    assert result(run_once) == expected(99)
    assert run_once.events("generation_started")[-1]["round"] == min(rounds)


@pytest.mark.quick
def test_the_stored_checkpoint_of_a_later_round_continues(run_once):
    fixture = ROOT / "tests" / "fixtures" / "checkpoint-rounds-v1"
    shutil.copytree(fixture, run_once.folder / "saved")
    start(run_once, 3, *SAVING).finish()
    assert result(run_once) == expected(3) and run_once.json("report.json")["resumed_share"] > 0.7


def test_a_rank_that_sees_another_file_gets_the_masters(run):
    (run.folder / "bytes").write_bytes(BYTES)
    (run.folder / "other").write_bytes(BYTES[::-1])
    hide = 'case "$OMPI_COMM_WORLD_RANK$PMI_RANK" in 2) mount --bind other bytes ;; esac; exec "$@"'
    wrapper = ["unshare", "-m", "sh", "-c", hide, "sh", run.program("hetrun-test-rounds")]
    require(run.spawn(["unshare", "-m", "true"]).process.wait() == 0, "the right to mount")
    options = ["--rounds", "2", "--weights", "1,1", "--devices", "cpu:1,cpu:1"]
    words = [*wrapper, "bytes", *options, "--report", "report.json"]
    run.spawn([*run.mpi.launcher(3), *words]).finish()
    assert result(run) == expected(2)
