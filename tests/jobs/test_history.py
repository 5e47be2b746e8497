"""What a run leaves in the history, and what the next one takes from it."""

import json
import os
import signal
import time

import pytest

from support.harness import ROOT

KEEP = ["--history", "past"]
TWO = ["--devices", "cpu:1,cpu:1"]
FIXTURE = ROOT / "tests" / "fixtures" / "profile-v1.json"


def listed(run, *options, **settings):
    return json.loads(run("history", "--json", *(options or KEEP), **settings).stdout)


def files(run):
    return sorted((run.folder / "past").iterdir())


def test_a_run_records_its_size_devices_rates_and_phases(run):
    arguments = ["--items", 200, "--outputs", 3, "--item-ms", 2, *TWO, "--report", "report.json"]
    run.triangle(*arguments, *KEEP, ranks=3, env={"PBS_JOBID": "7.pbs"})
    (profile,), report = listed(run), run.json("report.json")
    assert [profile[key] for key in ["app", "state", "items", "outputs", "batch_job_id"]] == [
        *["triangle", "done", 200, 3, "7.pbs"]
    ]
    assert time.time() - 60 < profile["time"] < time.time()
    assert (profile["nodes"], profile["first_node"]["ranks"]) == (1, 3)
    assert profile["peak_memory_bytes"] == report["peak_memory_bytes"]
    for own, reported in zip(profile["devices"], report["devices"], strict=True):
        assert own["pairs_per_s"] * own["busy_s"] == pytest.approx(600 * reported["share"])
        # Each item sleeps for 2 ms, and has three pairs.
        assert own["pairs_per_s"] <= 1500
    work_s = 600 / sum(device["pairs_per_s"] for device in profile["devices"])
    phases_s = profile["start_s"] + work_s + profile["reduce_s"] + profile["finish_s"]
    assert phases_s == pytest.approx(report["wall_s"], rel=0.1)


def test_done_failed_and_stopped_runs_are_listed_in_order(run_once):
    assert "no runs" in run_once("history", *KEEP).stderr
    run_once.triangle(*KEEP)
    run_once.triangle(*KEEP, "--items", 7, "--fault", "panic", code=1)
    run_once.triangle(*KEEP, "--items", 0, code=2)
    slow = ["--items", 9000, "--item-ms", 10, "--checkpoint", "saved", "--events", "events.jsonl"]
    job = run_once.start_triangle(*KEEP, *slow)
    run_once.await_progress(1e-4, job)
    job.signal(job.process.pid, signal.SIGTERM)
    job.finish(75)
    done, failed, stopped = listed(run_once)
    assert (done["cause"], stopped["cause"]) == (None, "SIGTERM") and "as asked" in failed["cause"]
    assert 0 < stopped["computed_rounds"] < 1 and stopped["finish_s"] is None
    rows = [line.split() for line in run_once("history", *KEEP).stdout.splitlines()[1:]]
    assert [row[2:5] for row in rows] == [
        ["triangle", "done", "1000"],
        ["triangle", "failed", "7"],
        ["triangle", "stopped", "9000"],
    ]
    assert " ".join(rows[0][:2]) == time.strftime("%F %T", time.gmtime(done["time"]))


def test_where_the_history_is(run_once):
    def written(*options, **env):
        before = set(run_once.folder.rglob("*.json"))
        base = {"HOME": str(run_once.folder), "XDG_STATE_HOME": None, "HETRUN_HISTORY": None}
        assert run_once.triangle("--quiet", *options, env=base | env).stderr == ""
        new = set(run_once.folder.rglob("*.json")) - before
        return [str(path.parent.relative_to(run_once.folder)) for path in new]

    assert written() == [".local/state/hetrun/history"]
    assert (run_once.folder / ".local/state/hetrun").stat().st_mode & 0o077 == 0
    assert written(XDG_STATE_HOME=str(run_once.folder / "xdg")) == ["xdg/hetrun/history"]
    assert written(HETRUN_HISTORY="a b/c") == ["a b/c"]
    assert written(*KEEP, HETRUN_HISTORY="other") == ["past"]
    assert written("--no-history", *KEEP) == written(HETRUN_HISTORY="") == written(HOME=None) == []


def test_a_named_history_is_private_whatever_the_umask(run_once):
    (run_once.folder / "open").mkdir()
    for name in ["new/past", "open"]:
        run_once.triangle("--history", name, prefix=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    made = [*run_once.folder.glob("new"), *run_once.folder.glob("*/**/*")]
    assert len(made) == 4 and not [path for path in made if path.stat().st_mode & 0o077]


def test_the_first_format_still_opens_and_is_still_written(run_once, molecule):
    (run_once.folder / "past").mkdir()
    (run_once.folder / "past" / "copy.json").write_bytes(FIXTURE.read_bytes())
    run_once("coulomb", molecule, "--spacing", 2, *TWO, *KEEP)
    fixture = json.loads(FIXTURE.read_text())
    old, new = sorted(listed(run_once), key=lambda profile: -profile["items"])
    assert old["items"] == 16090 and old["wall_s"] == pytest.approx(fixture["wall_s"])
    assert set(fixture) <= set(new) and set(fixture["devices"][0]) <= set(new["devices"][0])


def edited(path, **changes):
    return json.dumps(json.loads(path.read_text()) | changes)


DAMAGES = {
    "empty": (lambda path: path.write_text(""), "damaged: EOF"),
    "cut": (lambda path: path.write_text(path.read_text()[:300]), "at line"),
    "binary": (lambda path: path.write_bytes(bytes(range(256))), "damaged"),
    "no-items": (lambda path: path.write_text(edited(path, items=0)), "items is out of range"),
    "huge": (lambda path: path.write_text(edited(path, start_s=1e308)), "start_s is out of range"),
    "newer": (lambda path: path.write_text('{"version": 2}'), "version 2"),
    "large": (lambda path: os.truncate(path, 1 << 34), "too large"),
    "pipe": (lambda path: path.unlink() or os.mkfifo(path), "not a regular file"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_file_is_skipped_with_a_warning(run_once, name):
    damage, cause = DAMAGES[name]
    run_once.triangle(*KEEP)
    (path,) = files(run_once)
    damage(path)
    job, listing = run_once.triangle(*KEEP, "--quiet"), run_once("history", *KEEP)
    for text in [job.stderr, listing.stderr]:
        assert text.count("warning") == 1 and path.name in text and cause in text
    assert listing.stdout.count("triangle") == 1


def test_a_history_that_cannot_be_written_costs_one_warning(run_once):
    (run_once.folder / "past").write_text("a file")
    job = run_once.triangle(*KEEP, "--quiet")
    assert job.stderr.count("\n") == 1 and "not in the history in past" in job.stderr
    assert "cannot read the history in past" in run_once("history", *KEEP, code=2).error()
    assert "no history" in run_once("history", env={"HETRUN_HISTORY": ""}, code=2).error()


def test_many_jobs_at_once_share_a_full_history(run_once):
    run_once.triangle(*KEEP)
    (first,) = files(run_once)
    _, _, kind, _ = first.name.split("-")
    for number in range(99):
        first.with_name(f"run-{number:013}-{kind}-{0:016}.json").write_bytes(first.read_bytes())
    jobs = [run_once.start_triangle(*KEEP, "--quiet", "--items", n) for n in range(1, 13)]
    assert [job.finish().stderr for job in jobs] == [""] * 12
    sizes = sorted(profile["items"] for profile in listed(run_once))
    assert sizes == [*range(1, 13), *[1000] * 88] and len(files(run_once)) == 100


def set_rates(run, rates):
    for path in files(run):
        profile = json.loads(path.read_text())
        for device, rate in zip(profile["devices"], rates, strict=True):
            device.update(pairs_per_s=rate, busy_s=10, chunks=40)
        path.write_text(json.dumps(profile))


@pytest.mark.quick
def test_a_warm_start_takes_over_rates_and_chunks(run_once):
    watched = [*KEEP, "--devices", "cpu:1", "--events", "events.jsonl", "--report", "report.json"]
    run_once.triangle("--items", 10**7, *watched)
    cold = run_once.json("report.json")["devices"][0]["chunks"]
    assert run_once.events("warm_start") == []
    set_rates(run_once, [1e9])
    run_once.triangle("--items", 10**7, *watched)
    assert [event["pairs_per_s"] for event in run_once.events("warm_start")] == [[1e9]]
    assert run_once.json("report.json")["devices"][0]["chunks"] <= 3 < cold


@pytest.mark.parametrize("schedule", ["learned", "dynamic"])
def test_measurement_overrides_the_history(run_once, schedule):
    watched = [*KEEP, *TWO, "--schedule", schedule, "--events", "events.jsonl"]
    run_once.triangle(*watched)
    set_rates(run_once, [2000, 20])
    run_once.triangle(*watched, "--items", 300, "--item-ms", 5, "--report", "report.json")
    assert run_once.events("warm_start")[0]["pairs_per_s"] == [2000, 20]
    assert 0.3 < run_once.json("report.json")["devices"][1]["share"] < 0.7


@pytest.mark.parametrize("ranks", [None, 3])
def test_peak_memory_counts_each_shared_sum_once(run_once, ranks):
    """Each device commits several times, so it has two slots, which its rank and worker share."""
    sized = [
        "--items",
        8,
        "--item-ms",
        100,
        "--chunk",
        1,
        "--weights",
        "1,1",
        "--partition",
        "both",
    ]
    run_once.triangle(*sized, *TWO, "--outputs", 5 * 10**6, "--report", "r.json", ranks=ranks)
    assert 0 < run_once.json("r.json")["peak_memory_bytes"] - 2 * 2 * 40e6 < 50e6


def test_the_library_keeps_a_history_only_if_asked(run_once):
    home = {"HOME": str(run_once.folder), "HETRUN_HISTORY": "past"}
    run_once("bits", "devices=cpu", program="hetrun-test-library", env=home)
    assert not list(run_once.folder.rglob("*.json"))
    asked = ["bits", "devices=cpu", "history=past", "events=events.jsonl"]
    for count in [1, 2]:
        run_once(*asked, program="hetrun-test-library", ranks=2)
        assert [profile["items"] for profile in listed(run_once)] == [100000] * count
        assert len(run_once.events("warm_start")) == count - 1
