"""`--trace`: what is in it, that the hosts' clocks agree in it, and that Perfetto reads it."""

import collections
import json
import signal
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

from support.browser import Perfetto, chromium
from support.harness import require, wait_for

TWO = ["--devices", "cpu:1,cpu:1"]
FILES = ["--trace", "trace.json", "--report", "report.json"]
MASTER = None


class Slice(NamedTuple):
    device: int | None
    name: str
    start: float
    end: float
    args: dict


class Trace:
    """The file, with times in seconds."""

    def __init__(self, path):
        content = json.loads(path.read_text())
        self.about, self.slices, ends = content["otherData"]["hetrun"], [], {}
        for event in content["traceEvents"]:
            if event["ph"] != "M":
                start, end = event["ts"] / 1e6, (event["ts"] + event.get("dur", 0)) / 1e6
                assert start >= ends.get(event["tid"], 0), "two slices of one track overlap"
                ends[event["tid"]] = end
                device = event["pid"] - 2 if event["pid"] > 1 else MASTER
                self.slices.append(Slice(device, event["name"], start, end, event["args"]))

    def find(self, name, device=...):
        """With those that are merged."""
        named = [it for it in self.slices if it.name in (name, f"{name} (merged)")]
        return [it for it in named if device in (..., it.device)]

    def total(self, name, field, device=...):
        return sum(it.args.get(field, 1) for it in self.find(name, device))

    def items(self):
        """All that are in chunks, in order."""
        ranges = [(it.args["first_item"], it.args["items"]) for it in self.find("chunk")]
        return sorted(item for first, count in ranges for item in range(first, first + count))

    def check_order(self, slack=0.0):
        """A chunk is granted in its round and committed before that ends, whoever's clock tells."""
        rounds = {it.args["round"]: it for it in self.find("round", MASTER)}
        for chunk in self.find("chunk") + self.find("hand-over"):
            own = rounds[chunk.args["round"]]
            assert own.start - slack <= chunk.start <= chunk.end <= own.end + slack


def test_each_chunk_is_in_the_trace_once(run):
    job = ["--items", "600", "--item-ms", "1", "--chunk", "50", "--weights", "1,3"]
    run.triangle(*job, *TWO, *FILES, ranks=3)
    trace, report = Trace(run.folder / "trace.json"), run.json("report.json")
    assert trace.items() == list(range(600))
    items = [[it.args["items"] for it in trace.find("chunk", device)] for device in (0, 1)]
    assert [sum(own) for own in items] == [150, 450]
    # The kernel sleeps for 1 ms an item.
    for device in (0, 1):
        time_s = sum(it.end - it.start for it in trace.find("chunk", device))
        assert time_s >= 0.9 * sum(items[device]) / 1000
    trace.check_order()
    phases = [it for it in trace.slices if it.device is MASTER]
    phases.sort(key=lambda it: it.start)
    assert [it.name for it in phases] == ["start-up", "round", "reduce", "step", "finish"]
    assert phases[0].start == 0 and phases[-1].end == pytest.approx(report["wall_s"], abs=0.2)
    for device in (0, 1):
        [start], [reduce] = trace.find("worker start", device), trace.find("reduce", device)
        assert start.end <= trace.find("chunk", device)[0].start
        assert phases[2].start <= reduce.start <= phases[2].end
    assert (trace.about["merged"], trace.about["clock_error_s"]) == (False, 0)
    assert trace.about["report"] == report


def test_output_tiles_are_named_as_such(run_once):
    run_once.triangle("--outputs", "5000", "--partition", "output", *TWO, *FILES)
    chunks = Trace(run_once.folder / "trace.json").find("chunk")
    assert sum(chunk.args["outputs"] for chunk in chunks) == 5000
    assert sum(chunk.args["pairs"] for chunk in chunks) == 5000 * 1000


def test_a_restart_and_the_checkpoints_show_and_perfetto_reads_them(run_once):
    run = run_once
    (run.folder / "token").touch()
    fault = ["--fault", "segfault", "--fault-item", "700", "--fault-token", "token"]
    saving = ["--checkpoint", "saved", "--checkpoint-interval", "0.2", "--events", "events.jsonl"]
    run.triangle("--item-ms", "2", *fault, *saving, *TWO, *FILES, ranks=3)
    trace, [failed] = Trace(run.folder / "trace.json"), run.events("worker_failed")
    assert trace.items() == list(range(1000))
    [failure], lost = trace.find("failure"), trace.find("lost work", failed["device"])
    assert (failure.device, failure.args["cause"]) == (failed["device"], failed["cause"])
    last = [it for it in lost if it.end <= failure.start][-1].args
    assert 0 <= 700 - last["first_item"] < last["items"]
    first, second = trace.find("worker start", failure.device)
    assert first.end < failure.start <= second.start
    saves = [it for it in trace.find("checkpoint") if it.device is not MASTER]
    logged = [event for event in run.events("checkpoint_saved") if "device" in event]
    assert saves and sorted((it.device, it.args["bytes"]) for it in saves) == sorted(
        (event["device"], event["bytes"]) for event in logged
    )

    with chromium() as browser:
        perfetto = Perfetto(browser, run.folder / "trace.json")
        assert perfetto.query("select name from stats where severity != 'info' and value > 0") == []
        rows = perfetto.query(
            "select process.name as device, thread.name, ts, dur, "
            "extract_arg(slice.arg_set_id, 'args.items') as items from slice "
            "join thread_track on track_id = thread_track.id "
            "join thread using (utid) join process using (upid)"
        )
    names = {MASTER: "master"}
    names |= {n: f"device {n}: cpu:1 on {failed['host']}, rank {n + 1}" for n in (0, 1)}
    expected = sorted(trace.slices, key=lambda it: (names[it.device], it.name, it.start))
    for row, own in zip(sorted(rows), expected, strict=True):
        assert (*row[:2], row[4]) == (names[own.device], own.name, own.args.get("items"))
        assert [row[2], row[2] + row[3]] == pytest.approx([own.start * 1e9, own.end * 1e9], abs=3)


def test_a_recalled_chunk_is_lost_work(run_once):
    run = run_once
    options = [*TWO, *FILES, "--events", "events.jsonl"]
    job, let_go = run.start_held_triangle("--item-ms", "2", *options)
    wait_for(lambda: len(run.events("worker_computing")) == 2)
    run.await_progress(0.01, job)
    frozen = run.events("worker_started")[0]
    job.signal(frozen["pid"], signal.SIGSTOP)
    let_go()
    job.finish()
    trace = Trace(run.folder / "trace.json")
    assert trace.items() == list(range(1000))
    assert trace.find("lost work", frozen["device"])
    for name, event in [("recall", "chunk_recalled"), ("failure", "worker_failed")]:
        assert [it.device for it in trace.find(name)] == [e["device"] for e in run.events(event)]


def test_a_job_that_stops_or_fails_leaves_its_trace(run):
    options = [*TWO, *FILES, "--events", "events.jsonl", "--checkpoint", "saved"]
    job = run.start_triangle("--item-ms", "10", *options, ranks=3)
    run.await_progress(0.05, job)
    (run.folder / "saved" / "stop").touch()
    job.finish(75)
    trace, saved = Trace(run.folder / "trace.json"), run.json("report.json")
    assert len(trace.items()) == round(1000 * sum(device["share"] for device in saved["devices"]))
    assert trace.find("checkpoint") and not trace.find("reduce")

    run.triangle("--fault", "panic", "--fault-item", "999", *TWO, *FILES, ranks=3, code=1)
    trace, report = Trace(run.folder / "trace.json"), run.json("report.json")
    assert "item 999" in report["cause"] and 999 not in trace.items()
    assert len(trace.find("failure")) == sum(len(it["failures"]) for it in report["devices"]) > 0


def test_a_silent_rank_does_not_cost_the_trace(run_once):
    run = run_once
    options = [*TWO, *FILES, "--events", "events.jsonl", "--heartbeat-timeout", "2"]
    job = run.start_triangle("--item-ms", "20", *options, ranks=3)
    run.await_progress(0.05, job)
    job.signal(run.events("rank_started")[2]["pid"], signal.SIGSTOP)
    job.finish(None)
    trace = Trace(run.folder / "trace.json")
    assert "nothing was heard from rank 2" in trace.about["report"]["cause"]
    assert trace.find("chunk", 0)


def test_hosts_with_other_clocks_are_aligned(run, network):
    has_time = subprocess.run(["unshare", "--time", "--monotonic", "1", "true"]).returncode == 0
    require(has_time, "a kernel with time namespaces")
    # Host 2's clock is a day ahead of the master's, and host 3's is 20 s behind.
    for host, shift in [(2, 86400), (3, -20)]:
        (run.folder / f"h{host}.sh").write_text(
            f'[ "$SHIFTED" ] || SHIFTED=1 exec unshare --time --monotonic={shift} '
            '"$0" "$n" "$@"\ncat /proc/self/timens_offsets > "' + f'{run.folder}/shift$n"\n'
        )
    job = ["ep", "--class", "S", "--schedule", "static", "--devices", "cpu:1"]
    network.start([1, 2, 3], *job, *FILES, "--events", "events.jsonl").finish()
    shifts = [int((run.folder / f"shift{host}").read_text().split()[1]) for host in (2, 3)]
    assert shifts == [86400, -20]
    trace = Trace(run.folder / "trace.json")
    error = trace.about["clock_error_s"]
    assert [device["host"] for device in trace.about["report"]["devices"]] == ["h1", "h2", "h3"]
    assert 0 < error < 0.05 and all(trace.find("chunk", device) for device in range(3))
    trace.check_order(error)
    # Unix time is the same on all three, and the trace does not use it. A worker is logged as
    # healthy between its start's end and its first chunk, which brackets the trace's zero.
    brackets = []
    for event in run.events("worker_state"):
        if (event["from"], event["to"]) == ("INIT", "HEALTHY"):
            start, chunk = (trace.find(it, event["device"])[0] for it in ("worker start", "chunk"))
            brackets.append((event["time"] - chunk.start, event["time"] - start.end))
    earliest, latest = zip(*brackets, strict=True)
    assert len(brackets) == 3 and max(earliest) <= min(latest) + 2 * error + 1e-4


def test_a_long_run_is_merged_and_keeps_its_totals(run_once):
    run = run_once
    # Only under this partition does a CPU device take each chunk by itself.
    job = ["--items", "225000", "--outputs", "1", "--chunk", "1", "--partition", "output"]
    run.triangle(*job, "--devices", "cpu:1", *FILES)
    trace, report = Trace(run.folder / "trace.json"), run.json("report.json")
    assert trace.about["merged"] and 500 < len(trace.slices) <= trace.about["slices_max"] < 3e5
    assert (trace.total("chunk", "count"), trace.total("chunk", "pairs")) == (225_000, 225_000)
    # The tracks that are short lose nothing.
    assert [it.args["round"] for it in trace.find("round")] == [1]
    counts = collections.Counter()
    for track in report["timeline"]["tracks"]:
        counts[track["activity"]] += sum(span[3] for span in track["spans"])
        counts["spans"] += len(track["spans"])
    assert (counts["chunk"], counts["round"]) == (225_000, 1) and counts["spans"] <= 2000


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ep", "--class=S", "--trace", "absent/t.json"], "the folder absent does not exist"),
        (["ep", "--class=S", "--trace", "a.json", "--report", "a.json"], "--trace names a.json"),
        (["exec", "--trace", "t.json", "--", "true"], "give --events"),
    ],
)
def test_a_trace_that_cannot_be_made_is_refused_first(run_once, arguments, cause):
    assert cause in run_once(*arguments, code=2).error()
    assert not list(run_once.folder.iterdir())


@pytest.fixture
def device(request):
    """The option and the environment for a kind of device. None of them is a GPU."""
    if request.param == "stand_in":
        return "--devices=cuda:0", request.getfixturevalue("stand_in")
    name = "cpu:1" if request.param == "cpu" else request.getfixturevalue("opencl")
    return f"--devices={name}", {}


def is_within(inner, outers):
    return any(it.start <= inner.start and inner.end <= it.end + 1e-6 for it in outers)


@pytest.mark.parametrize("device", ["opencl", "stand_in"], indirect=True)
def test_the_copies_of_a_gpu_lie_in_the_orders_that_made_them(run_once, device):
    run = run_once
    np.save(run.folder / "in.npy", np.ones((3000, 2)))
    (run.folder / "sum.c").write_text("real term(const real *item, long j) { return item[1]; }")
    job = ["kernel", "sum.c", "--input", "in.npy", "--outputs", "10", "-o", "out.npy"]
    run(*job, "--chunk", "1000", device[0], *FILES, env=device[1])
    assert np.load(run.folder / "out.npy").tolist() == [3000] * 10
    trace = Trace(run.folder / "trace.json")
    uploaded = [
        sum(it.args["bytes"] for it in trace.find("upload") if is_within(it, [chunk]))
        for chunk in trace.find("chunk")
    ]
    # Items go up in pages of 1 KiB.
    assert sum(uploaded) == 3000 * 2 * 8 and all(abs(it - 1000 * 2 * 8) < 1024 for it in uploaded)
    downloads, hand_overs = trace.find("download"), trace.find("hand-over")
    assert len(trace.find("chunk")) == 3 and len(downloads) == len(hand_overs) > 0
    assert all(is_within(it, hand_overs) and it.args["bytes"] % 80 == 0 for it in downloads)
    assert len({it.start for it in trace.find("upload")}) == len(trace.find("upload")) > 1


@pytest.mark.parametrize("device", ["cpu", "stand_in"], indirect=True)
def test_the_copies_of_layers_are_those_that_the_report_counts(run_once, tiny, device):
    job = tiny.train("--steps=2", "--global-batch-size=2", "--enable-tensor-offload", device[0])
    run_once(*job, "--trace", "trace.json", env=device[1])
    trace = Trace(run_once.folder / "trace.json")
    offload, fetches = trace.about["report"]["devices"][0]["offload"], trace.find("layer fetch")
    assert len(fetches) == offload["prefetch_ops"] > 0
    assert trace.total("layer fetch", "bytes") == offload["prefetch_bytes"]
    assert len({it.args["layer"] for it in fetches}) > 2
    waits = trace.find("layer wait")
    assert waits and all(is_within(it, trace.find("chunk")) for it in waits)
    assert trace.find("upload") and trace.find("download")
    assert [it.args["round"] for it in trace.find("reduce", 0)] == [1, 2]
