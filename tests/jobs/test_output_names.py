"""An output replaces only a file that the user has named, and never the log behind a descriptor."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

from support.harness import ROOT, wait_for
from support.reference import KT_PER_E, write_pqr
from support.seismic import stacked_line

POINT = ["--origin=0,0,2", "--counts=1,1,1", "--devices=cpu:1"]


def command(app, folder):
    """The words of a small job that names no output, and the name that it takes."""
    if app == "coulomb":
        return ["coulomb", write_pqr(folder / "in.pqr", [(0, 0, 0, 1)]), *POINT], "in.dx"
    if app == "kirchhoff":
        path = stacked_line(5, samples=20).noisy().write(folder / "in.sgy")
        return ["kirchhoff", path, "--velocity=2000", "--devices=cpu:1"], "in-migrated.sgy"
    shutil.copy(ROOT / "tests/fixtures/report-v1.json", folder / "in.json")
    return ["report", "in.json"], "in.html"


def potential(path):
    return float(path.read_text().split("data follows")[1].split()[0])


@pytest.mark.parametrize("app", ["coulomb", "kirchhoff", "report"])
def test_a_default_name_replaces_a_file_only_on_request(run_once, app):
    words, name = command(app, run_once.folder)
    path = run_once.folder / name
    for request in [["--overwrite"], ["-o", name]]:
        path.write_text("a colleague's work")
        message = run_once(*words, code=2).error()
        assert f"{name} exists already" in message and "--overwrite" in message
        assert path.read_text() == "a colleague's work"
        run_once(*words, *request)
        assert b"colleague" not in path.read_bytes()


def test_a_plan_only_tells_that_the_name_is_taken(run_once):
    words, name = command("coulomb", run_once.folder)
    (run_once.folder / name).write_text("old")
    assert f"would be refused: {name} exists" in run_once("plan", "--", *words).stderr


def test_two_jobs_with_one_default_name_keep_both_results(run_once, stop_at):
    """The first job is held after its check of the name, as it shares its input."""
    for folder, charge in [("a", 1), ("b", -3)]:
        (run_once.folder / folder).mkdir()
        write_pqr(run_once.folder / folder / "p.pqr", [(0, 0, 0, charge)])
    words, held = ["coulomb", "a/p.pqr", *POINT, "--events=events.jsonl"], (1, "MPI_Ibcast")
    first = run_once.start(*words, ranks=2, env=stop_at(run_once, *held))
    wait_for(lambda: not (run_once.folder.parent / "not-yet-stopped").exists())
    run_once("coulomb", "b/p.pqr", *POINT)
    first.signal(run_once.events("rank_started")[1]["pid"], signal.SIGCONT)
    assert "this result is in p-2.dx" in first.finish(1).error()
    found = [potential(run_once.folder / name) for name in ["p.dx", "p-2.dx"]]
    assert np.allclose(found, np.array([-3, 1]) * KT_PER_E / 2)


def test_a_job_that_starts_again_replaces_its_own_output_and_no_other(run_once):
    words, name = command("coulomb", run_once.folder)
    words, path = [*words, "--checkpoint=saved"], run_once.folder / name
    for _ in range(2):
        assert "No space left" in run_once(*words, "--report=/dev/full", code=1).error()
    run_once(*words)
    assert potential(path) == pytest.approx(KT_PER_E / 2)
    assert "exists already" in run_once(*words, code=2).error()
    path.unlink()
    run_once(*words, "--report=/dev/full", code=1)
    path.write_text("edited")
    assert "exists already" in run_once(*words, code=2).error() and path.read_text() == "edited"


@pytest.mark.parametrize(
    ("target", "redirection"),
    [("/dev/stdout", ">>"), ("/proc/self/fd/1", ">"), ("descriptors/7", "7>")],
)
def test_links_to_a_descriptor_add_to_its_log(run_once, target, redirection):
    words, _ = command("coulomb", run_once.folder)
    links = {"descriptors": "/dev/fd", "stream": target, "map.dx": "stream", "out": "map.dx"}
    for name, destination in links.items():
        os.symlink(destination, run_once.folder / name)
    number = 7 if "7" in target else 1
    script = f'{{ echo before >&{number}; "$@"; echo after >&{number}; }} {redirection} log'
    outputs = ["-o", "map.dx", "--report=out", "--events=out", "--trace=out"]
    run_once.spawn(["sh", "-ec", script, "sh", run_once.program(), *words, *outputs]).finish()
    log = (run_once.folder / "log").read_text()
    assert log.startswith("before\n") and log.endswith("after\n")
    assert potential(run_once.folder / "log") == pytest.approx(KT_PER_E / 2)
    assert json.loads(log.split("\n")[1])["event"] == "rank_started"
    assert all(part in log for part in ['"job_finished"', '"traceEvents"', '"app": "coulomb"'])
