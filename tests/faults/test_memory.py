"""A job whose memory grows is kept under its limit. The limits are those of real cgroups."""

import os
import uuid
from pathlib import Path

import pytest

from support.gpt2 import published, result
from support.harness import require, wait_for

MIB = 1 << 20
WATCHED = ["--events", "events.jsonl", "--report", "report.json"]
ONE = ["--devices", "cpu:1", *WATCHED]
# 1,000 MiB in all.
LEAKY = ["--items", "1000", "--item-ms", "1", "--leak-kib", "1024"]


class Cgroup:
    """A group of 350 MiB without swap."""

    def __init__(self, folder, limit_name):
        self.folder, self.limit_name = folder, limit_name
        self.enter = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', folder / "cgroup.procs"]

    def set_limit(self, limit):
        (self.folder / self.limit_name).write_text(str(limit))
        for name in ["memory.swappiness", "memory.swap.max"]:
            if (self.folder / name).exists():
                (self.folder / name).write_text("0")

    def count(self, key, *names):
        """One of the kernel's own counts, from whichever of those files this version has."""
        (path,) = [self.folder / name for name in names if (self.folder / name).exists()]
        return int(dict(line.split() for line in path.read_text().splitlines())[key])

    def kills(self):
        return self.count("oom_kill", "memory.oom_control", "memory.events")


@pytest.fixture
def cgroup(run_once):
    """Under version 1 or 2."""
    name = f"hetrun-test-{uuid.uuid4().hex}"
    for parent, limit in [("memory", "memory.limit_in_bytes"), ("", "memory.max")]:
        folder = Path("/sys/fs/cgroup", parent, name)
        if os.access(folder.parent / "cgroup.procs", os.W_OK):
            folder.mkdir()
            try:
                require((folder / limit).exists(), "a memory controller")
                group = Cgroup(folder, limit)
                group.set_limit(350 * MIB)
                yield group
            finally:
                for job in run_once.jobs:
                    job.end()
                wait_for(lambda folder=folder: not (folder / "cgroup.procs").read_text())
                folder.rmdir()
            return
    require(False, "a writable cgroup")


def actions(run):
    return [event["action"] for event in run.events("memory_low")]


def test_a_growing_app_is_killed_without_prevention_and_finishes_with_it(cgroup, run_once):
    options = [*LEAKY, *ONE, "--max-restarts", "0"]
    job = run_once.triangle(*options, prefix=cgroup.enter)
    assert cgroup.kills() == 0 and actions(run_once).count("replace_worker") >= 2
    assert job.stderr.count("its worker is replaced") == 1
    report = run_once.json("report.json")
    assert report["metrics"]["succeeded_without_retries"] and not run_once.events("worker_failed")
    assert 150 * MIB < report["devices"][0]["peak_memory_bytes"] < 350 * MIB

    job = run_once.triangle(*options, "--memory-limit", "off", prefix=cgroup.enter, code=1)
    assert "out of memory" in job.error() and cgroup.kills() == 1


def test_workers_of_several_ranks_share_one_limit(cgroup, run_once):
    devices = ["--devices", "cpu:1,cpu:1"]
    run_once.triangle(*LEAKY, *devices, *WATCHED, ranks=3, prefix=cgroup.enter)
    assert cgroup.kills() == 0 and "replace_worker" in actions(run_once)


@pytest.mark.parametrize(
    "option,env", [(["--memory-limit", "300MiB"], {}), ([], {"SLURM_MEM_PER_NODE": "300"})]
)
def test_a_batch_jobs_limit_is_kept_without_a_cgroup(run_once, option, env):
    run_once.triangle(*LEAKY, *ONE, *option, env=env)
    assert {event["limit_bytes"] for event in run_once.events("memory_low")} == {300 * MIB}
    assert run_once.json("report.json")["devices"][0]["peak_memory_bytes"] < 300 * MIB


def test_an_input_that_workers_share_counts_once(run_once):
    options = ["--items", "400", "--item-ms", "2", "--leak-kib", "64", "--input-mib", "50"]
    devices = ["--devices", "cpu:1,cpu:1,cpu:1,cpu:1", "--memory-limit", "200MiB"]
    run_once.triangle(*options, *devices, *WATCHED)
    assert not actions(run_once)


def test_chunks_shrink_before_they_take_too_much(cgroup, run_once):
    """The first chunk has 8 items and takes 80 MiB. The second would have all the other 56.

    A slow first chunk is followed by small ones anyway, so the job is repeated until one is quick.
    """
    options = ["--items", "64", "--block", "64", "--scratch-kib", "10240", *ONE]

    def run_for_actions():
        run_once.triangle(*options, prefix=cgroup.enter)
        assert cgroup.kills() == 0
        return set(actions(run_once))

    assert wait_for(run_for_actions) == {"shrink_chunks"}


def test_a_chunk_that_cannot_fit_is_given_up_before_the_kill(cgroup, run_once):
    """The guard acts two memory checks before the limit, too late for a rank that is held up.

    The job is therefore tried up to four times. Without the guard, the kernel kills every one.
    """
    options = ["--items", "450", "--chunk", "450", "--item-ms", "4", "--leak-kib", "1024", *ONE]
    # Otherwise the chunk would end early.
    options += ["--cpu-schedule", "static", "--partition", "input"]

    def runs_without_a_kill():
        (run_once.folder / "events.jsonl").unlink(missing_ok=True)
        kills = cgroup.kills()
        job = run_once.start_triangle(*options, "--max-restarts", "0", prefix=cgroup.enter)
        job.process.wait(120)
        is_alive = cgroup.kills() == kills
        job.finish(0 if is_alive else 1)
        return is_alive

    assert any(runs_without_a_kill() for _ in range(4))
    assert actions(run_once)[0] == "abort_chunk"


def test_chunks_shrink_after_a_kill_for_memory(cgroup, run_once):
    """No trend foretells a first chunk of 800 MiB."""
    options = ["--items", "16", "--block", "8", "--chunk", "8", "--fault", "gorge", *ONE]
    run_once.triangle(*options, prefix=cgroup.enter)
    (failure,) = run_once.events("worker_failed")
    assert "out of memory" in failure["cause"]


def test_cached_files_and_a_tight_fit_raise_no_alarm(cgroup, run_once):
    with (run_once.folder / "holes").open("w") as file:
        file.truncate(100 * MIB)
    options = ["--items", "40", "--hold-mib", "300", "--leak-kib", "16", "--read", "holes", *ONE]
    job = run_once.start_triangle(*options, "--checkpoint", "saved", prefix=cgroup.enter)
    job.finish()
    cached = [cgroup.count(f"{age}_file", "memory.stat") for age in ["active", "inactive"]]
    assert sum(cached) > 20 * MIB, "the cache never filled the group"
    assert not actions(run_once) and "warning" not in job.stderr


@pytest.mark.parametrize(
    "growth,kills", [(["--master-mib-per-s", "80"], 0), (["--hold-mib", "400"], 2)]
)
def test_a_job_that_needs_more_saves_and_says_how_much(cgroup, run_once, growth, kills):
    options = ["--items", "6000", *ONE, "--checkpoint", "saved"]
    job = run_once.triangle(*options, "--item-ms", "5", *growth, prefix=cgroup.enter, code=75)
    assert "stopped by the memory limit" in job.stderr and cgroup.kills() >= kills
    assert kills or cgroup.kills() == 0
    status = run_once.json("saved/status.json")
    assert (status["state"], status["stopped_by"]) == ("stopped", "memory")
    assert 1.5 * 350 * MIB <= status["needs_memory_bytes"] <= 4 * 350 * MIB
    cgroup.set_limit(status["needs_memory_bytes"])
    run_once.triangle(*options, *growth, prefix=cgroup.enter)
    assert (run_once.json("report.json")["resumed_share"] > 0) == (kills == 0)
    assert "needs_memory_bytes" not in run_once.json("saved/status.json")


def test_a_model_that_fits_once_but_not_twice_is_offloaded(cgroup, run_once):
    """Its weights are 328 MB, and each worker sees the whole group free when it starts."""
    arguments, expected = published("distilbert/distilgpt2")
    loss = expected["score"]["distilgpt2"]["loss"]
    cgroup.set_limit(600 * MIB)
    devices = ["--devices=cpu:1,cpu:1", "--weights=1,1", "--micro-batch-size=1"]
    run_once("gpt2", "score", *arguments, *devices, prefix=cgroup.enter)
    assert cgroup.kills() == 0
    assert all(device["offload"] for device in run_once.json("report.json")["devices"])
    assert result(run_once)["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_stated_limit_is_checked_before_the_work_starts(run_once):
    job = run_once.triangle("--outputs", "100000000", "--memory-limit", "100MiB", code=2)
    assert "needs 800 MB of memory" in job.error()
    assert "auto, off or a size" in run_once.triangle("--memory-limit", "much", code=2).error()
