"""Budgets, the order of copies, and training through faults."""

import re
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.gpt2 import OFFLOAD, configure, contents, pytorch, result, trained_bytes
from support.harness import ROOT, require, wait_for

EVENTS = ["--events", "events.jsonl"]
SAVING = ["--checkpoint", "saved", "--checkpoint-interval", "0.001", *EVENTS]
LONG = ["--steps=40", "--global-batch-size=24", "--micro-batch-size=2", "--reproducible"]


def offload(run):
    return run.json("report.json")["devices"][0].get("offload")


def test_a_budget_keeps_the_layers_that_fit(run_once, tiny):
    job = tiny.score("--devices=cpu", "--micro-batch-size=1")
    run_once(*job)
    assert offload(run_once) is None
    run_once(*job, OFFLOAD)
    least, layer_bytes = offload(run_once), 4 * (12 * 18**2 + 13 * 18)
    assert least["peak_resident_bytes"] == 2 * layer_bytes + 4 * 2 * 18
    run_once(*job, f"--device-memory={least['peak_device_bytes'] + layer_bytes}b")
    assert offload(run_once)["peak_resident_bytes"] == least["peak_resident_bytes"] + layer_bytes


def test_a_budget_below_the_minimum_names_one_that_works(run_once, tiny):
    message = run_once(*tiny.train("--steps=1", "--device-memory=10kb"), code=2).error()
    assert not (run_once.folder / "trained").exists()
    least = re.search(r"the minimum for this model is (\w+)", message)[1]
    run_once(*tiny.train("--steps=1", f"--device-memory={least}"))


def test_offload_switches_itself_on_for_a_small_gpu(run_once, tiny, with_cublas):
    job = tiny.score("--devices=cuda:0", "--micro-batch-size=2")
    run_once(*job, "--device-memory=1gb", OFFLOAD, env=with_cublas)
    whole = offload(run_once)["peak_device_bytes"]
    run_once(*job, env={**with_cublas, "STAND_IN_MEMORY": str(whole)})
    assert offload(run_once)["peak_device_bytes"] <= 0.8 * whole
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["f32"]["loss"], rel=1e-5)


def test_layers_come_on_their_own_stream_and_each_order_is_needed(run_once, tiny, with_cublas):
    steps = ["--steps=1", "--global-batch-size=1", "--devices=cuda:0", "--max-restarts=0"]
    # The stand-in copies as late as it can, so only a lone slot shows a copy that comes too soon.
    steps += ["--tensor-offload-num-prefetch-layers=0"]
    job, env = tiny.train(*steps, OFFLOAD, context=3), {**with_cublas, "STAND_IN_LOG": "log"}
    assert "cuBLAS" not in run_once(*job, env=env).stderr
    expected = result(run_once)
    calls = [line.split()[2:] for line in (run_once.folder / "log").read_text().splitlines()]
    # A block's weights come on one stream, and its gradient leaves on another, in f32.
    copying = {call[1] for call in calls if f"bytes={4 * (12 * 18**2 + 13 * 18)}" in call[2:]}
    computing = {call[1] for call in calls if call[0] in ["cuLaunchKernel", "cublasSgemm"]}
    assert len(computing) == 1 and len(copying - computing) == 2
    assert not any(call[0] == "spin" for call in calls)
    # A host that ran far ahead would show no progress while it waited. A block has four products.
    between_waits = " ".join(call[0] for call in calls).split("cuEventSynchronize")
    assert between_waits[0].count("cublasSgemm") == 2 * 4
    orders = {
        call[-1].removeprefix("site="): call[1] for call in calls if call[0] == "cuStreamWaitEvent"
    }
    needed = set()
    for site, stream in orders.items():
        job_without = run_once.start(*job, env={**with_cublas, "STAND_IN_SKIP_WAIT": site})
        if job_without.process.wait(60) != 0 or result(run_once) != expected:
            needed.add(stream)
    # test_training_state.py shows that the gradients' stream must wait too.
    fetching = next(call[1] for call in calls if call[1:] and call[1] in copying - computing)
    assert needed >= {fetching} | computing


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.fixture
def is_as_undisturbed(run_once, tiny, undisturbed):
    if not undisturbed:
        run_once(*tiny.train(*LONG, "--devices=cpu"))
        undisturbed.update(result=result(run_once), model=trained_bytes(run_once))
        shutil.rmtree(run_once.folder / "trained")
    return lambda run: undisturbed == {"result": result(run), "model": trained_bytes(run)}


@pytest.mark.parametrize("options", [[], [OFFLOAD]], ids=["resident", "offload"])
def test_workers_killed_in_mid_step_change_no_bit(run_once, tiny, is_as_undisturbed, options):
    devices = ["--devices=cpu:1,cpu:1", "--max-restarts=99"]
    job = run_once.start(*tiny.train(*LONG, *devices, *EVENTS, *options), ranks=3)
    for step in range(2, 30, 4):
        wait_for(lambda n=step: job.has_ended() or len(run_once.events("round_finished")) >= n)
        job.signal(run_once.events("worker_started")[-1]["pid"], signal.SIGKILL)
    job.finish()
    assert is_as_undisturbed(run_once) and run_once.json("report.json")["metrics"]["restarts"]


def test_training_continues_on_other_ranks_after_a_stop_and_a_kill(
    run_once, tiny, is_as_undisturbed
):
    run, training = run_once, tiny.train(*LONG, *SAVING)
    job = run.start(*training, OFFLOAD, "--devices=cpu:1,cpu:1", ranks=3)
    wait_for(lambda: run.events("round_finished"))
    (run.folder / "saved" / "stop").touch()
    job.finish(75)
    stopped_in = len(run.events("round_finished")) + 1
    job = run.start(*training, "--devices=cpu:1")
    wait_for(lambda: len(run.events("round_finished")) > stopped_in + 3)
    job.end()
    run(*training, OFFLOAD, "--devices=cpu", ranks=2)
    rounds = [event["round"] for event in run.events("generation_started")]
    assert rounds[:2] == [1, stopped_in] and rounds[2] >= stopped_in and is_as_undisturbed(run)


def test_two_hosts_train_as_one(run, network, tiny):
    job = tiny.train("--steps=3", "--micro-batch-size=2", "--reproducible", "--devices=cpu:1")
    run(*job)
    expected = trained_bytes(run)
    for options in [[], [OFFLOAD]]:
        network.start([1, 2], *job, *options, "--weights=1,1").finish()
        assert trained_bytes(run) == expected


def test_a_loss_that_turns_nan_keeps_the_last_good_checkpoint(run_once, tiny):
    # Each step makes the weights three times as large.
    job = tiny.train("--steps=60", "--lr=1", "--weight-decay=4", "--global-batch-size=64", *SAVING)
    message = run_once(*job, code=1).error()
    step = int(re.search(r"NaN or infinite in step (\d+); try a lower --lr", message)[1])
    assert step > 2 and not (run_once.folder / "trained").exists()
    calmer = ["--lr=0" if word == "--lr=1" else word for word in job]
    # A start that stops before it has saved a step with the new rate leaves the change allowed.
    (run_once.folder / "saved" / "stop").touch()
    run_once(*calmer, code=75)
    assert "had --lr 1 and" in run_once(*calmer).stderr
    assert 1 < run_once.events("generation_started")[-1]["round"] < step
    assert len(result(run_once)["losses"]) == 60


def test_the_example_checks_its_own_sum(run_once, opencl):
    require(run_once.program("examples/layers").exists(), "the example that cargo test builds")
    devices = [f"--devices=cpu:1,{opencl}", "--weights=1,1"]
    job = run_once(OFFLOAD, *devices, "--report=report.json", program="examples/layers")
    assert "4096000" in job.stdout and offload(run_once)["peak_resident_bytes"] == 2 * 4 * 64**2


STORED = ROOT / "tests" / "fixtures" / "checkpoint-store-v1"
STORED_JOB = ["gpt2", "train", "--model=model", "--text=model/text.txt", "--context=4"]
STORED_JOB += ["--steps=200", "-o", "trained", "--report=report.json", "--devices=cpu", *SAVING]


@pytest.fixture(scope="module")
def stored_courses():
    """PyTorch's first 120 steps, and its last 80 from the stored state at --lr 1e-3 and at 1e-4."""
    return pytorch("continue", STORED)


# Each size of micro-batch sums the products in another order, as another CPU does.
@pytest.mark.parametrize("micro_batch", [pytest.param(8, marks=pytest.mark.quick), 3, 1])
def test_the_stored_checkpoint_of_a_training_job_continues(run_once, stored_courses, micro_batch):
    """At its own rate this job is chaotic after step 120: a change of 1e-7 in the weights moves the
    last loss by 1e-3, even in PyTorch's f64. So the bound grows with the step. At a tenth of the
    rate rounding errors stay small, and every loss and weight is held to a tight bound."""
    before, after, calm = stored_courses

    def continued(*options):
        for name in ["saved", "trained"]:
            shutil.rmtree(run_once.folder / name, ignore_errors=True)
        shutil.copytree(STORED, run_once.folder, dirs_exist_ok=True)
        run_once(*STORED_JOB, f"--micro-batch-size={micro_batch}", *options)
        assert run_once.events("generation_started")[-1]["round"] == 121
        return result(run_once)

    errors = np.abs(
        np.divide(continued("--lr=0.001")["losses"], before["losses"] + after["losses"]) - 1
    )
    for step, bound in [(125, 2e-6), (140, 3e-5), (170, 1e-3), (200, 2e-2)]:
        assert errors[:step].max() < bound, step

    course = continued("--lr=0.0001", "--change-optimiser")
    assert course["losses"] == pytest.approx(before["losses"] + calm["losses"], rel=1e-5)
    errors = np.abs(np.divide(course["grad_norms"], before["grad_norms"] + calm["grad_norms"]) - 1)
    assert errors[:125].max() < 1e-4 and np.median(errors[125:]) < 1e-4
    for name, values in load_file(run_once.folder / "trained" / "model.safetensors").items():
        # The keys' bias moves no loss. Its gradient is rounding error alone, which AdamW scales up.
        is_sound = np.arange(values.size) // 4 != 1 if name.endswith("c_attn.bias") else True
        assert np.abs((values.ravel() - calm["weights"][name]) * is_sound).max() < 1e-4, name


@pytest.mark.parametrize("change", [["--lr=0.01"], ["--lr=0.001", "--clip-grad=0"], []])
def test_a_checkpoint_refuses_another_optimiser_and_stays_as_it_is(run_once, change):
    shutil.copytree(STORED, run_once.folder, dirs_exist_ok=True)
    message = run_once(*STORED_JOB, *change, code=2).error()
    assert "had --lr 0.001 and --clip-grad 1," in message and "--change-optimiser" in message
    saved = run_once.folder / "saved"
    assert sorted(path.name for path in run_once.folder.iterdir()) == ["model", "saved"]
    assert contents(saved / "generation-000001") == contents(STORED / "saved" / "generation-000001")
    assert run_once.json("saved/status.json")["generation"] == 1


@pytest.mark.parametrize(
    "cause,code",
    [("the loss is NaN or infinite in step 122; try a lower --lr", 0), ("no device is left", 2)],
)
def test_of_an_earlier_releases_failures_only_a_divergence_frees_the_rate(run_once, cause, code):
    shutil.copytree(STORED, run_once.folder, dirs_exist_ok=True)
    failed = configure("status.json", state="failed", stopped_by=None, cause=cause)
    failed(run_once.folder / "saved")
    assert "had --lr 0.001" in run_once(*STORED_JOB, "--lr=0.0001", code=code).stderr
