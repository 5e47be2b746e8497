"""hetrun inside a Rust program. The program checks the results, and that it was left as it was."""

import math
import re

import pytest

from support.harness import every_launcher, wait_for


def scenario(run, *words, **options):
    job = run(*words, program="hetrun-test-library", **options)
    assert job.stderr == "" or options.get("code")
    return job.stdout


@every_launcher
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.quick), 3])
def test_every_kind_of_sum(run, ranks):
    assert scenario(run, "sums", "devices=cpu", ranks=ranks) == ""


def test_every_kind_of_sum_on_opencl(run_once, opencl):
    scenario(run_once, "sums", f"devices={opencl}", ranks=2)


def test_every_kind_of_sum_on_the_cpu_and_the_stand_in(run_once, stand_in):
    env = {**stand_in, "STAND_IN_GPUS": "2", "STAND_IN_LOG": "log"}
    scenario(run_once, "sums", ranks=2, env=env)
    log = (run_once.folder / "log").read_text()
    assert log.count("CtxRetain") == 2 and log.count("cuLaunchKernel") > 100
    assert log.count("cuModuleLoad") <= 2 * 10


@every_launcher
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", ["edges", "errors"])
def test_edges_and_errors(run, name, ranks):
    scenario(run, name, "devices=cpu", ranks=ranks)


@pytest.mark.parametrize("ranks,devices", [(1, "cpu:1,cpu:3"), (2, "cpu")])
def test_a_rank_that_lacks_the_memory_fails_the_call_and_no_more(run, ranks, devices):
    scenario(run, "little-memory", f"devices={devices}", ranks=ranks)


def test_a_gpu_source_that_does_not_compile(run_once, stand_in):
    scenario(run_once, "bad-source", ranks=2, env=stand_in)


@every_launcher
def test_a_slow_rank_gets_less(run):
    """In a long sum, and in a short one after it. Load may slow the other rank too, for a time."""

    def gets_less():
        shares = scenario(run, "balance", "devices=cpu:1,cpu:1", ranks=2).split()
        return [0 < float(share) < 0.4 for share in shares] == [True, True]

    wait_for(gets_less)


@every_launcher
def test_reproducible_bits(run):
    lines = [scenario(run, "bits", "reproducible=true", ranks=n).split() for n in [1, 3]]
    assert len({*lines[0], *lines[1]}) == 1
    assert float(lines[0][0]) == pytest.approx(math.fsum(map(math.sin, range(100000))), abs=1e-7)


@every_launcher
def test_a_step_that_the_walltime_stopped_continues_on_other_ranks(run):
    options = ["steps", "checkpoint=saved", "devices=cpu:1,cpu:1"]
    first = scenario(run, *options, "walltime=2", ranks=2, code=75)
    second = scenario(run, *options, ranks=3)
    before, after = (sum(map(int, re.findall(r"computed (\d+)", t))) for t in [first, second])
    assert 0 < before < 1000 and 1000 - before <= after < 1000
    assert not list((run.folder / "saved").iterdir())


@every_launcher
def test_a_loop_of_short_sums_is_stopped_by_the_walltime(run):
    assert scenario(run, "endless", "checkpoint=saved", "walltime=1", "devices=cpu", ranks=2) == ""
