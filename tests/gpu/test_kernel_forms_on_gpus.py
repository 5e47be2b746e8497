"""Every form of values and reduction gives NumPy's or SciPy's answer on PoCL and the stand-in."""

import pytest

from support.kernel_forms import FORMS

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@every_form
@pytest.mark.parametrize("device", ["opencl", "stand-in"], indirect=True)
def test_on_one_device(run_once, device, form):
    run_once(*form.arguments(run_once, devices=device["devices"]), env=device.get("env"))
    form.check(run_once)


@every_form
def test_three_ranks_with_all_kinds_of_device(run_once, opencl, stand_in, form):
    partition = ["both", "input", "output"][len(form.source) % 3]
    options = ["--weights", "1,1,1", "--report", "report.json"]
    words = form.arguments(
        run_once, *options, devices=f"cpu:2,{opencl},cuda:0", partition=partition
    )
    run_once(*words, ranks=3, env=stand_in)
    form.check(run_once)
    assert all(device["share"] > 0.2 for device in run_once.json("report.json")["devices"])


@every_form
def test_a_worker_that_is_lost_in_mid_job_changes_nothing(run_once, stand_in, form):
    (run_once.folder / "token").touch()
    words = form.arguments(run_once, "--chunk", "40", "--report", "report.json", devices="cuda:0")
    run_once(*words, env={**stand_in, "STAND_IN_FAULT": "sticky:0:3:token"})
    form.check(run_once)
    assert run_once.json("report.json")["devices"][0]["restarts"] == 1
