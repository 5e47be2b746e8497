"""The agent of `hetrun exec` holds, writes and restores its workers' state. PyTorch is not used."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support import python
from support.harness import ROOT, require, wait_for
from support.scheduler import StandIn

SAVING = ["--checkpoint", "saved"]
OFTEN = [*SAVING, "--checkpoint-interval", "0.05"]
ENDLESS = "train(10**6, step_s=0.01)"


def start(run, code, *options, workers=2, env=None, **more):
    devices = ["--devices", ",".join(["cpu:1"] * workers), "--events", "events.jsonl"]
    program = [sys.executable, ROOT / "tests/torch/plain_worker.py", code]
    variables = python.environment(run.mpi) | {"OPENBLAS_NUM_THREADS": "1"} | (env or {})
    return run.start("exec", *devices, *options, "--", *program, env=variables, **more)


def said(job, word):
    """What each worker has printed after that word, by rank."""
    lines = [line.split() for line in job.stdout.splitlines() if line.startswith(word)]
    return [" ".join(words[2:]) for words in sorted(lines)]


def states(run):
    return sorted(path.parent for path in run.folder.glob("saved/state-*/manifest.json"))


def steps_in(state):
    return [
        it and it["step"] for it in json.loads((state / "manifest.json").read_text())["workers"]
    ]


def await_event(run, job, name, count=1):
    wait_for(lambda: job.has_ended() or len(run.events(name)) >= count)
    assert not job.has_ended(), job.stderr


def test_offload_options_reach_the_workers_and_their_statistics_the_report(run_once):
    code = """
say("options", RANK, __import__("json").dumps(_exec.offload_options()))
for total in (10, 100 + RANK):
    stats = {"prefetch_bytes": total, "peak_resident_bytes": 7000 - ATTEMPT, "stall_s": 0.25}
    _exec.publish_offload_stats(stats)
await_others(0)
if (RANK, ATTEMPT) == (1, 0): die()
"""
    options = ["--enable-tensor-offload", "--device-memory", "2MiB", "--report", "report.json"]
    options += ["--tensor-offload-num-prefetch-layers=auto", "--tensor-offload-pin-memory=false"]
    job = start(run_once, code, *options).finish()
    given = {"enable": True, "device_memory": 2 << 20, "prefetch": "auto", "pin_memory": False}
    assert [json.loads(text) for text in said(job, "options")] == [given] * 4
    found = [worker["offload"] for worker in run_once.json("report.json")["workers"]]
    assert [it["prefetch_bytes"] for it in found] == [200, 202]
    assert [(it["peak_resident_bytes"], it["stall_s"]) for it in found] == [(7000, 0.5)] * 2
    run_once("report", "report.json", "-o", "page.html")
    assert (run_once.folder / "page.html").read_text().count(" resident") == 2

    job = start(run_once, "say(_exec.offload_options())", "--report", "report.json").finish()
    assert job.stdout.split() == ["{}", "{}"]
    assert "offload" not in run_once.json("report.json")["workers"][0]


@pytest.mark.parametrize("ranks", [None, 3])
def test_all_resume_from_the_last_whole_copy_after_a_kill_in_mid_copy(run, ranks):
    """Worker 0 has finished its copy of step 7, and worker 1 has half overwritten a slot."""
    kill = "lambda step: (RANK, ATTEMPT, step) == (1, 0, 7) and (await_file('copied'), die())"
    tell = "lambda step: step == 7 and Path('copied').touch()"
    code = f"train(9, forced=range(9), mid_copy={kill}, after={tell})"
    job = start(run, code, ranks=ranks).finish()
    assert said(job, "resumed") == ["6 memory"] * 2


def test_copies_that_are_due_are_of_one_step_and_two_states_stay_on_disk(run):
    job = start(run, "train(10**6)", *OFTEN, workers=3, ranks=4)
    await_event(run, job, "state_written", 5)
    (run.folder / "saved/stop").touch()
    (step,) = set(said(job.finish(75), "stopped"))
    assert "different steps" not in job.stderr and not run.events("worker_failed")
    older, newest = states(run)
    assert steps_in(newest) == [int(step)] * 3 and len(set(steps_in(older))) == 1
    # One model, and a file of each worker's own.
    assert sorted(path.stat().st_size > 999 for path in newest.glob("*.bin")) == [0, 0, 0, 1]

    job = start(run, f"train({step} + 2)", *SAVING, workers=4).finish()
    assert said(job, "resumed") == [f"{step} disk own"] * 4
    assert f"continuing from a checkpoint at step {step}" in job.stderr
    assert [steps_in(it) for it in states(run)] == [[int(step)] * 3, [int(step) + 2] * 4]


def test_forced_copies_never_change_the_one_that_is_being_written(run_once):
    kill = "lambda step: RANK == 0 and step == 7 * (ATTEMPT + 1) and die()"
    code = f"train(25, size=2_000_000, forced=range(25), mid_copy={kill})"
    job = start(run_once, code, *SAVING, "--checkpoint-interval", "0.001").finish()
    assert len(said(job, "resumed")) == 6 and "state is not" not in job.stderr
    for _ in range(2):
        newest = states(run_once)[-1]
        job = start(run_once, "train(0, size=2_000_000)", *SAVING).finish()
        assert said(job, "resumed") == [f"{steps_in(newest)[0]} disk own"] * 2
        shutil.rmtree(newest)


def test_a_step_that_outlasts_the_usual_patience_is_saved_before_the_walltime(run_once):
    """The job begins to stop after 8 s, and then waits for 5 s at most."""
    job = start(run_once, "train(99, step_s=1.5)", *SAVING, "--walltime", "16").finish(75)
    (step,) = set(said(job, "stopped"))
    assert steps_in(states(run_once)[-1]) == [int(step)] * 2
    assert run_once.json("saved/status.json")["stopped_by"] == "walltime"
    assert [event["state"] for event in run_once.events("job_finished")] == ["stopped"]


@pytest.mark.parametrize("to_all", [False, True])
def test_sigterm_saves_the_next_step_or_else_the_last_copy(run_once, to_all):
    job = start(run_once, ENDLESS, *SAVING)
    await_event(run_once, job, "state_copied")
    # An agent that ran meanwhile would restart the workers that have got their signal before it.
    job.signal(job.process.pid, signal.SIGSTOP)
    for pid in job.pids() if to_all else [job.process.pid]:
        job.signal(pid, signal.SIGTERM)
    job.signal(job.process.pid, signal.SIGCONT)
    job.finish(75)
    step = run_once.events("state_copied")[-1]["step"]
    assert said(job, "stopped") == ([] if to_all else [str(step)] * 2)
    assert steps_in(states(run_once)[-1]) == [step] * 2


def test_a_job_that_is_out_of_restarts_still_writes_its_last_copy(run_once):
    code = "train(9, forced=[4], after=lambda step: step == 5 and die())"
    start(run_once, code, *SAVING, "--max-restarts", "0").finish(1)
    assert steps_in(states(run_once)[-1]) in ([4, 4], [5, 5])


def test_a_killed_job_leaves_no_memory_behind_and_the_next_continues(run_once):
    job = start(run_once, ENDLESS, *OFTEN)
    await_event(run_once, job, "state_written", 2)
    held = []
    for link in Path(f"/proc/{job.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.append(os.readlink(link))
    assert [it for it in held if "hetrun-state" in it] == ["/memfd:hetrun-state (deleted)"] * 4
    job.signal(job.process.pid, signal.SIGKILL)
    job.finish(None)
    step = steps_in(states(run_once)[-1])[0]
    assert (
        said(start(run_once, "train(0)", *SAVING).finish(), "resumed") == [f"{step} disk own"] * 2
    )


def test_a_job_that_was_cut_off_leaves_its_successors_states_alone(run_once):
    job = start(run_once, ENDLESS, *OFTEN)
    await_event(run_once, job, "state_written", 2)
    job.signal(job.process.pid, signal.SIGSTOP)
    step = steps_in(states(run_once)[-1])[0] + 20
    start(run_once, f"train({step})", *SAVING).finish()
    before = states(run_once)
    job.signal(job.process.pid, signal.SIGCONT)
    assert "took over" in job.finish(1).error()
    assert states(run_once) == before and steps_in(before[-1]) == [step] * 2


def test_damage_falls_back_to_the_state_before_and_never_to_a_fresh_start(run_once):
    for steps in (2, 4):
        start(run_once, f"train({steps})", *SAVING).finish()
    older, newest = states(run_once)
    model = max(newest.glob("*.bin"), key=lambda path: path.stat().st_size)
    model.write_bytes(model.read_bytes()[:-1] + b"?")
    job = start(run_once, "train(3)", *SAVING).finish()
    assert said(job, "resumed") == ["2 disk own"] * 2 and f"{newest.name} is damaged" in job.stderr
    assert [steps_in(it) for it in states(run_once)] == [[2, 2], [3, 3]]

    manifest = states(run_once)[-1] / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"step": 3', '"step": 9'))
    next(older.glob("*.bin")).unlink()
    assert "no earlier state is intact" in start(run_once, "train(3)", *SAVING).finish(2).error()
    manifest.write_text('{"version": 2}')
    assert "needs a later hetrun" in start(run_once, "train(3)", *SAVING).finish(2).error()


def test_a_full_disk_keeps_the_last_good_state(run_once):
    require(os.geteuid() == 0, "root")
    start(run_once, "train(2, size=600_000)", "--checkpoint", "before").finish()
    script = (
        "mkdir saved && mount -t tmpfs -o size=1m none saved && cp -r before/* saved && "
        '"$@"; status=$?; cp -r saved after; exit $status'
    )
    prefix = ["unshare", "-m", "sh", "-c", script, "sh"]
    pause = "lambda step: step == 20 and await_file('warned')"
    code = f"train(40, size=600_000, forced=[3], after={pause}); say('trained', RANK, 'all')"
    job = start(run_once, code, *OFTEN, prefix=prefix)
    wait_for(lambda: job.has_ended() or "warning: cannot write step" in job.stderr)
    (run_once.folder / "warned").touch()
    assert said(job.finish(1), "trained") == ["all"] * 2
    assert "cannot write step 40" in job.error() and "step 2 is kept" in job.error()
    assert "warning: cannot write step" in job.stderr and "No space left" in job.error()
    assert len(list(run_once.folder.glob("after/state-*"))) == 1
    job = start(run_once, "train(0, size=600_000)", "--checkpoint", "after").finish()
    assert said(job, "resumed") == ["2 disk own"] * 2


def test_a_job_whose_last_copy_fails_is_not_done(run_once):
    fail = "lambda step: step == 5 and os.write(os.open('/dev/full', os.O_WRONLY), b'x')"
    job = start(run_once, f"train(5, forced=[4], mid_copy={fail})", *SAVING, workers=1).finish(1)
    assert "No space left" in job.error() and "the checkpoint has step 4" in job.error()


def test_the_last_copy_is_written_while_the_script_goes_on(run_once):
    """The copy of step 2 is made while the long write of step 1 is under way."""
    code = """
def capture(files):
    source = lambda n: _saved_state.Source(8, iter([n.to_bytes(8, "little")]))
    return lambda: {f"part{n}": source(n) for n in range(files)}
time.sleep(0.1)
with holder.restore():
    pass
holder.end_step(1, capture(300), is_forced=True, is_in_step=True)
holder.end_step(2, capture(1), is_forced=True, is_in_step=True)
time.sleep(600)
"""
    job = start(run_once, code, *SAVING, "--checkpoint-interval", "0.02", workers=1)
    wait_for(lambda: any(it["step"] == 2 for it in run_once.events("state_written")))
    assert not job.has_ended()


def test_a_state_that_exceeds_the_memory_is_held_on_the_local_disk(run_once):
    kill = "lambda step: (ATTEMPT, step) == (0, 3) and die()"
    code = f"train(4, size=3_000_000, forced=range(4), mid_copy={kill})"
    job = start(run_once, code, *SAVING, env={"SLURM_MEM_PER_NODE": "10"}).finish()
    assert said(job, "resumed") == ["2 scratch"] * 2
    assert steps_in(states(run_once)[-1]) == [4, 4]

    limits = {"SLURM_MEM_PER_NODE": "10", "TMPDIR": "/proc"}
    job = start(run_once, "train(4, size=3_000_000)", env=limits).finish()
    assert "could not copy its state" in job.stderr and "set TMPDIR" in job.stderr


def test_workers_without_a_process_group_keep_their_own_steps(run_once):
    code = "train([3, {}][RANK], step_s=0.01, in_step=False)"
    start(run_once, code.format(30), *SAVING).finish()
    assert steps_in(states(run_once)[-1]) == [3, 30]
    job = start(run_once, code.format(40), *SAVING).finish()
    assert said(job, "resumed") == ["3 disk model own", "30 disk model own"]
    assert steps_in(states(run_once)[-1]) == [3, 40]


def test_a_worker_that_never_saves_gets_a_warning_and_blocks_nobody(run_once):
    job = start(run_once, "train(5, forced=range(5), silent=RANK == 1)", *SAVING).finish()
    assert "worker 1 has not called save()" in job.stderr and not states(run_once)


def test_launch_removes_the_states_in_a_folder_of_its_own(run_once):
    program = [sys.executable, ROOT / "tests/torch/plain_worker.py", "train(3, in_step=False)"]
    words = ["--", "exec", "--devices", "cpu:1", "--events", "events.jsonl", "--", *program]
    run_once.launch(*words, env=python.environment(run_once.mpi)).finish()
    assert run_once.events("state_written") and os.listdir(run_once.folder) == ["events.jsonl"]


def test_launch_resumes_from_disk_after_a_lost_rank_and_saves_on_a_signal(run):
    program = [sys.executable, ROOT / "tests/torch/plain_worker.py", ENDLESS]
    words = ["--", "exec", "--devices", "cpu:1", *OFTEN, "--events", "events.jsonl", "--", *program]
    job = run.launch(*words, env=python.environment(run.mpi))
    await_event(run, job, "state_written")
    job.signal(run.events("rank_started")[1]["pid"], signal.SIGKILL)
    wait_for(lambda: job.has_ended() or said(job, "resumed"))
    assert [it.split()[1] for it in said(job, "resumed")] == ["disk"]
    await_event(run, job, "state_copied", len(run.events("state_copied")) + 1)
    job.signal(job.process.pid, signal.SIGTERM)
    (step,) = said(job.finish(75), "stopped")
    assert steps_in(states(run)[-1]) == [int(step)]


def follow_chain(run, code, *options):
    """The logs of a chain on the stand-in for PBS. Each job stops after 5 s."""
    variables = [f"{name}={value}" for name, value in python.environment(run.mpi).items()]
    program = ["env", *variables, sys.executable, ROOT / "tests/torch/plain_worker.py", code]
    words = [*options, "--", "exec", "--devices", "cpu:1", *SAVING, "--", *program]
    return StandIn(run).follow_chain(words, 10, {})


@pytest.mark.parametrize("steps,jobs", [(0, 1), (3, 2)])
def test_a_chain_ends_when_a_job_has_saved_no_new_step(run_once, steps, jobs):
    logs = follow_chain(run_once, f"train({steps}); time.sleep(600)")
    # On a busy machine, a job may stop before its script has asked for a state.
    assert jobs <= len(logs) <= jobs + 2, logs
    assert "not resubmitted: it has saved no new work; ask for more walltime" in logs[-1], logs
    assert run_once.json("saved/status.json")["saved_step"] == steps


def test_a_program_that_keeps_its_own_checkpoints_is_resubmitted(run_once):
    logs = follow_chain(run_once, "time.sleep(600)", "--max-resubmits", "1")
    assert len(logs) == 2 and "not resubmitted: --max-resubmits is 1" in logs[-1], logs
    assert "saved_step" not in run_once.json("saved/status.json")
