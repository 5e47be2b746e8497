"""NAS EP against its published sums."""

import functools

import numpy as np
import pytest

PUBLISHED = {
    "S": (-3.247834652034740e3, -6.958407078382297e3),
    "W": (-2.863319731645753e3, -6.320053679109499e3),
    "A": (-4.295875165629892e3, -1.580732573678431e4),
}
REPORT = ["--report", "report.json"]


@functools.cache
def counts_of_class_s():
    states = np.cumprod(np.full(2**18, 5**13, np.uint64))
    state, counts = 271828183, np.zeros(10, int)
    for _ in range(2**25 // len(states)):
        drawn = states * np.uint64(state) % np.uint64(2**46)
        state, (x, y) = drawn[-1], (drawn / 2.0**45 - 1).reshape(-1, 2).T
        t = x * x + y * y
        larger, t = np.maximum(abs(x), abs(y))[t <= 1], t[t <= 1]
        counts += np.bincount((larger * np.sqrt(-2 * np.log(t) / t)).astype(int), minlength=10)
    return counts.tolist()


def checked_result(run, name):
    result = run.json("report.json")["result"]
    assert (result["sx"], result["sy"]) == pytest.approx(PUBLISHED[name], rel=1e-10)
    assert result["verified"] is True and result["pairs"] == sum(result["counts"])
    assert name != "S" or result["counts"] == counts_of_class_s()
    return result


def ep(run, name, *options, **launch):
    assert "verified: true" in run("ep", "--class", name, *REPORT, *options, **launch).stdout
    return checked_result(run, name)


def shares(run):
    return [device["share"] for device in run.json("report.json")["devices"]]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_cpu_and_opencl_verify_with_the_same_digits(run_once, opencl, name):
    assert ep(run_once, name, "--devices", "cpu") == ep(run_once, name, "--devices", opencl)


@pytest.mark.quick
def test_the_division_of_the_work_changes_no_digit(run):
    alone = ep(run, "S", "--devices", "cpu:1")
    division = ["--devices", "cpu:1,cpu:1", "--schedule", "static", "--chunk", "37"]
    assert ep(run, "S", *division, ranks=3) == alone
    assert len(shares(run)) == 2 and min(shares(run)) > 0
    assert ep(run, "S", "--devices", "cpu", "--reproducible", ranks=2) == alone


def test_the_portable_kernel_changes_no_digit(run_once):
    portable = ep(run_once, "S", "--devices", "cpu", env={"HETRUN_SIMD": "portable"})
    assert portable == ep(run_once, "S", "--devices", "cpu")


def test_the_cuda_kernel_changes_no_digit(run_once, stand_in):
    division = ["--devices", "cpu:1,cuda:0", "--schedule", "static", "--weights", "15,1"]
    mixed = ep(run_once, "S", *division, env=stand_in)
    assert shares(run_once) == pytest.approx([15 / 16, 1 / 16])
    assert mixed == ep(run_once, "S", "--devices", "cpu")


def test_a_stopped_job_continues_but_not_as_another_class(run_once):
    options = ["--devices", "cpu:1", "--checkpoint", "saved", "--events", "events.jsonl"]
    slow = {"HETRUN_SIMD": "portable"}
    job = run_once.start("ep", "--class", "A", *options, "--chunk", "64", env=slow)
    run_once.await_progress(0.002, job)
    (run_once.folder / "saved/stop").touch()
    job.finish(75)
    assert "--class" in run_once("ep", "--class", "B", *options, code=2).error()
    ep(run_once, "A", *options)
    assert 0 < run_once.json("report.json")["resumed_share"] < 1


@pytest.mark.parametrize("arguments", [[], ["--class", "E"]])
def test_the_class_must_be_a_known_one(run_once, arguments):
    assert "--class" in run_once("ep", *arguments, code=2).error()
