"""The N-body examples, which give their term once, as source, and outlive their workers."""

import shutil
import signal
import time

import numpy as np
import pytest

from support.harness import ROOT, parent_of, wait_for

BUILD = {
    "c": "$MPICC -Wall -Wextra -Werror -O2 nbody.c $(pkg-config --cflags --libs hetrun) -lm",
    "f90": "$MPIFORT -Wall -Werror nbody.f90 $(pkg-config --cflags --libs hetrun-fortran)",
}
ABORT = ROOT / "tests/support/programs/abort.c"
STATIC = "$(pkg-config --cflags --libs --static hetrun | sed s/-lhetrun/-l:libhetrun.a/)"

# With LD_PRELOAD, keeps a program from its Nth sum for as long as the file `hold-N` is there.
# A program that waits makes the file `held`.
HOLD = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

int hetrun_run(void *runtime, void *sum) {
    static int calls;
    char name[32];
    sprintf(name, "hold-%d", ++calls);
    if (access(name, F_OK) == 0) fclose(fopen("held", "w"));
    while (access(name, F_OK) == 0) usleep(5000);
    return ((int (*)(void *, void *))dlsym(RTLD_NEXT, "hetrun_run"))(runtime, sum);
}
"""


def hold_at(run, *sums):
    """The environment in which a program waits before those sums, and the file for each."""
    (run.folder / "hold.c").write_text(HOLD)
    run.spawn(["cc", "-shared", "-fPIC", "hold.c", "-o", "hold.so", "-ldl"]).finish()
    holds = [run.folder / f"hold-{number}" for number in sums]
    for hold in holds:
        hold.touch()
    return {"LD_PRELOAD": str(run.folder / "hold.so")}, holds


@pytest.fixture(params=["c/nbody.c", "fortran/nbody.f90"])
def nbody(request, build):
    build(BUILD[request.param.split(".")[1]] + " -o nbody", request.param, needs=["gfortran"])


def start(run, *words, ranks=2, env=None):
    (run.folder / "events.jsonl").unlink(missing_ok=True)
    command = [*run.mpi.launcher(ranks), run.folder / "nbody", *words]
    return run.spawn([*command, "reproducible=true", "events=events.jsonl"], env)


def final_stars(job):
    assert "ok: " in job.finish().stdout
    return (job.folder / "stars.bin").read_bytes()


def first_stars(count):
    places = np.arange(count)[:, None] * [37, 53, 71] % [101, 103, 107] / 100
    return np.c_[places, np.full(count, 1 / count)]


def assert_is_numpys(stars, count, steps):
    places, velocities = first_stars(count)[:, :3], 0
    for _ in range(steps):
        gaps = places[None] - places[:, None]
        squares = (gaps**2).sum(axis=2, keepdims=True) + 0.05**2
        velocities += 1e-3 * (gaps / squares**1.5).sum(axis=1) / count
        places += 1e-3 * velocities
    assert abs(places - first_stars(count)[:, :3]).max() > 1e-6
    assert abs(np.frombuffer(stars).reshape(-1, 4)[:, :3] - places).max() < 1e-13


def test_the_stars_move_as_in_numpy_on_any_ranks(run, nbody):
    stars = final_stars(start(run, 1200, 4, "devices=cpu", ranks=3))
    assert_is_numpys(stars, 1200, 4)
    assert final_stars(start(run, 1200, 4, "devices=cpu:1,cpu:2", ranks=1)) == stars


def test_killed_workers_change_no_byte(run, nbody):
    words = [3000, 25, "devices=cpu:1,cpu:1"]
    expected = final_stars(start(run, *words))
    env, holds = hold_at(run, 20, 40, 60)
    job, killed = start(run, *words, env=env), set()
    for sums, hold in zip([1, 3, 4], holds, strict=True):
        wait_for(lambda sums=sums: len(run.events("sum_finished")) >= sums)
        # The last start on each device names its present worker.
        pids = {event["device"]: event["pid"] for event in run.events("worker_started")}
        killed |= {pid for pid in set(pids.values()) - killed if job.signal(pid, signal.SIGKILL)}
        hold.unlink()
    assert final_stars(job) == expected
    assert len(killed) >= 2 and "killed by signal 9" in job.stdout


def test_a_launch_carries_the_stars_over_a_lost_rank_and_a_stop(run, nbody):
    """The programs answer a stop with hetrun_abort."""
    options = ["-n2", "--devices=cpu:1", "--reproducible", "--checkpoint=saved"]
    words = ["--program", "--", "./nbody", 3000, 25]
    expected = final_stars(run.launch(*options, *words))
    (run.folder / "stars.bin").unlink()
    kept = [run.folder / f"saved/hetrun-results-{number}" for number in [1, 2]]
    env, holds = hold_at(run, 10, 20)
    job = run.launch(*options, *words, env=env)
    wait_for(kept[0].exists)
    job.signal(job.pids_named("nbody")[-1], signal.SIGKILL)
    holds[0].unlink()
    wait_for(kept[1].exists)
    job.process.send_signal(signal.SIGTERM)
    wait_for(lambda: list(run.folder.glob("saved/*/order")))
    holds[1].unlink()
    assert "restart 1 of 3" in job.finish(75).stderr and "stopped by SIGTERM" in job.stderr
    assert "error: stopped" not in job.stderr
    assert final_stars(run.launch(*options, *words)) == expected


def test_a_launch_does_not_take_an_abort_for_a_loss(run, build):
    build(BUILD["c"] + " -o nbody", "c/nbody.c")
    job = run.launch("-n2", "--program", "--", "./nbody", 10, 1, "colour=red").finish(2)
    assert "there is no option 'colour'" in job.stderr and "restart 1" not in job.stderr


def test_an_abort_waits_until_the_launcher_has_read_the_cause(run, nbody, stop_at):
    """MPICH's launcher may drop what it has not read. `stop_at` removes its token at MPI_Abort."""
    held, [hold] = hold_at(run, 1)
    env = stop_at(run, 0, "MPI_Abort", delay_s=600)
    env["LD_PRELOAD"] += " " + held["LD_PRELOAD"]
    job = start(run, 10, 1, "memory-limit=1", ranks=1, env=env)
    wait_for((run.folder / "held").exists)
    [launcher] = map(parent_of, job.pids_named("nbody"))
    job.signal(launcher, signal.SIGSTOP)
    hold.unlink()
    time.sleep(0.5)
    token = run.folder.parent / "not-yet-stopped"
    assert token.exists()
    job.signal(launcher, signal.SIGCONT)
    assert "memory" in job.finish(2).error() and not token.exists()


def test_an_abort_shows_its_cause_through_a_full_pipe_and_beside_a_reading_thread(run, build):
    build("$MPICC -pthread abort.c $(pkg-config --cflags --libs hetrun) -o abort", str(ABORT))
    script = "./abort 2>&1 >out | { until [ -e full ]; do sleep 0.05; done; sleep 1.5; cat; }"
    job = run.spawn(["bash", "-o", "pipefail", "-c", script]).finish(2, timeout=60)
    assert job.stdout.lstrip("x").startswith("hetrun: error: ")
    assert (run.folder / "out").read_text() == "buffered"


@pytest.mark.parametrize("launch", [1, 9], ids=["under-a-master", "in-a-split-sum"])
def test_a_sticky_error_on_the_stand_in_changes_no_byte(run, nbody, stand_in, launch):
    words = [40, 6, "devices=gpu"]
    expected = final_stars(start(run, *words, env=stand_in))
    assert_is_numpys(expected, 40, 6)
    token = run.folder / "token"
    token.touch()
    job = start(run, *words, env={**stand_in, "STAND_IN_FAULT": f"sticky:0:{launch}:{token}"})
    assert final_stars(job) == expected
    assert not token.exists() and "warning: the worker of device cuda:0" in job.stdout
    assert len(run.events("worker_failed")) == 1


def test_the_command_gives_the_same_bits(run, build):
    build(BUILD["c"] + " -o nbody", "c/nbody.c")
    moved = np.frombuffer(final_stars(start(run, 900, 1, "devices=cpu"))).reshape(-1, 4)
    lines = (run.folder / "nbody.c").read_text().split("PULL[] =")[1].split('";')[0]
    (run.folder / "pull.c").write_text(lines.replace('"', "").replace("\\n", ""))
    np.save(run.folder / "in.npy", first_stars(900))
    words = ["--input=in.npy", "--targets=in.npy", "--param=SOFT=0.05", "--param=AXIS=1"]
    run("kernel", "pull.c", *words, "--reproducible", "--bound=400", "--devices=cpu", "-o", "y.npy")
    pull = np.load(run.folder / "y.npy")
    assert (moved[:, 1] == first_stars(900)[:, 1] + 1e-3 * (1e-3 * pull)).all()


def test_a_static_program_is_its_own_worker(run, build):
    libraries = build(f"$MPICC nbody.c {STATIC} -lm -o nbody; ldd nbody", "c/nbody.c")
    assert "libhetrun" not in libraries
    job = start(run, 100, 2, "devices=cpu")
    assert_is_numpys(final_stars(job), 100, 2)
    assert job.stdout.count("ok") == 1 and job.stderr == ""


def test_a_library_without_its_worker_says_so(run, build, installed):
    shutil.copy(installed(run.mpi) / "lib/libhetrun.so.0", run.folder)
    line = "$MPICC nbody.c -I$PREFIX/include ./libhetrun.so.0 -Wl,-rpath,$PWD -lm -o nbody"
    build(line, "c/nbody.c")
    job = run.spawn([run.folder / "nbody", 10, 1, "devices=cpu"]).finish(None)
    assert f"needs the program {run.folder}/hetrun/hetrun-worker" in job.stderr
