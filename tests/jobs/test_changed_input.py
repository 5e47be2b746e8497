"""A job whose input file changes fails, and keeps nothing that it computed from the new bytes."""

import os
import signal
import subprocess

import numpy as np
import pytest
from test_rounds import BYTES, SAVING, expected, result, start

from support.harness import require, wait_for

# 0.3 s a round
SLOW = [*SAVING, "--checkpoint-interval", "0.01", "--item-ms", "3", "--chunk", "10"]
CHANGES = {
    "cp": "cp other bytes",
    "cp -p": "touch -r bytes other; cp -p other bytes",
    "one byte": "printf x | dd of=bytes bs=1 seek=290 conv=notrunc status=none",
    "truncate": ": >bytes",
    "append": "echo >>bytes",
    "rename": "mv other bytes",
    "rename and chmod": "chmod 600 other; touch -r bytes other; mv other bytes",
}


def shell(run, line):
    (run.folder / "other").write_bytes(BYTES[::-1])
    subprocess.run(["sh", "-ec", line], cwd=run.folder, check=True)


def await_save(run):
    wait_for(lambda: any(event.get("share") for event in run.events("checkpoint_saved")))


@pytest.mark.parametrize("change,ranks", [*((it, None) for it in CHANGES), ("truncate", 3)])
def test_the_job_fails_and_its_checkpoint_serves_the_original(run_once, change, ranks):
    run = run_once
    job = start(run, 99, *SLOW, ranks=ranks)
    await_save(run)
    shell(run, CHANGES[change])
    if change == "rename":
        job.signal(run.events("worker_started")[0]["pid"], signal.SIGKILL)
    message = job.finish(1).error()
    assert "the input file " in message and "bytes " in message and job.stdout == ""
    assert "SIGBUS" not in job.stderr and "item" not in message
    assert "belongs to another job" in start(run, 99, *SAVING).finish(2).error()
    (run.folder / "bytes").write_bytes(BYTES)
    start(run, 99, *SAVING).finish()
    assert result(run) == expected(99) and run.json("report.json")["resumed_share"] > 0


def test_a_byte_between_the_samples_is_noticed_though_its_time_is_put_back(run_once):
    path = run_once.folder / "bytes"
    path.write_bytes(bytes(1 << 20))
    job, before = start(run_once, 1, *SLOW), path.stat()
    await_save(run_once)
    job.process.send_signal(signal.SIGSTOP)
    with path.open("r+b") as file:
        file.seek(8000)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    job.process.send_signal(signal.SIGCONT)
    assert "bytes may have changed" in job.finish(1).error()


@pytest.mark.parametrize("change", ["cp", "cp -p", "truncate", "rename"])
def test_a_change_while_the_master_reads(run_once, change):
    shell(run_once, "true")
    job = start(run_once, 2, "--meanwhile", CHANGES[change], "--checkpoint", "saved").finish(1)
    assert "the input file " in job.error() and "bytes " in job.error()
    assert not (run_once.folder / "saved").exists()


def test_new_names_and_modes_harm_nothing(run_once):
    job = start(run_once, 6, *SLOW, "--meanwhile", "chmod 640 bytes", ranks=3)
    for number, line in enumerate(["chmod 600 bytes", "ln bytes a", "mv bytes b", "mv b c; rm a"]):
        run_once.await_progress((number + 0.5) / 6, job)
        shell(run_once, line)
    job.signal(run_once.events("worker_started")[0]["pid"], signal.SIGKILL)
    job.finish()
    assert result(run_once) == expected(6)


def test_a_further_watched_file_ends_the_job_and_is_part_of_its_checkpoint(run_once):
    run, watch = run_once, ["--watch", "weights"]
    shell(run, "echo 1 >weights")
    job = start(run, 99, *SLOW, *watch, ranks=3)
    await_save(run)
    shell(run, "echo 2 >weights")
    assert "weights changed" in job.finish(1).error()
    assert "belongs to another job" in start(run, 99, *SAVING, *watch).finish(2).error()
    assert "cannot read none" in start(run, 1, "--watch", "none").finish(2).error()


def test_a_change_to_one_nodes_own_copy(run):
    (run.folder / "bytes").write_bytes(BYTES)
    shell(run, "cp -p bytes local")
    hide = 'case "$OMPI_COMM_WORLD_RANK$PMI_RANK" in 2) mount --bind local bytes ;; esac; exec "$@"'
    wrapper = ["unshare", "-m", "sh", "-c", hide, "sh", run.program("hetrun-test-rounds")]
    require(run.spawn(["unshare", "-m", "true"]).process.wait() == 0, "the right to mount")
    job = run.spawn([*run.mpi.launcher(3), *wrapper, "bytes", "--rounds", "99", *SLOW])
    await_save(run)
    shell(run, "cp other local")
    assert "bytes changed" in job.finish(1).error()
    start(run, 99, *SAVING).finish()
    assert result(run) == expected(99)


def test_kmeans_writes_no_centres_of_two_files(run_once):
    run, rng = run_once, np.random.default_rng(1)
    for name in ["rows.npy", "next.npy"]:
        np.save(run.folder / name, rng.random((200_000, 4)))
    options = ["-k", "200", "--iterations", "9999", "--tolerance", "0", "--events", "events.jsonl"]
    job = run.start("kmeans", "rows.npy", "-o", "centres.npy", *options)
    wait_for(lambda: run.events("round_finished"))
    shell(run, "cp next.npy rows.npy")
    assert "rows.npy " in job.finish(1).error() and not (run.folder / "centres.npy").exists()
