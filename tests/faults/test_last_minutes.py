"""No finished work is lost at a job's end, and signals and the walltime are always heard."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support.harness import wait_for
from support.scheduler import StandIn

SAVED = ["--checkpoint", "saved", "--events", "events.jsonl", "--report", "report.json"]
GRID = ["--origin=-20,-20,-20", "--counts=40,40,40", "--reproducible"]


def status(run):
    return run.json("saved/status.json")


@pytest.fixture
def mapping(run_once, molecule):
    """A job without its output's name, and a check that a rerun only has to write that output."""
    run, job = run_once, ["coulomb", molecule, *GRID, "--devices", "cpu:1,cpu:1"]
    run(*job, "-o", "expected.npy")
    os.mkfifo(run.folder / "pipe.npy")

    def check_rerun():
        run(*job, *SAVED, "-o", "map.npy")
        assert run.json("report.json")["resumed_share"] == 1
        assert (run.folder / "map.npy").read_bytes() == (run.folder / "expected.npy").read_bytes()

    return [*job, *SAVED], check_rerun


@pytest.mark.parametrize("ranks,partition", [(None, "both"), (3, "output"), (3, "input")])
def test_a_write_that_fails_loses_no_sums(run_once, mapping, ranks, partition):
    job, check_rerun = mapping
    (run_once.folder / "full.npy").symlink_to("/dev/full")
    failed = run_once(*job, "-o", "full.npy", "--partition", partition, ranks=ranks, code=1)
    assert "No space left" in failed.error()
    assert (status(run_once)["state"], status(run_once)["saved"]) == ("failed", 1)
    check_rerun()


def test_sums_that_fail_their_check_are_not_saved(run_once):
    (run_once.folder / "token").touch()
    job = ["--fault", "nan", "--fault-token", "token", "--reproducible", "--devices=cpu:1", *SAVED]
    assert "NaN" in run_once.triangle(*job, code=1).error()
    run_once.triangle(*job)


def test_a_save_that_hangs_does_not_hold_up_a_job_that_has_written_its_output(run_once, mapping):
    run, (job, _) = run_once, mapping
    # Only the sums are so long.
    (run.folder / "hang.c").write_text(
        "#include <fcntl.h>\n#include <unistd.h>\nint fdatasync(int file) {"
        "while (lseek(file, 0, SEEK_END) > 100000)"
        '{ creat("hanging", 0600); pause(); } return 0; }'
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "hang.c", "-o", "hang.so"], cwd=run.folder, check=True
    )
    running = run.start(*job, "-o", "pipe.npy", env={"LD_PRELOAD": "./hang.so"})
    wait_for((run.folder / "hanging").exists)
    run.spawn(["cmp", "pipe.npy", "expected.npy"]).finish(timeout=30)
    running.finish(timeout=30)


def test_a_folder_that_is_removed_during_the_write_gets_the_sums_again(run_once, mapping):
    run, (job, check_rerun) = run_once, mapping
    running = run.start(*job, "-o", "pipe.npy")
    wait_for(lambda: run.events("checkpoint_saved"))
    (run.folder / "saved").rename(run.folder / "gone")
    wait_for(lambda: run.events("checkpoint_saved")[1:], 20)
    running.end()
    assert "belongs to another job" in run.triangle(*SAVED, code=2).error()
    check_rerun()


def test_a_kill_during_a_long_write_loses_no_sums(run_once, mapping):
    job, check_rerun = mapping
    running = run_once.start(*job, "-o", "pipe.npy")
    wait_for(lambda: run_once.events("checkpoint_saved"))
    running.end()
    check_rerun()


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_write_that_outlasts_the_walltime_is_left_to_the_next_job(run_once, mapping, ranks):
    job, check_rerun = mapping
    stopped = run_once(*job, "-o", "pipe.npy", "--walltime", "6", ranks=ranks, code=75)
    assert "stopped by the walltime, with 100.0% saved" in stopped.stderr
    assert status(run_once)["stopped_by"] == "walltime"
    check_rerun()


def test_such_a_job_is_resubmitted_but_not_for_ever(run_once, mapping):
    pbs, words = StandIn(run_once), [run_once.program(), "launch", "--resubmit", "$0", "--"]
    command = shlex.join(map(str, [*words, *mapping[0], "-o", "pipe.npy"])).replace("'$0'", '"$0"')
    script = f'#!/bin/bash\n#PBS -l walltime=6\ncd "$PBS_O_WORKDIR"\nexec {command}\n'
    assert "resubmitted as" in pbs.start(script).finish(75).stderr
    assert "ask for more walltime" in pbs.start(pbs.submitted.read_text()).finish(75).stderr


def test_a_training_job_saves_before_its_last_step(run_once, tiny):
    run_once(*tiny.train("--steps=30", "--global-batch-size=5", *SAVED[:4]))
    assert [event["round"] for event in run_once.events("checkpoint_saved")] == [30]


@pytest.mark.parametrize("receiver", ["master", "rank 2", "launch"])
def test_a_signal_ends_a_write_that_blocks(run_once, mapping, receiver):
    run, (job, check_rerun) = run_once, mapping
    if receiver == "launch":
        running = run.launch("--", *job, "-o", "pipe.npy")
    else:
        running = run.start(*job, "-o", "pipe.npy", ranks=3)
    wait_for(lambda: run.events("checkpoint_saved"))
    pids = [event["pid"] for event in run.events("rank_started")]
    pid = {"master": pids[0], "rank 2": pids[-1], "launch": running.process.pid}[receiver]
    running.signal(pid, signal.SIGTERM)
    assert "stopped by SIGTERM" in running.finish(75).stderr
    check_rerun()


def test_a_rank_that_is_lost_during_the_write_does_not_fail_the_job(run_once, mapping):
    run, (job, _) = run_once, mapping
    running = run.start(*job, "-o", "pipe.npy", "--heartbeat-timeout", "1", ranks=3)
    wait_for(lambda: run.events("checkpoint_saved"))
    running.signal(run.events("rank_started")[1]["pid"], signal.SIGSTOP)
    time.sleep(2)
    run.spawn(["cmp", "pipe.npy", "expected.npy"]).finish(timeout=30)
    assert "nothing was heard from rank 1" in running.finish().stderr
    assert status(run)["state"] == "done"


def test_the_last_round_of_an_iterative_job_is_kept_too(run_once):
    run = run_once
    np.save(run.folder / "rows.npy", np.random.default_rng(0).random((3000, 4)))
    job = ["kmeans", "rows.npy", "-k", "9", "--reproducible", "-o", "centres.npy", "--labels"]
    run(*job, "expected.npy")
    (run.folder / "full.npy").symlink_to("/dev/full")
    assert "No space left" in run(*job, "full.npy", *SAVED, code=1).error()
    run(*job, "labels.npy", *SAVED)
    assert run.json("report.json")["resumed_share"] == 1
    assert (run.folder / "labels.npy").read_bytes() == (run.folder / "expected.npy").read_bytes()


def test_the_sums_are_saved_before_a_long_reduce(run_once, stop_at):
    run = run_once
    job = ["--outputs", "8000000", "--items", "40", "--partition", "input", *SAVED]
    slow = ["--item-ms", "30", "--devices", "cpu:1,cpu:1", "--heartbeat-timeout", "2"]
    run.triangle(*job, *slow, ranks=3, env=stop_at(run, 1, "MPI_Ireduce", 9), code=1)
    run.triangle(*job)
    assert run.json("report.json")["resumed_share"] == 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_walltime_ends_a_wait_for_the_input(run_once, ranks):
    os.mkfifo(run_once.folder / "in.pqr")
    stopped = run_once("coulomb", "in.pqr", *SAVED, "--walltime", "2", ranks=ranks, code=75)
    assert stopped.stderr.count("stopped by the walltime before the work began") == 1
    assert [path.name for path in run_once.folder.iterdir()] == ["in.pqr"]


def test_a_launch_does_not_try_again_after_that(run_once):
    os.mkfifo(run_once.folder / "in.pqr")
    stopped = run_once.launch("--walltime", "3", "--", "coulomb", "in.pqr").finish(75)
    assert "restart" not in stopped.stderr


@pytest.mark.parametrize("ranks,receiver", [(None, 0), (3, 0), (3, 2)])
def test_a_signal_ends_a_wait_for_the_input(run, ranks, receiver):
    os.mkfifo(run.folder / "in.pqr")
    note = 'echo $$ >../pid${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-0}}; exec "$@"'
    launcher = run.mpi.launcher(ranks) if ranks else []
    job = run.spawn([*launcher, "sh", "-c", note, "sh", run.program(), "coulomb", "in.pqr", *SAVED])
    # This returns once the master has opened the pipe, and so all ranks catch signals.
    with open(run.folder / "in.pqr", "w"):
        job.signal(int((run.folder.parent / f"pid{receiver}").read_text()), signal.SIGTERM)
        assert "stopped by SIGTERM before the work began" in job.finish(75).stderr


def test_a_launch_starts_a_job_again_that_alone_got_such_a_signal(run_once):
    run = run_once
    os.mkfifo(run.folder / "in.pqr")
    running = run.launch("--events", "events.jsonl", "--", "coulomb", "in.pqr")
    with open(run.folder / "in.pqr", "w"):
        (mpirun,) = [event["pid"] for event in wait_for(lambda: run.events("job_launched"))]
        rank = Path(f"/proc/{mpirun}/task/{mpirun}/children").read_text().split()[-1]
        running.signal(int(rank), signal.SIGTERM)
        wait_for(lambda: run.events("job_lost"), 20)


def test_a_chain_that_waits_for_mpi_stops_before_its_walltime(run_once, stop_at):
    pbs, env = StandIn(run_once), stop_at(run_once, 1, "MPI_Init_thread")
    stopped = pbs.start(pbs.chain("", "walltime=3"), env=env).finish(75, timeout=30)
    assert "stopped by the walltime" in stopped.stderr


@pytest.mark.parametrize("walltime,code", [("5", 75), ("600", 0)])
def test_a_full_stderr_holds_up_no_job_and_loses_no_text(run_once, walltime, code):
    """The job waits a second for the reader, and then must save some work in half the walltime."""
    run = run_once
    os.mkfifo(run.folder / "pipe")
    pipe = os.open(run.folder / "pipe", os.O_RDWR | os.O_NONBLOCK)
    filled = os.write(pipe, bytes(1 << 20))
    job = ["--items", "9999" if code else "99", "--item-ms", "5", "--walltime", walltime, *SAVED]
    job += ["--devices", "cpu:1"]
    running = run.start_triangle(*job, prefix=["sh", "-c", 'exec "$@" 2>pipe', "sh"])
    wait_for(lambda: run.events("job_finished"), 20)
    if code == 0:
        os.read(pipe, filled)
    running.finish(code, timeout=20)
    assert status(run)["saved"] > 0 if code else b"running on" in os.read(pipe, filled)
    os.close(pipe)


def test_a_slow_reader_of_the_events_holds_up_no_work_and_misses_nothing(run_once, molecule):
    run = run_once
    os.mkfifo(run.folder / "pipe")
    options = ["--events", "pipe", "--heartbeat-timeout", "1", "-o", "map.npy"]
    job = run.start("coulomb", molecule, *GRID, *options, ranks=2)
    wait_for((run.folder / "map.npy").exists)
    time.sleep(2.5)
    events = [json.loads(line)["event"] for line in (run.folder / "pipe").read_text().splitlines()]
    assert (events[0], events[-1]) == ("rank_started", "job_finished")
    job.finish()


@pytest.mark.parametrize("option,code", [("--report", 75), ("--events", 0), ("--trace", 0)])
def test_a_signal_ends_a_wait_for_the_reader_of_a_record(run_once, molecule, option, code):
    run = run_once
    os.mkfifo(run.folder / "pipe")
    job = run.start("coulomb", molecule, *GRID, "-o", "map.npy", *SAVED[:2], option, "pipe")
    wait_for((run.folder / "map.npy").exists)
    job.process.send_signal(signal.SIGTERM)
    job.finish(code, timeout=30)


def test_a_launch_goes_on_when_its_checkpoint_folder_is_removed(run_once):
    run, hold = run_once, run_once.folder / "hold"
    hold.touch()
    job = ["--items", "3000", "--item-ms", "3", "--slow-token", hold, *SAVED]
    job += ["--heartbeat-timeout", "1", "--checkpoint-interval", "0.2", "--devices", "cpu:1"]
    running = run.launch("--", *job, program="hetrun-test-app")
    wait_for(lambda: run.events("checkpoint_saved"))
    (run.folder / "saved").rename(run.folder / "gone")
    shutil.rmtree(run.folder / "gone", ignore_errors=True)
    time.sleep(3)
    (run.folder / "saved/stop").touch()
    assert "saved was removed" in running.finish(75).stderr
    assert not run.events("job_lost")
    saved = status(run)["saved"]
    run.triangle("--items", "3000", *SAVED)
    assert run.json("report.json")["resumed_share"] == pytest.approx(saved) and saved > 0


def test_an_idle_device_saves_again_when_the_folder_is_removed(run_once):
    run = run_once
    job = ["--items", "3000", "--item-ms", "3", "--devices=cpu:1,cpu:1", "--weights=1,19", *SAVED]
    running = run.start_triangle(*job, "--checkpoint-interval", "0.1")
    run.await_progress(0.2, running)
    (run.folder / "saved").rename(run.folder / "gone")
    wait_for((run.folder / "saved/status.json").exists)
    (run.folder / "saved/stop").touch()
    running.finish(75)
    saved = status(run)["saved"]
    assert "missing" not in run.triangle("--items", "3000", *SAVED).stderr
    assert run.json("report.json")["resumed_share"] == pytest.approx(saved) and saved > 0.2


def test_a_launch_knows_its_job_in_a_folder_that_was_emptied_as_it_started(run_once, molecule):
    run, job = run_once, [*GRID, "-o", "pipe.npy", *SAVED]
    run("coulomb", molecule, *GRID, "-o", "expected.npy", *SAVED)
    for name in ["in.pqr", "pipe.npy"]:
        os.mkfifo(run.folder / name)
    running = run.launch("--start-timeout", "5", "--", "coulomb", "in.pqr", *job)
    with open(run.folder / "in.pqr", "w") as pipe:
        shutil.rmtree(run.folder / "saved/generation-000001")
        pipe.write(molecule.read_text())
    time.sleep(6)
    assert not run.events("job_lost")
    run.spawn(["cmp", "pipe.npy", "expected.npy"]).finish(timeout=30)
    running.finish()


def test_a_launch_goes_on_when_the_folder_cannot_be_made_again(run_once):
    run = run_once
    job = ["--items", "1000", "--item-ms", "5", "--devices", "cpu:1", "--heartbeat-timeout", "1"]
    job += ["--checkpoint", "scratch/saved", "--events", "events.jsonl"]
    running = run.launch("--", *job, program="hetrun-test-app")
    wait_for(lambda: run.events("generation_started"))
    (run.folder / "scratch").rename(run.folder / "unmounted")
    running.finish()
    assert not run.events("job_lost") and not (run.folder / "scratch").exists()


def test_a_job_whose_folder_has_gone_for_good_claims_no_save(run_once):
    run, job = run_once, ["--items", "9999", "--item-ms", "5", "--checkpoint-interval", "0.1"]
    running = run.start_triangle(*job, "--checkpoint", "scratch/saved", "--events", "events.jsonl")
    wait_for(lambda: run.events("checkpoint_saved"))
    (run.folder / "scratch").rename(run.folder / "unmounted")
    wait_for(lambda: "cannot save" in running.stderr, 20)
    running.process.terminate()
    assert "% saved" not in running.finish(75).stderr


def test_a_finished_jobs_folder_serves_another_job(run_once):
    run = run_once
    run.triangle("--items", "500", *SAVED)
    other = ["--items", "9000", "--outputs", "3", *SAVED]
    (run.folder / "events.jsonl").unlink()
    running = run.start_triangle(*other, "--item-ms", "5")
    run.await_progress(1e-9, running)
    (run.folder / "saved/stop").touch()
    assert "warning" not in running.finish(75).stderr
    assert "belongs to another job" in run.triangle("--items", "500", *SAVED, code=2).error()
    run.triangle(*other)
    assert run.json("report.json")["resumed_share"] > 0
