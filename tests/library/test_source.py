"""Sums from source in a Rust program, which checks their results itself."""

import pytest

from support.harness import every_launcher


def scenario(run, *words, **options):
    job = run(*words, program="hetrun-test-source", **options)
    assert job.stderr == "" or options.get("code")
    assert job.stdout == ""


@every_launcher
def test_every_form_from_every_place(run):
    scenario(run, "forms", "devices=cpu", ranks=3)


def test_every_form_alone_and_reproducibly(run_once):
    scenario(run_once, "forms", "devices=cpu:1,cpu:1", "reproducible=true")


def test_every_form_on_opencl(run_once, opencl):
    scenario(run_once, "forms", f"devices={opencl}", ranks=2)


def test_one_context_serves_every_form_on_the_stand_in(run_once, stand_in):
    scenario(run_once, "forms", "devices=gpu", env={**stand_in, "STAND_IN_LOG": "log"})
    log = (run_once.folder / "log").read_text()
    assert log.count("CtxRetain") == 1 and log.count("cuModuleLoad") == 2 * 5


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", ["arrays", "errors"])
def test_registered_arrays_and_bad_input(run, name, ranks):
    scenario(run, name, "devices=cpu", ranks=ranks)


@pytest.mark.parametrize(
    "ranks,options", [(3, ["devices=cpu"]), (None, ["devices=cpu:1,cpu:1", "reproducible=true"])]
)
def test_values_reductions_and_cutoffs(run, ranks, options):
    assert run(*options, program="hetrun-test-reductions", ranks=ranks).stderr == ""


def test_an_item_that_crashes_or_hangs_fails_one_call_and_not_the_program(run_once):
    scenario(run_once, "bad-items", "devices=cpu", "stall-timeout=0.5", ranks=2)


@pytest.mark.quick
def test_a_worker_lasts_and_is_replaced(run_once):
    scenario(run_once, "lasting", "devices=cpu")


def test_a_checkpoint_continues_for_the_same_targets_only(run_once):
    options = ["long", "devices=cpu", "checkpoint=saved", "events=events.jsonl"]
    saved = run_once.folder / "saved"

    def resumed_share(target, *more, **how):
        scenario(run_once, *options, *more, env={"TARGET": target}, **how)
        return run_once.events("generation_started")[-1]["resumed_share"]

    while resumed_share("2", "walltime=1", code=75) == 0:
        assert len(run_once.events("generation_started")) < 20
    assert resumed_share("3", "walltime=1", code=75) == 0
    assert len(list(saved.iterdir())) == 2
    assert resumed_share("2", ranks=2) > 0
    assert len(list(saved.iterdir())) == 1
