"""`hetrun report`: the page as a real browser shows it, its diagnoses, and the files it reads."""

import json
import shutil

import pytest

from support.browser import chromium
from support.harness import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
TWO = ["--devices", "cpu:1,cpu:1"]
NASTY = "</title></style><script>document.title='x'</script>\"'><img src=x onerror=alert(1)>&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as own:
        yield own


@pytest.fixture
def show(run_once, browser):
    """Draws a file, and opens the page. It may fetch nothing, and cause no complaint."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ["console", "pageerror", "dialog"]:
        page.on(event, lambda complaint: complaints.append(complaint))

    def draw(*arguments):
        run_once("report", *arguments, "-o", "page.html")
        requests.clear()
        page.goto((run_once.folder / "page.html").as_uri())
        assert requests == [page.url] and not complaints
        assert page.locator("script, img, iframe, [src], [href]:not([href='data:,'])").count() == 0
        return page

    yield draw
    page.close()


def rows(page, section):
    """A table, as one dictionary for each row."""
    header = page.locator(f"#{section} th").all_inner_texts()
    lines = page.locator(f"#{section} tbody tr").all()
    return [dict(zip(header, it.locator("td").all_inner_texts(), strict=True)) for it in lines]


def test_a_map_with_a_long_last_task_and_one_with_a_failure(run_once, show):
    (run_once.folder / "tasks.csv").write_text("nap\n0.1\n0.1\n0.1\n1\n")
    words = ["map", "tasks.csv", "-o", "out.csv", "--devices", "cpu:2", "--report", "report.json"]
    run_once(*words, "--", "sleep", "{nap}")
    page = show("report.json")
    [row] = rows(page, "devices")
    assert (row["slots"], row["tasks"], row["share"]) == ("2", "4", "100.0%")
    assert "put long tasks first" in page.inner_text("body") and "pairs" not in page.content()
    assert page.locator(".lane.device .chunk").count() > 10
    run_once(*words, "--", "test", "{#}", "!=", "2", code=1)
    page = show("report.json")
    assert "but 1 of 4 tasks failed" in page.inner_text("body")
    assert [fault["what"] for fault in rows(page, "faults")] == ["task 2: exited with status 1"]


def test_a_real_run_with_a_crash_and_checkpoints(run_once, show):
    run = run_once
    (run.folder / "token").touch()
    fault = ["--fault", "segfault", "--fault-item", "700", "--fault-token", "token"]
    saving = ["--checkpoint", "saved", "--checkpoint-interval", "0.2"]
    files = ["--report", "report.json", "--trace", "trace.json", "--events", "events.jsonl"]
    run.triangle("--item-ms", "2", *fault, *saving, *TWO, *files, ranks=3)
    report, [failed] = run.json("report.json"), run.events("worker_failed")
    page = show("report.json")
    for row, device in zip(rows(page, "devices"), report["devices"], strict=True):
        assert (row["share"], row["host"]) == (f"{device['share']:.1%}", device["host"])
        rate = 1000 * device["share"] / device["busy_s"]
        assert float(row["rate"].removesuffix(" pairs/s")) == pytest.approx(rate, rel=0.01)
        memory = device["peak_memory_bytes"] / 1e6
        assert float(row["memory"].removesuffix(" MB")) == pytest.approx(memory, rel=0.01)
    assert failed["cause"] in [row["what"] for row in rows(page, "faults")]

    # On the screen, the failure lies where the trace has it.
    lane = page.locator(".lane.device").nth(failed["device"])
    [at_us] = [e["ts"] for e in run.json("trace.json")["traceEvents"] if e["name"] == "failure"]
    box, mark = lane.bounding_box(), lane.locator(".failure").bounding_box()
    axis_s = max(s[1] for track in report["timeline"]["tracks"] for s in track["spans"])
    assert mark["x"] == pytest.approx(box["x"] + box["width"] * at_us / 1e6 / axis_s, abs=3)
    for kind in ["chunk", "lost", "checkpoint", "worker-start", "reduce"]:
        assert lane.locator(f".{kind}").first.is_visible()
    for width in [1200, 400]:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width

    timeline = page.locator("#timeline").inner_html()
    assert show("trace.json").locator("#timeline").inner_html() == timeline
    page = show("events.jsonl")
    assert page.locator(".lane.device .worker").count() == 3
    assert failed["cause"] in [row["what"] for row in rows(page, "faults")]


@pytest.mark.parametrize("wall_s", [125.1, 7508])
def test_the_last_time_on_the_axis_fits_a_narrow_page(run_once, show, wall_s):
    """These put a label at 96% of the axis."""
    report = json.loads((FIXTURES / "report-v1-timeline.json").read_text())
    (run_once.folder / "report.json").write_text(json.dumps(report | {"wall_s": wall_s}))
    page = show("report.json")
    for width in [901, 641, 400]:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_device_that_was_retired_is_a_loss_from_then_on(run_once, show):
    (run_once.folder / "token").touch()
    fault = ["--fault", "exit", "--fault-token", "token", "--max-restarts", "0"]
    run_once.triangle("--item-ms", "1", *fault, *TWO, "--report", "report.json")
    page = show("report.json")
    assert sorted(row["restarts"] for row in rows(page, "devices")) == ["0", "0, retired"]
    assert "lost work and restarts" in page.locator("#time").inner_text()


def test_names_stay_text(run_once, show):
    report = json.loads((FIXTURES / "report-v1-timeline.json").read_text())
    fields = ["app", "cause", "schedule", "partition", "batch_job_id", "hetrun_version"]
    report |= {**dict.fromkeys(fields, NASTY), "command": [NASTY], "result": {NASTY: NASTY}}
    # The diagnosis then blames a device.
    report["devices"][0]["share"], report["devices"][1]["share"] = 0.9, 0.1
    for device in report["devices"]:
        device |= dict.fromkeys(["host", "label", "name", "kind"], NASTY)
        device["failures"] = [{"cause": NASTY + "\x1b[2J"}]
    name = "<img src=x onerror=alert(1)>.json"
    for state in ["done", "failed"]:
        (run_once.folder / name).write_text(json.dumps(report | {"state": state}))
        page = show(name)
        assert page.title() == f"hetrun {NASTY}: {state}"
        assert NASTY in page.locator("#diagnosis").inner_text()
        assert [row["host"] for row in rows(page, "devices")] == [NASTY] * 2
        assert page.locator(".name span").last.get_attribute("title") == NASTY
        assert rows(page, "faults")[0]["what"] == NASTY + "\ufffd[2J"
        assert name in page.locator("#about").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_names_in_an_event_log_stay_text(run_once, show):
    events = [("rank_started", {}), ("worker_started", {"device": 0, "kind": NASTY})]
    events += [("worker_failed", {"device": 0, "cause": NASTY})]
    events += [("host_excluded", {"name": NASTY, "cause": "\u202egone"})]
    lines = [
        {"time": 1e9 + at, "event": name, "rank": 0, "host": NASTY, **more}
        for at, (name, more) in enumerate(events)
    ]
    (run_once.folder / "log").write_text("".join(json.dumps(line) + "\n" for line in lines))
    page = show("log")
    assert page.locator(".name b").last.inner_text() == f"0: {NASTY}"
    assert [(row["where"], row["what"]) for row in rows(page, "faults")] == [
        (f"device 0 ({NASTY} on {NASTY})", NASTY),
        ("the job", f"{NASTY} was left out: \ufffdgone"),
    ]


def test_the_files_of_every_release_open(run_once, show):
    page = show(FIXTURES / "report-v1.json")
    assert "--events" in page.locator("#timeline").inner_text()
    [row] = rows(page, "devices")
    # 960 atoms at 2,982,258 points in 0.177 s.
    assert (row["device"], row["rate"]) == ("0: cpu:2 AMD EPYC", "16.2 Gpairs/s")
    for files in [[], [FIXTURES / "report-v1.json", "--events"]]:
        page = show(*files, FIXTURES / "events-v1.jsonl")
        assert page.locator(".lane.device .worker").is_visible()
        assert page.locator(".lane.progress polygon").is_visible()
    page = show(FIXTURES / "profile-v1.json")
    assert [row["share"] for row in rows(page, "devices")] == ["47.8%", "52.2%"]
    for name in ["report-v1-timeline.json", "trace-v1.json"]:
        page = show(FIXTURES / name)
        assert page.locator(".lane.device").count() == 2
        assert page.locator(".lane .failure").count() == len(rows(page, "faults")) == 1


def test_a_stopped_run_in_the_history_has_its_shares(run_once):
    profile = json.loads((FIXTURES / "profile-v1.json").read_text())
    profile |= {"state": "stopped", "cause": "the walltime", "finish_s": None}
    (run_once.folder / "run.json").write_text(json.dumps(profile))
    assert "event log" not in run_once("report", "run.json").stderr
    assert "47.8%" in (run_once.folder / "run.html").read_text()


def test_a_trace_keeps_the_names_of_version_1(run_once):
    def shapes(trace):
        return {(e["ph"], e["name"], *sorted(e["args"])) for e in trace["traceEvents"]}

    (run_once.folder / "token").touch()
    fault = ["--fault", "segfault", "--fault-item", "700", "--fault-token", "token"]
    saving = ["--checkpoint", "saved", "--checkpoint-interval", "0.05"]
    run_once.triangle("--item-ms", "1", *fault, *saving, *TWO, "--trace", "trace.json")
    old, new = json.loads((FIXTURES / "trace-v1.json").read_text()), run_once.json("trace.json")
    assert shapes(old) <= shapes(new)
    assert old["otherData"]["hetrun"].keys() <= new["otherData"]["hetrun"].keys()


def test_exec_and_a_log_of_several_runs(run_once, show):
    files = ["--report", "report.json", "--events", "events.jsonl"]
    run_once(
        "exec", *TWO, *files, "--max-restarts", "0", "--", "sh", "-c", "sleep 0.5; exit 3", code=1
    )
    page = show("report.json", "--events", "events.jsonl")
    assert "failed" in page.title() and "3" in rows(page, "faults")[0]["what"]
    assert page.locator(".lane.device").count() == 2
    run_once.triangle("--devices", "cpu:1", "--events", "events.jsonl")
    with (run_once.folder / "events.jsonl").open("a") as log:
        log.write('{"time":17')
    page = show("events.jsonl")
    assert "done" in page.title() and page.locator(".lane.device").count() == 1
    assert show("report.json", "--events", "events.jsonl").locator(".lane.device").count() == 2


def test_a_launch_is_one_run_however_often_it_starts(run_once, show):
    events = [(0, "job_launched", {}), (1, "rank_started", {})]
    events += [(1, "worker_started", {"device": 0, "kind": "cpu"})]
    events += [(5, "job_lost", {"cause": "n02 fell silent"}), (6, "job_launched", {})]
    events += [(7, "rank_started", {}), (7, "worker_started", {"device": 0, "kind": "cpu"})]
    events += [(10, "job_finished", {"state": "done"}), (10, "launch_finished", {"status": 0})]
    lines = [
        {"time": 1e9 + at, "event": name, "rank": 0, "host": "n01", **more}
        for at, name, more in events
    ]
    (run_once.folder / "log").write_text("".join(json.dumps(line) + "\n" for line in lines))
    page = show("log")
    titles = [bar.get_attribute("title") for bar in page.locator(".lane .worker").all()]
    assert titles == ["worker at 1.00 s, for 4.00 s", "worker at 7.00 s, for 3.00 s"]
    assert rows(page, "faults") == [
        {"time": "5.00 s", "where": "the job", "what": "the job was lost: n02 fell silent"}
    ]


def made_up(devices, master=None, **fields):
    """The report of a run of 10 s. Each device has its share, and its seconds at each activity."""
    tracks = []
    for device, times in [(None, master or {}), *enumerate(times for _, times in devices)]:
        at = 0
        for activity, length in times.items():
            spans = [[at, at + length, length, 1, 1]]
            tracks.append({"device": device, "activity": activity, "spans": spans})
            at += length
    entries = [
        {"host": f"n{n}", "kind": "cpu", "threads": 4, "share": share, "chunks": 50}
        | {"busy_s": times["chunk"], "failures": [{"cause": "out of memory"}] * ("lost" in times)}
        for n, (share, times) in enumerate(devices)
    ]
    timeline = {"clock_error_s": 0, "tracks": tracks}
    return {
        "version": 1,
        "app": "a",
        "wall_s": 10,
        "devices": entries,
        "timeline": timeline,
    } | fields


def half(**times):
    return (0.5, times)


def on_gpus(rounds=1, **waits):
    """Two like GPUs that were busy for 10 s, of which the second spent 8 s in those waits."""
    report = made_up([(10 / 12, {"chunk": 10}), (2 / 12, {"chunk": 10})], rounds=rounds)
    counters = {"uploaded_bytes": 3e9, "downloaded_bytes": 2e6, "launches": 70, "waits": 80}
    for device in report["devices"]:
        device |= {"kind": "cuda", "host_wait_s": 0, "bus_wait_s": 0, **counters}
    report["devices"][1] |= waits
    return report


DIAGNOSES = {
    "host": (
        on_gpus(host_wait_s=7, bus_wait_s=1),
        "for the host held this run back most, by 3.50 s of its 10.0 s: device 1 (cuda on n1) "
        "waited for 70% of its busy time",
        "more cores for each GPU",
    ),
    "bus": (
        on_gpus(bus_wait_s=8),
        "for the bus held this run back most, by 4.00 s",
        "--devices cpu may be as fast",
    ),
    "bus in each round": (on_gpus(12, bus_wait_s=8), "copied 3.00 GB up", "--device-memory"),
    "computing": (made_up([half(chunk=9.5)] * 2), "95% of its 10.0 s went into computing", "add"),
    # At 0.08 a second each, the two would have taken 6.25 s.
    "slow": (
        made_up([(0.8, {"chunk": 10}), (0.2, {"chunk": 10})]),
        "by 3.75 s of its 10.0 s: device 1 (cpu:4 on n1) ran at 25% of the rate of device 0",
        "throttling on n1",
    ),
    "faults": (
        made_up([half(chunk=6, lost=4), half(chunk=6, lost=3)]),
        "Faults held this run back most, by 3.50 s",
        "under Faults",
    ),
    "start-up": (
        made_up([half(chunk=3)] * 2, {"start_up": 7}),
        "Start-up limited this run, and took 7.00 s",
        "input",
    ),
    "reduce": (made_up([half(chunk=7)] * 2, {"reduce": 2}), "reduce held", "fewer ranks"),
    "output": (made_up([half(chunk=4)] * 2, {"finish": 6}), "result limited", ".npy"),
    "long chunks": (
        made_up([half(chunk=7)] * 2, command=["hetrun", "--chunk=9"]),
        "Idle time on the devices held this run back most, by 3.00 s",
        "too long to share out evenly",
    ),
}


@pytest.mark.parametrize("case", DIAGNOSES)
@pytest.mark.quick
def test_the_diagnosis_names_the_largest_loss(run_once, case):
    report, finding, advice = DIAGNOSES[case]
    (run_once.folder / "run.json").write_text(json.dumps(report))
    said = run_once("report", "run.json").stderr
    assert finding in said and advice in said
    assert finding in (run_once.folder / "run.html").read_text()


def test_a_gpus_counters_are_in_the_table(run_once, show):
    (run_once.folder / "run.json").write_text(json.dumps(on_gpus(host_wait_s=7, bus_wait_s=1)))
    row = rows(show("run.json"), "devices")[1]
    assert [row[name].split() for name in ["copied", "calls", "waited for"]] == [
        ["3.00", "GB", "up", "2.00", "MB", "down"],
        ["70", "launched", "80", "awaited"],
        ["7.00", "s", "host", "1.00", "s", "bus"],
    ]


def test_following_the_advice_on_a_bad_split_helps(run_once):
    job = ["--item-ms", "2", *TWO, "--report", "run.json"]
    run_once.triangle(*job, "--weights", "1,19")
    said = run_once("report", "run.json").stderr
    assert "Idle time" in said and "use --schedule dynamic" in said
    before = run_once.json("run.json")["efficiency"]
    run_once.triangle(*job, "--schedule", "dynamic")
    assert run_once.json("run.json")["efficiency"] > before


def test_a_page_of_very_many_devices_stays_small(run_once, show):
    devices = [(1e-4 if n != 7777 else 1e-5, {"chunk": 9}) for n in range(10_000)]
    devices[4242][1]["lost"] = 1
    (run_once.folder / "run.json").write_text(json.dumps(made_up(devices)))
    hosts = [row["host"] for row in rows(show("run.json"), "devices")]
    assert len(hosts) == 64 and {"n7777", "n4242"} <= set(hosts)
    assert (run_once.folder / "page.html").stat().st_size < 100_000


def changed(name, old, new):
    text = (FIXTURES / name).read_text()
    assert old in text
    return text.replace(old, new, 1)


BAD = {
    "empty": ("\n", "it is empty"),
    "not JSON": ("ATOM 1 N\n", "line 1: this is not a JSON object"),
    "foreign": ('{"traceEvents": []}', "JSON of another kind"),
    "cut off": ((FIXTURES / "report-v1.json").read_text()[:200], "ends too early"),
    "later": (changed("report-v1.json", '"version": 1', '"version": 2'), "it has version 2"),
    "wrong type": (changed("report-v1.json", '"n01"', "5"), "line 13, column"),
    "negative": (changed("report-v1.json", "0.26378432", "-1"), "line 7, column"),
    "shares": (changed("report-v1.json", '"share": 1.0', '"share": 3'), "add up to 3"),
    "no device": (json.dumps(made_up([half(chunk=1)]) | {"devices": []}), "has device 0"),
    "backwards": (json.dumps(made_up([half(chunk=1)], {"step": -1})), "-1.0 cannot be a time"),
    "damaged log": (changed("events-v1.jsonl", '"done":0.0}', "\0\0"), "line 3, column"),
    "nested": ('{"version":1,"app":"a","result":' + "[" * 100_000, "line 1"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_named_and_the_old_page_stays(run_once, case):
    (run_once.folder / "in.json").write_text(BAD[case][0])
    (run_once.folder / "in.html").write_text("old")
    error = run_once("report", "in.json", code=2).error()
    assert error.startswith(" in.json: ") and BAD[case][1] in error
    assert (run_once.folder / "in.html").read_text() == "old"


def test_bad_usage(run_once):
    shutil.copy(FIXTURES / "report-v1-timeline.json", run_once.folder / "run.json")
    for arguments, cause in [
        (["absent.json"], "absent.json: cannot read it"),
        (["/dev/zero"], "not a JSON object"),
        (["run.json", "-o", "run.json"], "would replace run.json"),
        (["run.json", "-o", "absent/run.html"], "does not exist"),
        (["run.json", "--events", FIXTURES / "events-v1.jsonl"], "none of its runs"),
    ]:
        assert cause in run_once("report", *arguments, code=2).error()
    assert [path.name for path in run_once.folder.iterdir()] == ["run.json"]
