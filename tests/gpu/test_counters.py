"""The report's counters for a GPU, against the log of the stand-in for the driver, and on PoCL."""

import numpy as np
import pytest

from support.harness import ROOT
from support.stand_in import calls_of

COUNTERS = ["uploaded_bytes", "downloaded_bytes", "launches", "waits"]
COULOMB = ["--origin=-20,-20,-20", "--counts=12,12,20", "--spacing=2", "-o", "map.npy"]


def logged(run, gpu):
    """The four counters, by what the stand-in was asked to do on that physical device."""
    own = [call for call in calls_of(run) if call["gpu"] == str(gpu)]

    def calls(*names):
        return [call for call in own if call["call"] in names]

    return [
        sum(int(call["bytes"]) for call in calls("cuMemcpyHtoDAsync", "cuMemcpyHtoD")),
        sum(int(call["bytes"]) for call in calls("cuMemcpyDtoHAsync", "cuMemcpyDtoH")),
        len(calls("cuLaunchKernel", "cublasSgemm")),
        len(calls("cuEventSynchronize", "cuStreamSynchronize", "cuCtxSynchronize")),
    ]


def reported(device):
    return [device[name] for name in COUNTERS]


def test_each_of_two_gpus_counts_its_own_calls_over_all_rounds(run_once, stand_in):
    np.save(run_once.folder / "in.npy", np.random.default_rng(0).random((900, 5), np.float32))
    words = ["kmeans", "in.npy", "-k", "4", "--iterations=3", "-o", "out.npy", "--weights=1,1,2"]
    env = {**stand_in, "STAND_IN_GPUS": "2", "STAND_IN_LOG": "log"}
    run_once(*words, "--report", "report.json", env=env)
    cpu, *gpus = run_once.json("report.json")["devices"]
    assert [reported(gpu) for gpu in gpus] == [logged(run_once, 0), logged(run_once, 1)]
    assert all(reported(gpus[0])) and not {*COUNTERS, "host_wait_s", "bus_wait_s"} & set(cpu)


def test_the_counters_include_a_worker_that_failed(run_once, stand_in, molecule):
    (run_once.folder / "token").touch()
    env = {**stand_in, "STAND_IN_FAULT": "sticky:0:1:token", "STAND_IN_LOG": "log"}
    run_once("coulomb", molecule, *COULOMB, "--devices=gpu", "--report=report.json", env=env)
    [gpu] = run_once.json("report.json")["devices"]
    assert gpu["restarts"] == 1 and reported(gpu) == logged(run_once, 0)


def test_a_models_products_count_as_launches(run_once, with_cublas, tiny):
    words = tiny.train("--steps=2", "--global-batch-size=2", "--devices=gpu")
    run_once(*words, env={**with_cublas, "STAND_IN_LOG": "log"})
    [gpu] = run_once.json("report.json")["devices"]
    assert "cublasSgemm" in (run_once.folder / "log").read_text()
    assert reported(gpu) == logged(run_once, 0)


def test_timing_the_waits_adds_no_wait(run_once, stand_in, molecule):
    """With one atom there is one chunk, so both runs make the same calls."""
    (run_once.folder / "one.pqr").write_text("".join(molecule.read_text().splitlines(True)[:1]))
    words, counts = ["coulomb", "one.pqr", *COULOMB, "--devices=gpu"], []
    for options in [[], ["--report=report.json"]]:
        (run_once.folder / "log").unlink(missing_ok=True)
        run_once(*words, *options, env={**stand_in, "STAND_IN_LOG": "log"})
        counts.append(logged(run_once, 0))
    assert counts[0] == counts[1]


@pytest.mark.quick
def test_opencls_waits_are_parts_of_its_busy_time(run_once, opencl):
    np.save(run_once.folder / "rows.npy", np.random.default_rng(0).random((400_000, 4)))
    np.save(run_once.folder / "targets.npy", np.full((2, 4), 2.0))
    words = ["kernel", ROOT / "examples/kernels/potential.c", "--input=rows.npy", "-o", "out.npy"]
    run_once(*words, "--targets=targets.npy", "--devices", opencl, "--report=report.json")
    [device] = run_once.json("report.json")["devices"]
    assert device["uploaded_bytes"] >= 400_000 * 4 * 8
    waits = [device["host_wait_s"], device["bus_wait_s"]]
    assert min(waits) > 0 and sum(waits) < device["busy_s"]
