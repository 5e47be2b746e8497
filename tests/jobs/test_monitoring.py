"""What a user sees: progress, the closing table, the report and the events."""

import json
import os
import pty
import re
import subprocess
import time

import pytest

from support.harness import ROOT, read_events, wait_for

TWO = ["--devices", "cpu:1,cpu:1"]


@pytest.mark.quick
def test_the_report_and_the_table(run, molecule):
    arguments = ["coulomb", molecule, "--spacing", "1", *TWO, "--weights", "1,4", "--chunk", "100"]
    job = run("--report", "report.json", *arguments, ranks=3, env={"PBS_JOBID": "7.pbs"})
    report = run.json("report.json")
    assert (report["version"], report["app"], report["items"]) == (1, "coulomb", 1500)
    assert (report["result"]["atoms"], report["batch_job_id"]) == (1500, "7.pbs")
    assert report["command"][-2:] == ["--chunk", "100"]
    assert 0 < report["compute_s"] < report["wall_s"] and 0 < report["efficiency"] <= 1
    rows = [(d["rank"], d["kind"], d["threads"], d["chunks"]) for d in report["devices"]]
    assert rows == [(1, "cpu", 1, 3), (2, "cpu", 1, 12)]
    assert [d["share"] for d in report["devices"]] == pytest.approx([0.2, 0.8])
    assert all(d["peak_memory_bytes"] > 1e6 and d["busy_s"] > 0 for d in report["devices"])
    assert re.findall(r"(?m)^(\d) .* cpu:1 +([\d.]+)%", job.stderr) == [
        ("1", "20.0"),
        ("2", "80.0"),
    ]
    assert job.stderr.count("1500 atoms") == 1


def test_events_appear_while_the_job_runs(run):
    (run.folder / "events.jsonl").write_text('{"event": "earlier"}\n')
    options = ["--item-ms", "2", *TWO, "--events", "events.jsonl"]
    job, let_go = run.start_held_triangle(*options, ranks=3)
    wait_for(lambda: len(run.events("worker_started")) == 2)
    wait_for(lambda: any(0 < event["done"] < 1 for event in run.events("progress")[3:]))
    assert job.process.poll() is None
    pids = [e["pid"] for e in run.events("rank_started") + run.events("worker_started")]
    assert len(set(pids)) == 5 and set(pids) <= set(job.pids())
    let_go()
    job.finish()
    earlier, *events = run.events()
    assert (earlier["event"], events[-1]["event"]) == ("earlier", "job_finished")
    assert all(e["host"] == os.uname().nodename and time.time() - e["time"] < 300 for e in events)
    done = [event["done"] for event in run.events("progress")]
    assert len(done) >= 5 and done == sorted(done) and done[-1] == 1


def test_a_log_gets_a_line_now_and_then(run):
    log = run.triangle("--item-ms", "2.6", "--devices", "cpu:1", ranks=2).stderr
    assert 1 <= len(re.findall(r"progress: +\d+% .*pairs/s .* left\n", log)) <= 5
    assert "\x1b" not in log


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_terminal_gets_a_bar(run, ranks):
    screen, terminal = pty.openpty()
    command = [*(run.mpi.launcher(ranks) if ranks else []), run.program("hetrun-test-app")]
    redirect = ["sh", "-c", 'exec "$@" 2>"$0"', os.ttyname(terminal)]
    run.spawn(
        [*redirect, *command, "--item-ms", "1", "--devices", "cpu:1"], {"TERM": "xterm"}
    ).finish()
    os.close(terminal)
    shown = subprocess.run(["cat"], stdin=screen, capture_output=True).stdout.decode()
    os.close(screen)
    assert re.search(r"\r\x1b\[K\[#+ +\] +\d+% .*pairs/s .* left", shown), shown
    assert "\x1b[Krank  host" in shown


def test_quiet_leaves_only_the_result(run):
    job = run.triangle("--quiet", "--devices", "cpu:1", ranks=2)
    assert (job.stdout, job.stderr) == ("first: 500500.0\nchecked: 1\n", "")


def has_all_of(new, old):
    """Whether `new` has every field of `old`, with the same kind of value."""
    if isinstance(old, dict):
        return all(name in new and has_all_of(new[name], value) for name, value in old.items())
    return has_all_of(new[0], old[0]) if isinstance(old, list) else type(new) is type(old)


def test_version_1_keeps_its_fields(run_once, molecule):
    outputs = ["--report", "report.json", "--events", "events.jsonl"]
    run_once("coulomb", molecule, "--spacing", "2", *outputs, env={"PBS_JOBID": "7.pbs"})
    fixtures = ROOT / "tests" / "fixtures"
    assert has_all_of(
        run_once.json("report.json"), json.loads((fixtures / "report-v1.json").read_text())
    )
    for event in read_events(fixtures / "events-v1.jsonl"):
        assert has_all_of(run_once.events(event["event"])[0], event)
