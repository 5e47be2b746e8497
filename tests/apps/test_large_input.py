"""Tables that are large beside the memory limit stay on the disk, and leave nothing there."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from test_tables import SUMS, kernel, save

from support.harness import require, wait_for

MIB = 1 << 20
JOB = ["kernel", "own.c", "-o", "out.npy", "--quiet"]


def table(mebibytes, columns=8):
    """Small whole numbers, whose sums are exact in any order."""
    shape = (mebibytes * MIB // 8 // columns + 1, columns)
    return np.random.default_rng(3).integers(0, 100, shape, dtype="i1").astype(float)


def write(path, rows, **options):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("rows", data=rows, **options)
    elif path.suffix == ".npz":
        np.savez(path, rows)
    else:
        np.save(path, np.asarray(rows, **options))


def largest_process_bytes(job):
    """The most that any of the job's processes has had resident, mapped files included."""
    most = 0
    while not job.has_ended():
        for pid in job.pids():
            with contextlib.suppress(OSError, TypeError):
                status = Path(f"/proc/{pid}/status").read_text()
                if status.startswith("Name:\thetrun"):
                    most = max(most, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
        time.sleep(0.01)
    return most


@pytest.mark.parametrize(
    "name,options",
    [
        ("in.npy", {}),
        ("in.npy", {"order": "F"}),
        ("in.npz", {}),
        ("in.h5", {"chunks": True, "shuffle": True}),
        ("in.h5", {"chunks": (1 << 20, 1)}),
    ],
    ids=["mapped", "by-column", "npz", "chunked", "tall-chunks"],
)
def test_a_table_larger_than_the_limit(run_once, name, options):
    run, rows = run_once, table(160)
    write(run.folder / name, rows, **options)
    save(run, "real term(const real *item, long j) { return item[j % 8] * j; }", "own.c")
    (run.folder / "tmp").mkdir()
    limit = ["--memory-limit", "128MiB", "--devices", "cpu:2"]
    env = {"TMPDIR": str(run.folder / "tmp")}
    # With few outputs, a worker could read the whole table before a busy machine gives a turn to
    # the thread that drops the pages.
    job = run.start(*JOB, "--input", name, "--outputs", "2048", *limit, env=env)
    assert 0 < largest_process_bytes(job) < 128 * MIB
    assert "warning" not in job.finish().stderr
    assert (
        np.load(run.folder / "out.npy").tolist()
        == (np.tile(rows.sum(0), 256) * np.arange(2048)).tolist()
    )
    assert not list((run.folder / "tmp").glob("hetrun-input*"))
    (run.folder / name).unlink()


@pytest.mark.parametrize("options", [{"chunks": (150, 100)}, {}], ids=["chunked", "contiguous"])
def test_large_targets_keep_their_rows_beside_large_items(run_once, options):
    items, targets = table(9, 1000), table(20, 1000)[::-1]
    write(run_once.folder / "in.npy", items)
    write(run_once.folder / "at.h5", targets, **options)
    source = "real term(const real *item, const real *target) { return item[7] * target[999]; }"
    found = kernel(run_once, "--targets", "at.h5", source=source, items="in.npy")
    assert found == (items[:, 7].sum() * targets[:, 999]).tolist()


@pytest.mark.parametrize("precision", ["f64", "f32"], ids=["mapped", "converted"])
def test_a_rank_that_cannot_see_the_rows_gets_a_copy(run, precision):
    require(run.spawn(["unshare", "-m", "true"]).process.wait() == 0, "the right to mount")
    rows = table(20, 64)
    write(run.folder / "in.npy", rows)
    write(run.folder / "other.npy", rows + 1)
    save(run, SUMS, "own.c")
    # The last rank finds another file under the name, and none of the master's open files.
    (run.folder / "empty").mkdir()
    hide = """case "$OMPI_COMM_WORLD_RANK$PMI_RANK" in
        0) echo $$ >master ;;
        2) until [ -s master ]; do sleep 0.01; done
           mount --bind other.npy in.npy && mount --bind empty /proc/$(cat master)/fd || exit ;;
    esac; exec "$@" """
    wrapper = ["unshare", "-m", "sh", "-c", hide, "sh", run.program()]
    options = ["--input", "in.npy", "--outputs", "64", "--precision", precision]
    options += ["--schedule", "static", "--devices", "cpu:1,cpu:1,cpu:1", "--report", "report.json"]
    # UCX would reach the master's shared memory through those files.
    run.spawn([*run.mpi.launcher(3), *wrapper, *JOB, *options], {"UCX_TLS": "sysv,self"}).finish()
    assert np.load(run.folder / "out.npy").tolist() == rows.sum(0).tolist()
    assert [device["chunks"] > 0 for device in run.json("report.json")["devices"]] == [True] * 3


def start_long_job(run, *inputs, env=None):
    write(run.folder / "in.npy", table(9))
    save(run, "real term(const real *item, long j) { return cos(item[0] * j); }", "own.c")
    job = run.start(*JOB, *inputs, "--outputs", "9999999", "--events", "events.jsonl", env=env)
    wait_for(lambda: any(event["done"] for event in run.events("progress")))
    return job


def test_the_copy_of_several_files_is_on_a_disk_and_has_no_name(run_once):
    def is_in_memory(path):
        return subprocess.check_output(["stat", "-f", "-c", "%T", path]).strip() == b"tmpfs"

    require(is_in_memory("/dev/shm") and not is_in_memory("/var/tmp"), "a disk at /var/tmp")
    job = start_long_job(run_once, *["--input=in.npy"] * 2, env={"TMPDIR": "/dev/shm"})
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in job.pids())
    assert re.search(r" /var/tmp/hetrun-input\w+ \(deleted\)", maps)


def test_a_mapped_file_that_changes_fails_the_job(run_once):
    run = run_once
    job = start_long_job(run, "--input", "in.npy")
    os.truncate(run.folder / "in.npy", 1000)
    assert "in.npy changed" in job.finish(1).error() and not (run.folder / "out.npy").exists()


def test_a_folder_that_cannot_take_the_rows_is_named(run_once):
    run = run_once
    write(run.folder / "in.npy", table(20))
    save(run, SUMS, "own.c")
    job = [*JOB, "--input", "in.npy", "--outputs", "8"]
    env = {"TMPDIR": "/no/such/folder"}
    message = run(*job, "--precision", "f32", env=env, code=1).error()
    assert "/no/such/folder" in message and "set TMPDIR" in message


@pytest.mark.parametrize("name", ["in.csv", "in.npy", "in.h5"])
def test_the_widest_rows(run_once, name):
    rows = table(9, 16_384)
    if name == "in.csv":
        header = ",".join(f"c{column}" for column in range(16_384))
        np.savetxt(run_once.folder / name, rows, "%d", ",", header=header, comments="")
    else:
        write(
            run_once.folder / name, rows, **({"order": "F"} if "npy" in name else {"chunks": True})
        )
    assert kernel(run_once, "--outputs", "16384", items=name) == rows.sum(0).tolist()


def test_too_wide_a_table_is_refused_by_its_header(run_once):
    np.save(run_once.folder / "in.npy", np.full((2, 16_385), np.nan))
    refusal = kernel(run_once, "--outputs", "1", items="in.npy", code=2)
    assert "16385 columns, and the limit is 16384" in refusal
