"""Items and targets stay in device memory. The stand-in's log shows what moves; it is no GPU."""

import collections

import numpy as np
import pytest

from support.stand_in import calls_of, uploaded_bytes

ROWS, COLUMNS, ROUNDS = 6000, 8, 12
TABLE_BYTES = ROWS * COLUMNS * 8


def peak_device_bytes(run):
    held, peak = {}, 0
    for it in calls_of(run):
        if it["call"] == "cuMemAlloc":
            held[it["address"]] = int(it["bytes"])
        elif it["call"] == "cuMemFree":
            del held[it["address"]]
        peak = max(peak, sum(held.values()))
    return peak


@pytest.fixture
def kmeans(run_once):
    """Runs twelve iterations, and compares the centres and the labels with those of the CPU."""
    rows = np.random.default_rng(0).normal(size=(ROWS, COLUMNS))
    np.save(run_once.folder / "rows.npy", rows)
    np.save(run_once.folder / "init.npy", rows[:4])
    words = ["kmeans", "rows.npy", "--init", "init.npy", "--iterations", ROUNDS, "--tolerance", "0"]
    words += ["--reproducible", "--report", "report.json", "-o", "out.npy", "--labels", "of.npy"]

    def outputs(*more, **options):
        run_once(*words, *more, **options)
        assert run_once.json("report.json")["result"]["iterations"] == ROUNDS
        return [(run_once.folder / name).read_bytes() for name in ["out.npy", "of.npy"]]

    expected = outputs("--devices", "cpu")

    def run(*more, env=None, **options):
        assert outputs(*more, env={**(env or {}), "STAND_IN_LOG": "log"}, **options) == expected
        return run_once.json("report.json")

    return run


@pytest.mark.quick
def test_twelve_rounds_upload_the_table_once(run_once, stand_in, kmeans):
    kmeans("--devices", "gpu", env=stand_in)
    assert TABLE_BYTES <= uploaded_bytes(run_once) <= 1.1 * TABLE_BYTES


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("split,tables", [(["--weights=1,1"], 1.1), ([], 2.1)])
def test_two_gpus_keep_the_rows_they_get(run_once, stand_in, kmeans, ranks, split, tables):
    """Without weights the parts move with the stand-ins' speeds, but no GPU gets a row twice."""
    env = {**stand_in, "STAND_IN_GPUS": "2"}
    assert len(kmeans("--devices", "gpu", *split, env=env, ranks=ranks)["devices"]) == 2
    assert TABLE_BYTES <= uploaded_bytes(run_once) <= tables * TABLE_BYTES


def test_opencl_keeps_the_table_too(opencl, kmeans):
    [device] = kmeans("--devices", opencl)["devices"]
    assert TABLE_BYTES <= device["uploaded_bytes"] <= 1.1 * TABLE_BYTES


@pytest.mark.parametrize("cause", ["budget", "another process"])
def test_what_does_not_fit_is_streamed(run_once, stand_in, kmeans, cause):
    room = 0.9 * TABLE_BYTES
    if cause == "budget":
        report = kmeans("--devices", "gpu", "--device-memory", f"{room:.0f}", env=stand_in)
    else:
        report = kmeans("--devices", "gpu", env={**stand_in, "STAND_IN_MEMORY": f"{room:.0f}"})
    assert report["metrics"]["restarts"] == 0 and peak_device_bytes(run_once) <= room
    # A third of the table stays at least.
    assert 2 * TABLE_BYTES < uploaded_bytes(run_once) < (1 + ROUNDS * 2 / 3) * TABLE_BYTES


def test_memory_that_is_taken_meanwhile_costs_no_restart(run_once, stand_in, kmeans):
    kmeans("--devices", "gpu", env=stand_in)
    sizes = [int(it["bytes"]) for it in calls_of(run_once) if it["call"] == "cuMemAlloc"]
    (run_once.folder / "log").unlink()
    (run_once.folder / "token").touch()
    fault = f"oom:0:{sizes.index(TABLE_BYTES) + 1}:token"
    report = kmeans("--devices", "gpu", env={**stand_in, "STAND_IN_FAULT": fault})
    # The first round is streamed, and the second finds the memory free again.
    assert report["metrics"]["restarts"] == 0
    assert 2 * TABLE_BYTES <= uploaded_bytes(run_once) <= 2.1 * TABLE_BYTES


def test_items_that_have_gone_to_another_gpu_make_way(run_once, stand_in):
    env = {**stand_in, "STAND_IN_LOG": "log"}
    run_once("conform", "cuda:0", "resident-moves", program="hetrun-gpu-check", env=env)
    # Each half has 50,000 bytes. Part of the second is streamed once, before the first makes way.
    assert 100_000 < uploaded_bytes(run_once) < 150_000


def test_a_job_of_one_round_keeps_no_items(run_once, stand_in):
    (run_once.folder / "k.c").write_text("real term(const real *x, long j) { return x[0]; }")
    np.save(run_once.folder / "in.npy", np.ones((20000, 50)))
    env = {**stand_in, "STAND_IN_LOG": "log", "STAND_IN_MEMORY": "16000000"}
    words = ["kernel", "k.c", "--input", "in.npy", "--outputs", "1", "-o", "out.npy"]
    run_once(*words, "--devices", "gpu", env=env)
    assert np.load(run_once.folder / "out.npy").tolist() == [20000]
    assert peak_device_bytes(run_once) < 20000 * 50 * 8 / 2


def test_a_new_worker_fetches_the_table_again(run_once, stand_in, kmeans):
    (run_once.folder / "token").touch()
    report = kmeans("--devices", "gpu", env={**stand_in, "STAND_IN_FAULT": "sticky:0:12:token"})
    assert report["metrics"]["restarts"] == 1
    assert TABLE_BYTES < uploaded_bytes(run_once) <= 2.1 * TABLE_BYTES


def test_the_next_chunk_is_queued_before_the_last_ends(run_once, stand_in):
    (run_once.folder / "k.c").write_text("real term(const real *x, long j) { return x[0] * j; }")
    np.save(run_once.folder / "in.npy", np.arange(20000.0))
    words = ["kernel", "k.c", "--input", "in.npy", "--outputs", "2", "-o", "out.npy"]
    env = {**stand_in, "STAND_IN_LOG": "log"}
    run_once(*words, "--devices", "gpu", "--chunk", "500", env=env)
    assert np.load(run_once.folder / "out.npy").tolist() == [0, 19999 * 10000]
    # Each chunk is one launch. The stream runs dry only where the sums are fetched.
    queued, pauses, hand_overs, last = 0, 0, 0, None
    for it in calls_of(run_once):
        if it["call"] == "cuLaunchKernel":
            pauses, queued, last = pauses + (queued == 0), 1, None
        elif it["call"] == "cuEventRecord" and queued and last is None:
            last = it["event"]
        elif it["call"] == "cuMemcpyDtoHAsync" or (
            it["call"] == "cuEventSynchronize" and it["event"] == last
        ):
            queued = 0
        hand_overs += it["call"] == "cuMemcpyDtoHAsync"
    assert sum(it["call"] == "cuLaunchKernel" for it in calls_of(run_once)) == 40
    assert pauses <= hand_overs + 1 < 20


def test_a_repeated_library_call_uploads_only_what_has_changed(run_once, stand_in):
    env = {**stand_in, "STAND_IN_LOG": "log"}
    run_once("devices=gpu", program="hetrun-test-resident", env=env)
    moved = collections.defaultdict(int)
    for it in calls_of(run_once):
        if it["call"] == "call":
            _gpu, _call, name = it
        elif it["call"] == "cuMemcpyHtoDAsync":
            moved[name] += int(it["bytes"])
    items, targets, page = 3000 * 24, 2 * 3000 * 8, 1100
    for name in ["same", "first-targets", "other-source", "plain-same"]:
        assert moved[name] < 200 * (name == "other-source") + 1, name
    for name in ["setting", "one-item", "one-target", "plain-one-item", "twin-state"]:
        assert 0 < moved[name] < page, name
    assert 0 < moved["twin-one-item"] < page
    wholes = {"first": items + targets, "all-items": items, "other-targets": targets}
    for name, size in {**wholes, "plain-first": items + targets, "twin-first": items}.items():
        assert size <= moved[name] < size + page, name


@pytest.mark.parametrize("ranks", [None, 2])
def test_changed_arrays_reach_every_device(run_once, stand_in, opencl, ranks):
    options = [f"devices=cpu:1,cuda:0,cuda:1,{opencl}", "device-memory=100kb"]
    env = {**stand_in, "STAND_IN_GPUS": "2"}
    assert run_once(*options, program="hetrun-test-resident", env=env, ranks=ranks).stderr == ""


def test_library_calls_go_on_while_a_gpu_starts_and_it_joins_later_ones(run_once, stand_in):
    env = {**stand_in, "STAND_IN_LOG": "log", "STAND_IN_HOLD": "context:go"}
    run_once("late-gpu", "events=events.jsonl", program="hetrun-test-resident", env=env)
    # A call that has counted on the GPU in vain needs a master. Few of the first hundred did.
    assert 0 < (run_once.folder / "go").read_text().count("sum_finished") < 30
    assert len({it["pid"] for it in run_once.events("worker_started") if it["kind"] == "cuda"}) == 1
