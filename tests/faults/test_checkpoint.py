"""A job saves, stops and continues, whatever has become of its files and its ranks."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from support.harness import OPEN_MPI_5, ROOT, every_launcher, require, wait_for

SAVED = ["--checkpoint", "saved", "--events", "events.jsonl", "--report", "report.json"]
SLOW = ["--item-ms", "5", "--outputs", "64", *SAVED]
QUICK = ["--outputs", "64", *SAVED]
OFTEN = ["--checkpoint-interval", "0.05"]
TWO = ["--devices", "cpu:1,cpu:1"]


def status(run):
    return run.json("saved/status.json")


def sums(run):
    return sorted(run.folder.glob("saved/*/g*.sum"))


def contents(run):
    return {path: path.read_bytes() for path in run.folder.glob("saved/**/*") if path.is_file()}


def stop_partway(run, *options, ranks=3):
    """Returns each device's share. Both have one, and the job is far from its end."""
    (run.folder / "events.jsonl").unlink(missing_ok=True)
    job = run.start_triangle(*QUICK, "--item-ms", "30", *TWO, *options, ranks=ranks)
    wait_for(lambda: len(run.events("worker_computing")) == 2 and run.events("progress"))
    run.await_progress(run.events("progress")[-1]["done"] + 1e-6, job)
    (run.folder / "saved/stop").touch()
    job.finish(75)
    return [device["share"] for device in run.json("report.json")["devices"]]


def resumed_share(run, *options, **launch):
    run.triangle(*QUICK, *options, **launch)
    report = run.json("report.json")
    assert report["resumed_share"] + sum(d["share"] for d in report["devices"]) == pytest.approx(1)
    return report["resumed_share"]


@pytest.mark.parametrize("partition", ["both", "input", "output"])
def test_a_job_continues_on_other_ranks_and_recomputes_nothing(run, protein, partition):
    arguments, expected = protein(120_000)
    saved = 0
    for ranks, division in [(3, ["--partition", partition]), (2, ["--chunk", "1000"])]:
        (run.folder / "events.jsonl").unlink(missing_ok=True)
        job = run.start(*arguments, *division, *SAVED[:2], *SAVED[4:], ranks=ranks)
        run.await_progress(saved + 0.05, job)
        (run.folder / "saved/stop").touch()
        assert "the same command continues" in job.finish(75).stderr
        report = run.json("report.json")
        assert report["resumed_share"] == pytest.approx(saved)
        saved += sum(device["share"] for device in report["devices"])
        assert (status(run)["state"], status(run)["saved"]) == ("stopped", pytest.approx(saved))
        assert not (run.folder / "map.npy").exists() and not (run.folder / "saved/stop").exists()
    run(*arguments, *SAVED[:2], *SAVED[4:], ranks=5)
    report = run.json("report.json")
    assert sum(device["share"] for device in report["devices"]) == pytest.approx(1 - saved)
    assert (run.folder / "map.npy").read_bytes() == expected
    assert status(run)["state"] == "done" and not sums(run)


def tries(run):
    """Open MPI 5 leaves its ranks a quarter of a second, and a busy machine may take that away."""
    for _ in range(6 if run.mpi == OPEN_MPI_5 else 1):
        shutil.rmtree(run.folder / "saved", ignore_errors=True)
        (run.folder / "events.jsonl").unlink(missing_ok=True)
        yield


@every_launcher
@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_saves_and_stops(run, name, ranks):
    # Open MPI's own delays, and its signal handlers safe from OpenCL drivers.
    env = {"OMPI_MCA_odls_base_sigkill_timeout": None, "HWLOC_COMPONENTS": "-opencl"}
    for _ in tries(run):
        job = run.start_triangle(*SLOW, "--items", "5000", *TWO, ranks=ranks, env=env)
        run.await_progress(0.02, job)
        job.process.send_signal(signal.Signals[name])
        if ranks and run.mpi.name == "mpich":
            # Its launcher may lose the status of ranks that it has signalled, for any program.
            job.finish(0 if job.process.wait(120) == 0 else 75)
        else:
            job.finish(None if ranks and name != "SIGUSR1" else 75)
        if status(run)["state"] == "stopped":
            break
    saved = status(run)["saved"]
    assert status(run)["state"] == "stopped" and saved > 0
    assert resumed_share(run, "--items", "5000") == pytest.approx(saved)


@every_launcher
def test_sigterm_saves_before_the_launcher_kills_a_rank_whose_chunk_goes_on(run):
    env = {"OMPI_MCA_odls_base_sigkill_timeout": None}
    for _ in tries(run):
        job = run.start_triangle(*SLOW, "--items", "5000", "--devices", "cpu:1", ranks=2, env=env)
        run.await_progress(0.02, job)
        job.signal(run.events("worker_started")[0]["pid"], signal.SIGSTOP)
        job.process.terminate()
        job.process.wait(120)
        if sums(run):
            break
    assert resumed_share(run, "--items", "5000") > 0


@every_launcher
def test_the_walltime_stops_the_job(run):
    job = run.triangle(*SLOW, "--items", "100000", "--walltime", "0:06", ranks=2, code=75)
    assert "stopped by the walltime" in job.stderr
    assert run.json("report.json")["wall_s"] < 6 and status(run)["saved"] > 0


def test_a_rerun_right_after_a_crash_continues_but_a_second_job_is_refused(run):
    job = run.start_triangle(*SLOW, "--items", "9000", *OFTEN, ranks=2)
    wait_for(lambda: run.events("checkpoint_saved"))
    assert "another job" in run.triangle("--items", "9000", *QUICK[:4], code=2).error()
    assert not job.has_ended() and status(run)["state"] == "running"
    saved = run.events("checkpoint_saved")[-1]["share"]
    job.end()
    assert resumed_share(run, "--items", "9000") >= saved


def test_a_job_that_wakes_after_its_lease_has_lapsed_gives_way(run_once):
    run = run_once
    job = run.start_triangle(*SLOW, "--items", "9000", *OFTEN)
    wait_for(lambda: run.events("checkpoint_saved"))
    job.process.send_signal(signal.SIGSTOP)
    assert resumed_share(run, "--items", "9000") > 0
    job.process.send_signal(signal.SIGCONT)
    assert "another job took over" in job.finish(1).error()
    assert status(run)["state"] == "done"


def truncate(path):
    os.truncate(path, path.stat().st_size - 100)


def flip(at):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[at] ^= 1
        path.write_bytes(data)

    return damage


def dangle(path):
    path.unlink()
    path.symlink_to("/nowhere")


@pytest.mark.parametrize(
    "damage,cause",
    [
        (truncate, "it is truncated"),
        (flip(-100), "its checksum is wrong"),
        (flip(60), "its header is corrupt"),
        (dangle, "No such file"),
        (os.unlink, "files are missing"),
    ],
)
def test_a_damaged_file_costs_only_its_own_chunks(run_once, damage, cause):
    shares = stop_partway(run_once)
    damage(sums(run_once)[0])
    assert resumed_share(run_once) == pytest.approx(shares[1])
    assert cause in run_once.jobs[-1].stderr


def test_a_damaged_manifest_and_status_cost_nothing(run_once):
    shares = stop_partway(run_once)
    for path in run_once.folder.glob("saved/**/*.json"):
        path.write_text('{"ver')
    assert "belongs to another job" in run_once.triangle(*QUICK, "--items", "7", code=2).error()
    assert resumed_share(run_once) == pytest.approx(sum(shares))


def test_files_are_merged_and_pruned_but_no_others_are_touched(run_once):
    run, saved = run_once, 0
    for count in range(1, 5):
        saved += sum(stop_partway(run, "--items", "3000", ranks=None))
        assert len(sums(run)) <= 6
        if count == 1:
            others = ["notes.txt", "generation-000001/g1-device0-1.sum.bak", "generation-7/a.sum"]
            (run.folder / "saved/generation-7").mkdir()
            for name in others:
                (run.folder / "saved" / name).write_text("mine")
    assert any("merged" in path.name for path in sums(run))
    assert resumed_share(run, "--items", "3000") == pytest.approx(saved)
    assert [(run.folder / "saved" / name).read_text() for name in others] == ["mine"] * 3
    assert not (run.folder / "saved/generation-000002").exists()


def test_someone_elses_status_file_is_not_overwritten(run_once):
    (run_once.folder / "generation-000001").mkdir()
    (run_once.folder / "status.json").write_text('{"generation": 7}')
    assert "is not hetrun's" in run_once.triangle("--checkpoint", ".", code=2).error()


FIXTURE = ROOT / "tests/fixtures/checkpoint-v1"
FIXTURE_JOB = [
    "coulomb",
    FIXTURE / "helix.pqr",
    "-o",
    "map.npy",
    "--spacing",
    "12",
    "--reproducible",
]


@pytest.mark.quick
def test_a_version_1_checkpoint_continues(run_once):
    run = run_once
    run(*FIXTURE_JOB)
    expected = (run.folder / "map.npy").read_bytes()
    shutil.copytree(FIXTURE / "saved", run.folder / "saved")
    assert "warning" not in run(*FIXTURE_JOB, *SAVED).stderr
    assert run.json("report.json")["resumed_share"] == pytest.approx(512 / 960)
    assert (run.folder / "map.npy").read_bytes() == expected


@pytest.mark.parametrize(
    "change,difference",
    [
        (lambda job: [*job, "--dielectric", "80"], "--dielectric was 1, and is 80 now"),
        (lambda job: [*job, "--padding", "9"], "the grid was"),
        (lambda job: job[:-1], "--reproducible was on, and is off now"),
        (lambda job: [job[0], "other.pqr", *job[2:]], "the input was 960 items"),
    ],
)
def test_another_jobs_checkpoint_is_refused_and_left_intact(run_once, change, difference):
    run = run_once
    shutil.copytree(FIXTURE / "saved", run.folder / "saved")
    other = (FIXTURE / "helix.pqr").read_text().replace("1.2000", "1.2001", 1)
    (run.folder / "other.pqr").write_text(other)
    before = contents(run)
    assert difference in run(*change(FIXTURE_JOB), *SAVED, ranks=2, code=2).error()
    assert contents(run) == before


@pytest.fixture
def tiny_disk(run_once):
    """A checkpoint folder with room for one file of 100,000 sums, but not for two."""
    folder = run_once.folder / "saved"
    folder.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1200k", "tmpfs", folder])
    require(mount.returncode == 0, "the right to mount")
    yield
    subprocess.run(["umount", "-l", folder], check=True)


def test_a_full_disk_keeps_the_last_good_checkpoint(run_once, tiny_disk):
    run, job_options = run_once, ["--outputs", "100000", "--partition", "both", *SAVED, *OFTEN]
    job = run.start_triangle(*job_options, "--item-ms", "20")
    wait_for(lambda: len(run.events("checkpoint_failed")) > 1)
    (run.folder / "saved/stop").touch()
    assert job.finish(75).stderr.count("No space left") == 1
    with open(run.folder / "saved/filler", "wb", buffering=0) as filler:
        filler.write(bytes(2_000_000))
    assert "No space left" in run.triangle(*job_options, "--item-ms", "0.5").stderr
    (saved,) = run.events("checkpoint_saved")
    assert run.json("report.json")["resumed_share"] == pytest.approx(saved["share"])


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_in_the_middle_of_a_save_harms_nothing(run_once, seed):
    """Here a save outlasts several commits, and one is always in flight."""
    run = run_once
    options = [
        "--outputs",
        "4000000",
        "--items",
        "90",
        "--chunk",
        "1",
        "--partition",
        "both",
        *SAVED,
    ]
    job = run.start_triangle(*options, "--item-ms", "40", "--checkpoint-interval", "0.001")
    wait_for(lambda: len(run.events("checkpoint_saved")) > 1)
    time.sleep(0.013 * seed)
    job.end()
    assert "warning" not in run.triangle(*options).stderr
    assert run.json("report.json")["resumed_share"] > 0
