"""Every form of values and reduction gives NumPy's or SciPy's answer, however a job is divided."""

import dataclasses
import re
import signal

import pytest

from support.harness import wait_for
from support.kernel_forms import FORMS

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@every_form
def test_on_the_cpu(run_once, form):
    run_once(*form.arguments(run_once))
    form.check(run_once)


@every_form
def test_in_f32_with_fast_math(run_once, form):
    run_once(*form.arguments(run_once, "--precision", "f32", "--fast-math"))
    form.check(run_once, tolerance=1e-5)


@every_form
def test_reproducible_bytes(run_once, form):
    found = set()
    for ranks, devices, partition, others in [
        (None, "cpu:1", "both", []),
        (3, "cpu:1,cpu:2", "input", ["--chunk", "1"]),
        (2, "cpu:2,cpu:1", "output", ["--weights", "1,2"]),
    ]:
        options = ["--reproducible", *form.bound, *others]
        words = form.arguments(run_once, *options, devices=devices, partition=partition)
        run_once(*words, ranks=ranks)
        found.add(form.check(run_once, tolerance=1e-9 if form.bound else 1e-14))
    assert len(found) == 1


@pytest.mark.parametrize("name", ["smallest", "softmax"])
def test_each_mpi_joins_records(run, name):
    run(*FORMS[name].arguments(run, "--weights", "1,1", devices="cpu:1,cpu:1"), ranks=3)
    FORMS[name].check(run)


def slowed(form):
    """The form with a function that spins for SPINS steps first."""
    spin = "{ volatile int spent = 0; while (spent < SPINS) spent++;"
    source = re.sub(r"((?:term|scatter)\(.*\)) \{", rf"\1 {spin}", form.source, count=1)
    return dataclasses.replace(form, source=source)


@pytest.mark.parametrize(
    "name,pairs,options",
    [
        ("forces", 94e3, []),
        ("maximum", 94e3, []),
        ("smallest", 94e3, ["--partition", "output"]),
        ("logsumexp", 94e3, []),
        ("softmax", 94e3, ["--reproducible"]),
        ("near smallest", 600, []),
        ("near count", 17e3, []),
    ],
)
def test_a_killed_worker_and_a_stop_change_nothing(run_once, name, pairs, options):
    run, form = run_once, slowed(FORMS[name])
    options = [*options, "--param", f"SPINS={int(1.5e9 / pairs)}", "--checkpoint", "saved"]
    words = form.arguments(run, *options, "--events", "events.jsonl", devices="cpu:1")
    job = run.start(*words, ranks=2)
    wait_for(
        lambda: run.events("round_finished" if "--reproducible" in options else "worker_computing")
    )
    job.signal(run.events("worker_started")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: len(run.events("worker_computing")) == 2)
    (run.folder / "saved" / "stop").touch()
    job.finish(75)
    run(*words, "--report", "report.json")
    form.check(run)
    assert run.json("report.json")["resumed_share"] > 0
