"""Items that are costly, or unlike each other. They sleep, or wait for a file."""

import json
import re
import signal
from collections import Counter

import numpy as np
import pytest

from support.harness import wait_for

# An item is its microseconds and its number. A negative one first waits until the file `go` exists.
# Each notes its number in the file `log` when it is done with output 0.
TERM = """
int usleep(unsigned), access(const char *, int), open(const char *, int, ...), close(int);
int dprintf(int, const char *, ...);

real term(const real *item, long j) {
    if (j == 0) {
        while (item[0] < 0 && access("go", 0)) usleep(2000);
        if (item[0] != 0) usleep((unsigned)fabs(item[0]));
        int log = open("log", 02101, 0600);
        dprintf(log, "%d\\n", (int)item[1]);
        close(log);
    }
    return item[1] * (j % 3 + 1);
}
"""
WAITS = -1
SHAPES = [("cpu:3", None), ("cpu:1,cpu:1,cpu:1", None), ("cpu:2,cpu:1", 3)]


def job(run, microseconds, devices, outputs=1):
    (run.folder / "term.c").write_text(TERM)
    np.save(run.folder / "items.npy", np.c_[microseconds, np.arange(len(microseconds))] * 1.0)
    files = ["--input", "items.npy", "-o", "sums.npy", "--report", "report.json"]
    return ["kernel", "term.c", *files, "--outputs", outputs, "--devices", devices]


def computed(run):
    log = run.folder / "log"
    return sorted(map(int, log.read_text().split())) if log.exists() else []


def assert_right(run, items):
    sums = np.load(run.folder / "sums.npy").ravel()
    assert (sums == items * (items - 1) // 2 * (np.arange(len(sums)) % 3 + 1)).all()


@pytest.mark.parametrize("devices,ranks", SHAPES)
@pytest.mark.parametrize("place", [0, 37, 298])
def test_two_items_that_wait_hold_up_no_other(run_once, devices, ranks, place):
    run, costs = run_once, np.zeros(300)
    costs[place : place + 2] = WAITS
    # With a chunk of one, a call of the kernel holds one item however fast the others were.
    started = run.start(*job(run, costs, devices), "--chunk", 1, ranks=ranks)
    wait_for(lambda: len(computed(run)) >= 280)
    (run.folder / "go").touch()
    started.finish()
    assert computed(run) == list(range(300))
    assert_right(run, 300)
    assert all(device["discarded_s"] == 0 for device in run.json("report.json")["devices"])


@pytest.mark.quick
def test_costly_items_after_free_ones_are_shared_and_computed_once(run):
    words = job(run, [0] * 2000 + [WAITS * 20_000] * 80, "cpu:1,cpu:1,cpu:1,cpu:1")
    started = run.start(*words, "--trace", "trace.json", "--events", "events.jsonl")
    # A worker that is slow to start would find nothing left.
    wait_for(lambda: [event["to"] for event in run.events("worker_state")].count("HEALTHY") == 4)
    (run.folder / "go").touch()
    started.finish()
    assert computed(run) == list(range(2080))
    assert_right(run, 2080)
    chunks = [it for it in run.json("trace.json")["traceEvents"] if it["name"] == "chunk"]
    ends = [(it["args"]["first_item"] + it["args"]["items"], it["pid"], it["tid"]) for it in chunks]
    assert len({(pid, tid) for end, pid, tid in ends if end > 2000}) == 4
    assert sum(it["args"]["items"] for it in chunks) == 2080


# A row is its microseconds and its number. A costly one notes its thread in the file `log`.
NAP = """
int usleep(unsigned), open(const char *, int, ...), close(int), gettid(void);
int dprintf(int, const char *, ...);

real nap(real microseconds, real value) {
    if (microseconds > 0) {
        usleep((unsigned)microseconds);
        int log = open("log", 02101, 0600);
        dprintf(log, "%d\\n", gettid());
        close(log);
    }
    return value;
}
"""
LARGE_SCATTER = (
    "void scatter(const real *item, Sums sums) { add(sums, item[1], nap(item[0], item[1])); }",
    ["--input", "rows.npy", "--outputs", 1_000_000],
)
COSTLY_TARGETS = (
    "real term(const real *item, const real *target) { return nap(target[0], target[1]); }",
    ["--input", "one.npy", "--targets", "rows.npy"],
)


@pytest.mark.parametrize("devices", ["cpu:4", "cpu:1,cpu:1,cpu:1,cpu:1"])
@pytest.mark.parametrize("form", [LARGE_SCATTER, COSTLY_TARGETS], ids=["scatter", "targets"])
def test_threads_without_a_queue_share_costly_rows_that_lie_amid_free_ones(run_once, form, devices):
    run, (source, options) = run_once, form
    (run.folder / "term.c").write_text(NAP + source)
    costs = [0] * 1100 + [50_000] * 80 + [0] * 1000
    np.save(run.folder / "rows.npy", np.c_[costs, np.arange(2180)] * 1.0)
    np.save(run.folder / "one.npy", np.ones((1, 1)))
    run("kernel", "term.c", *options, "--devices", devices, "-o", "sums.npy")
    sums = np.load(run.folder / "sums.npy").ravel()
    assert (sums[:2180] == np.arange(2180)).all() and not sums[2180:].any()
    by_thread = Counter(computed(run))
    assert by_thread.total() == 80 and max(by_thread.values()) < 36, by_thread


@pytest.mark.parametrize(
    "options",
    [
        ["--partition", "both"],
        ["--partition", "input"],
        ["--partition", "both", "--cpu-schedule", "static"],
        ["--reproducible", "--bound", "1e7"],
    ],
)
def test_chunks_of_a_large_output_end_early_and_lose_no_work(run_once, options):
    costs = [0] * 1000 + [10_000] * 200
    run_once(*job(run_once, costs, "cpu:2,cpu:2", outputs=70_000), *options)
    assert computed(run_once) == list(range(1200))
    assert_right(run_once, 1200)


@pytest.mark.parametrize("options", [[], ["--reproducible", "--bound", "1e6"]])
def test_a_stop_loses_only_the_item_under_way(run, options):
    costs = np.full(200, 1000)
    costs[50] = WAITS
    words = [*job(run, costs, "cpu:2"), "--checkpoint", "saved", *options]
    started = run.start(*words)
    wait_for(lambda: len(computed(run)) >= 190)
    started.process.send_signal(signal.SIGUSR1)
    started.finish(75)
    first = computed(run)
    saved = json.loads((run.folder / "saved" / "status.json").read_text())["saved"]
    # A slice may have taken in a few neighbours of the item that waits.
    assert len(first) / 200 - 0.05 <= saved <= len(first) / 200
    assert run.json("report.json")["devices"][0]["discarded_s"] > 0
    run("report", "report.json", "-o", "page.html")
    assert "discarded" in (run.folder / "page.html").read_text()
    (run.folder / "go").touch()
    run(*words)
    assert len(computed(run)) <= 210
    assert_right(run, 200)


def test_a_worker_that_is_killed_in_a_long_item_keeps_what_its_other_threads_did(run_once):
    run, costs = run_once, np.full(100, 20_000)
    costs[0] = WAITS
    started = run.start(*job(run, costs, "cpu:3"), "--events", "events.jsonl")
    wait_for(lambda: len(computed(run)) == 99)
    run.await_progress(0.98, started)
    started.signal(run.events("worker_started")[0]["pid"], signal.SIGKILL)
    (run.folder / "go").touch()
    started.finish()
    assert len(computed(run)) <= 103
    assert_right(run, 100)


def test_idle_threads_lower_the_efficiency_and_show_on_the_page(run_once):
    run_once(*job(run_once, [600_000] + [0] * 7, "cpu:4"))
    report = run_once.json("report.json")
    assert report["efficiency"] < 0.35 and report["devices"][0]["idle_threads_s"] > 0.4
    run_once("report", "report.json", "-o", "page.html")
    page = (run_once.folder / "page.html").read_text()
    number, unit = re.search(r"idle ([\d.]+) (m?s)", page).groups()
    assert unit == "s" or float(number) > 350


def test_a_stall_timeout_names_the_item_that_hangs_among_busy_threads(run_once):
    costs = np.full(60, 20_000)
    costs[7] = WAITS
    failed = run_once(*job(run_once, costs, "cpu:3"), "--stall-timeout", "0.5", code=1)
    assert "item 7 (counted from 0) kills every worker" in failed.error()
