"""hetrun plan, on made-up histories whose laws are known, and with its probe."""

import copy
import json
import subprocess

import numpy as np
import pytest

from support.gpt2 import OFFLOAD
from support.harness import BUILDS
from support.reference import random_atoms, write_pqr

ATOMS = 1500
THREAD_PAIRS_PER_S, GPU_PAIRS_PER_S = 1e6, 1e8
FIVE = [(500, 10**5), (1000, 10**5), (500, 4 * 10**5), (1500, 2 * 10**5), (1000, 5 * 10**5)]
ONE = ["--devices", "cpu:1"]


def true_wall_s(items, outputs, pairs_per_s):
    return 2 + items * outputs / pairs_per_s + 0.5 + 1e-5 * outputs


def true_bytes(outputs, devices=1):
    return 2e7 + 16 * outputs * devices


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The profile of a real run, for this machine's names."""
    folder = tmp_path_factory.mktemp("template")
    write_pqr(folder / "a.pqr", random_atoms(10))
    command = ["coulomb", "a.pqr", "-o", "map.npy", "--spacing=5", *ONE, "--history", "past"]
    subprocess.run([BUILDS[0].folder / "hetrun", *command], cwd=folder, check=True)
    return json.loads(next((folder / "past").iterdir()).read_text())


def write_history(run, template, cores=None, gpus=0):
    """Five runs here on one thread, or in batch jobs on a node with so many cores and GPUs."""
    (run.folder / "past").mkdir()
    for number, (items, outputs) in enumerate(FIVE):
        profile = copy.deepcopy(template)
        threads = cores - gpus if cores else 1
        cpu = profile["devices"][0]
        cpu.update(threads=threads, pairs_per_s=threads * THREAD_PAIRS_PER_S)
        gpu = {"kind": "cuda", "name": "G1", "threads": 1, "is_gpu": True}
        profile["devices"] += [cpu | gpu | {"pairs_per_s": GPU_PAIRS_PER_S} for _ in range(gpus)]
        rate = sum(device["pairs_per_s"] for device in profile["devices"])
        for device in profile["devices"]:
            device["busy_s"] = items * outputs / rate
        profile.update(items=items, outputs=outputs, copied_bytes=32 * items, partition="both")
        profile.update(start_s=2, reduce_s=0.5, finish_s=1e-5 * outputs)
        profile.update(peak_memory_bytes=int(true_bytes(outputs, 1 + gpus)), batch_job_id=None)
        if cores:
            profile["first_node"].update(cores=cores, cpu_threads=threads, gpus=gpus)
            profile["batch_job_id"] = f"{number}.pbs"
        (run.folder / "past" / f"{number}.json").write_text(json.dumps(profile))


def job(molecule, counts="100,100,100", *options):
    return ["coulomb", molecule, "-o", "map.npy", "--origin=0,0,0", f"--counts={counts}", *options]


def plan(run, *words, **settings):
    """The JSON, and stderr."""
    done = run("plan", "--json", "--history", "past", *words, **settings)
    return json.loads(done.stdout), done.stderr


def test_five_runs_predict_a_larger_one(run_once, template, molecule):
    write_history(run_once, template)
    found, stderr = plan(run_once, "--", *job(molecule, "100,100,130", *ONE), ranks=2)
    assert (found["runs"], found["probed"], found["notes"], stderr) == (5, False, [], "")
    wall_s, memory = true_wall_s(ATOMS, 1.3e6, THREAD_PAIRS_PER_S), true_bytes(1.3e6)
    assert found["predicted_wall_s"] == pytest.approx(wall_s, rel=0.02)
    assert found["predicted_memory_bytes"] == pytest.approx(memory, rel=0.03)
    assert found["phases"]["finish_s"] == pytest.approx(13, rel=0.05)
    assert sum(found["phases"].values()) == pytest.approx(found["predicted_wall_s"])
    for name, truth in [("wall_range_s", wall_s), ("memory_range_bytes", memory)]:
        assert truth / 2 < found[name][0] < truth < found[name][1] < 2 * truth
    proposal = found["proposal"]
    assert wall_s < proposal["walltime_s"] < 1.5 * wall_s and proposal["memory_bytes"] > memory
    assert [path.name for path in run_once.folder.iterdir()] == ["past"]


def test_the_deadline_picks_the_cheapest_in_time(run_once, template, molecule):
    write_history(run_once, template, cores=16)

    def choice(*options):
        found, stderr = plan(run_once, *options, "--", *job(molecule, "100,100,200"))
        (chosen,) = [offer for offer in found["offers"] if offer["chosen"]]
        in_time = [offer for offer in found["offers"] if offer["meets_deadline"]]
        assert all(chosen["cost_core_hours"] <= offer["cost_core_hours"] for offer in in_time)
        assert ("meets the deadline" in stderr) == (chosen["meets_deadline"] is False)
        cores = chosen["nodes"] * chosen["ncpus"]
        wall_s = true_wall_s(ATOMS, 2e6, cores * THREAD_PAIRS_PER_S)
        assert chosen["cost_core_hours"] == pytest.approx(cores * wall_s / 3600, rel=0.1)
        return found["proposal"]["nodes"], found["proposal"]["ncpus"], chosen["meets_deadline"]

    # One core takes 50 minutes, and a whole node 3.5.
    assert choice() == (1, 16, None)
    assert choice("--deadline", "2:00:00") == (1, 1, True)
    assert choice("--deadline", "20:00") == (1, 4, True)
    assert choice("--deadline", "2:45") == (2, 16, True)
    assert choice("--deadline", "2:45", "--max-nodes", 1) == (1, 16, False)
    assert choice("--deadline", "2:00:00", "--nodes", 3, "--ncpus", 6) == (3, 6, True)


def test_gpus_are_offered_from_a_login_node_that_has_none(run_once, template, molecule):
    write_history(run_once, template, cores=8, gpus=2)
    hidden = {"env": {"CUDA_VISIBLE_DEVICES": ""}}
    found, stderr = plan(run_once, "--", *job(molecule), "--devices", "gpu", "--quiet", **hidden)
    assert found["predicted_wall_s"] is None and "cannot run here" in stderr
    one = next(offer for offer in found["offers"] if (offer["nodes"], offer["ngpus"]) == (1, 1))
    assert one["predicted_wall_s"] == pytest.approx(true_wall_s(ATOMS, 1e6, 1e8), rel=0.05)
    for cost, gpus in [(16, 1), (1000, 0)]:
        options = ["--deadline", "1:00:00", "--gpu-cost", cost]
        assert plan(run_once, *options, *job(molecule), **hidden)[0]["proposal"]["ngpus"] == gpus


def test_nothing_is_proposed_on_gpus_that_were_never_timed(run_once, template, molecule):
    write_history(run_once, template)
    found, stderr = plan(run_once, "--ngpus", 2, *job(molecule), env={"CUDA_VISIBLE_DEVICES": ""})
    assert found["proposal"] is None and "run it on them once" in stderr


def test_a_prediction_far_outside_the_history_says_so(run_once, template, molecule):
    write_history(run_once, template)
    (run_once.folder / "past" / "broken.json").write_text("{")
    found, stderr = plan(run_once, "--", *job(molecule, "1000,1000,1000", *ONE))
    assert found["far_outside_history"] and "3000 times more work" in found["notes"][-1]
    assert "far outside the history" in stderr and "broken.json" in stderr
    assert found["wall_range_s"][1] > 1.5 * found["predicted_wall_s"]


def test_the_proposal_has_room_for_the_sums_that_a_resubmitted_job_inherits(
    run_once, template, molecule
):
    write_history(run_once, template)
    found, _ = plan(run_once, "--", *job(molecule, "512,256,256", *ONE, "--partition=both"))
    (chosen,) = [offer for offer in found["offers"] if offer["chosen"]]
    first_job = 1.15 * chosen["memory_range_bytes"][1] + 2**28
    assert 0 <= found["proposal"]["memory_bytes"] - first_job - 8 * 2**25 <= 2**26


def test_the_table_shows_time_against_cost(run_once, template, molecule):
    write_history(run_once, template, cores=4)
    options = ["--history", "past", "--deadline", "10:00"]
    lines = run_once("plan", *options, "--", *job(molecule, "100,100,100")).stdout.splitlines()
    assert lines[0] == "coulomb: 1500 items, 1000000 outputs, 1 round; from 5 earlier runs"
    header = next(n for n, line in enumerate(lines) if "core-hours" in line)
    one, two, four = (line.split() for line in lines[header + 1 : header + 4])
    assert one[:3] == ["1", "1", "0"] and one[3].startswith("25:") and two[-1] == "late"
    assert four[:4] == ["*", "1", "4", "0"] and four[-1] != "late"
    assert lines[-1].startswith("* hetrun pbs --nodes 1 --ncpus 4 --ngpus 0 --mem ")


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("iterations", [0, 5])
def test_the_probe_touches_no_file(run, iterations):
    """With no iterations, the first round is the one that writes the labels."""
    np.save(run.folder / "rows.npy", np.random.default_rng(0).normal(size=(5000, 4)))
    np.save(run.folder / "start.npy", np.eye(3, 4))
    (run.folder / "centres.csv").write_text("precious")
    before = snapshot(run.folder)
    files = ["-o", "centres.csv", "--labels", "labels.csv", "--report", "r.json"]
    files += ["--events", "e.jsonl", "--checkpoint", "saved", "--log-dir", "logs"]
    words = ["kmeans", "rows.npy", "--init", "start.npy", "--iterations", iterations, *files]
    found, stderr = plan(run, "--", *words, ranks=2)
    assert (found["probed"], found["runs"], found["rounds"]) == (True, 0, iterations + 1)
    assert ("for all 6 rounds" in stderr) == (iterations == 5)
    assert 0 < found["predicted_wall_s"] < 60 and 5e6 < found["predicted_memory_bytes"] < 2e8
    assert snapshot(run.folder) == before


def test_the_probe_of_a_long_job_is_short_and_only_its_own_kernel_counts(run_once):
    """A term sleeps, so the job's time is known: 864 s for the slow kernel."""
    (run_once.folder / "quick.c").write_text("real term(const real *item, long j) { return 1; }")
    (run_once.folder / "slow.c").write_text(
        "int usleep(unsigned); real term(const real *item, long j) { return usleep(10000); }"
    )
    np.save(run_once.folder / "rows.npy", np.ones((86400, 1)))
    rest = ["--input", "rows.npy", "-o", "sums.npy", *ONE, "--history", "past"]
    run_once("kernel", "quick.c", "--outputs", 1, *rest)
    words = ["plan", "--json", "kernel"]
    assert not json.loads(run_once(*words, "quick.c", "--outputs", 2, *rest).stdout)["probed"]
    found = json.loads(run_once(*words, "slow.c", "--outputs", 1, *rest).stdout)
    assert (found["probed"], found["runs"], found["far_outside_history"]) == (True, 0, False)
    assert 864 <= found["predicted_wall_s"] < 4 * 864


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "coulomb", "absent.pqr"], "absent.pqr"),
        (["--", "coulomb"], "IN.pqr"),
        (["--", "devices"], "plan takes an app"),
        (["--", "launch", "--", "ep", "--class", "S"], "plan takes an app"),
        (["--deadline", "soon", "--", "ep", "--class", "S"], "30:00"),
        (["--max-nodes", "100000", "--", "ep", "--class", "S"], "4096"),
    ],
)
def test_bad_usage(run_once, words, cause):
    assert cause in run_once("plan", *words, code=2).error()
    assert not list(run_once.folder.iterdir())


def test_gpt2_is_planned_from_runs_of_its_own_task_context_and_offload(run_once, tiny):
    def basis(job):
        found, stderr = plan(run_once, "--", *job, *ONE)
        assert "converges" not in stderr
        return found["runs"], found["probed"], found["rounds"]

    assert basis(tiny.train("--steps=3")) == (0, True, 3) and basis(tiny.score()) == (0, True, 1)
    assert not list(run_once.folder.iterdir())
    run_once(*tiny.score(*ONE, "--history=past"))
    assert basis(tiny.score()) == (1, False, 1)
    for other in [tiny.score(context=24), tiny.score(OFFLOAD), tiny.train("--steps=1")]:
        assert basis(other) == (0, True, 1)
    run_once(*tiny.train("--steps=2", *ONE, "--history=past"))
    assert basis(tiny.train("--steps=7", "--overwrite")) == (1, False, 7)
