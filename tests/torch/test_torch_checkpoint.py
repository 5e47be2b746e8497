"""`hetrun.torch.Checkpoint` in real scripts. The scheduler is Slurm with its PBS front end."""

import json
import re
import shutil

from support import pytorch
from support.harness import ROOT

TRAINING = pytorch.FOLDER / "resumable_training.py"
SAVING = ["--checkpoint", "saved"]


def execute(run, options, *words, workers=2, code=0):
    devices = ["--devices", ",".join(["cpu:1"] * workers)]
    command = ["exec", *devices, *options, "--", pytorch.interpreter(), *words]
    return run.start(*command, env=pytorch.environment(run.mpi)).finish(code, timeout=300)


def execute_text(run, options, text):
    (run.folder / "script.py").write_text(text)
    return execute(run, options, "script.py", workers=1)


def take_losses(run):
    found = [run.json(f"losses{rank}.json") for rank in range(2)]
    for rank in range(2):
        (run.folder / f"losses{rank}.json").unlink()
    return found


def first_steps(text):
    return [int(step) for step in re.findall(r"first step (\d+)", text)]


def test_a_kill_and_three_walltimes_each_end_with_the_losses_of_an_undisturbed_run(login, run_once):
    execute(run_once, [], TRAINING)
    expected = take_losses(run_once)
    assert len(expected[0]) == 48 and expected[0] != expected[1]

    often = ["--checkpoint", "killed", "--checkpoint-interval", "0.1"]
    # After one slow copy or write, none would be due before the kill.
    words = ["--copy-at", "18", "--kill-at", "41", "--step-s", "0.03"]
    job = execute(run_once, often, TRAINING, *words)
    assert take_losses(run_once) == expected
    assert 16 < first_steps(job.stdout)[1] <= 41

    # A job begins to stop after about 40 of its 60 s, which leaves a busy machine time to import
    # PyTorch. Two such jobs cannot do 48 steps of 2 s, and the third does not sleep.
    login.env |= pytorch.environment(run_once.mpi) | {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
    resources = ["--nodes", "2", "--ncpus", "1", "--mem", "2gb", "--walltime", "60"]
    program = [pytorch.interpreter(), TRAINING, "--step-s", "2", "--slow-starts", "2"]
    login.submit(*resources, "--", "exec", *SAVING, "--", *program)
    logs = "".join(login.drain(timeout=600).values())
    assert len(set(first_steps(logs))) >= 3 and "Traceback" not in logs, logs
    assert run_once.json("saved/status.json")["saved_step"] == 48, logs
    assert take_losses(run_once) == expected
    # The workers' weights and optimisers are the same, and are on disk once.
    newest = max(run_once.folder.glob("saved/state-*"))
    assert sum(path.stat().st_size > 100_000 for path in newest.iterdir()) == 2

    job = execute(run_once, SAVING, TRAINING, "--epochs", "4", workers=1)
    assert first_steps(job.stdout) == [48] and "differed in losses, model" in job.stderr
    assert run_once.json("losses0.json")[:48] == expected[0]
    assert len(run_once.json("losses0.json")) == 48 + 32

    job = execute(run_once, SAVING, TRAINING, "--width", "9", workers=1, code=2)
    assert "in model, 0.weight was of the shape [160, 8], and is of the shape [9, 8]" in job.error()
    assert "restart" not in job.stderr


def test_state_of_any_kind_comes_back_from_memory(run_once):
    script = """
import os, hetrun, odd_state
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
objects = odd_state.make(1 + attempt, rows=20_000)
checkpoint = hetrun.torch.Checkpoint(**objects)
assert checkpoint.restore() == 7 * attempt
if attempt == 0:
    checkpoint.save(7, force=True)
    os._exit(1)
odd_state.check(objects, rows=20_000)
"""
    execute_text(run_once, ["--max-restarts", "1"], script)


def test_the_state_of_version_1_opens(run_once):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-torch-v1", run_once.folder / "saved")
    script = """
import random, torch, hetrun, odd_state
objects = odd_state.make(2)
assert hetrun.torch.Checkpoint(**objects).restore() == 7
assert random.random() == random.Random(5).random()
assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))
odd_state.check(objects)
found = hetrun.torch.load_checkpoint("saved")
assert list(found) == list(objects)
assert odd_state.plain(found["model"]) == odd_state.plain(odd_state.make(1)["model"])
"""
    execute_text(run_once, [*SAVING, "--max-restarts", "0"], script)


def test_an_offloaded_model_resumes_without_coming_into_memory(run_once):
    script = """
import json, os, resource, torch, hetrun
from torch.utils.data import DataLoader
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(700, 700) for _ in range(24)))
hetrun.torch.offload(model)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(torch.rand(12, 700), batch_size=2, shuffle=True)

def memory(name):
    line = next(line for line in open("/proc/self/status") if line.startswith(name))
    return int(line.split()[1]) * 1024

open("/proc/self/clear_refs", "w").write("5")
before = memory("VmRSS")
checkpoint = hetrun.torch.Checkpoint(model=model, optimizer=optimizer)
batches = checkpoint.batches(loader)
growth = memory("VmHWM") - before
for step, batch in batches:
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(json.dumps([step, loss.item(), growth]))
    if step == 4 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
    # No later step is saved, so that the restart repeats some.
    if step == 1:
        checkpoint.save(2, force=True)
        checkpoint.save = lambda *_, **__: None
"""
    options = ["--enable-tensor-offload", "--report", "report.json", "--max-restarts", "1"]
    lines = [
        json.loads(line) for line in execute_text(run_once, options, script).stdout.splitlines()
    ]
    assert [line[0] for line in lines] == [0, 1, 2, 3, 4, 2, 3, 4, 5]
    assert [line[1] for line in lines[2:5]] == [line[1] for line in lines[5:8]]
    assert lines[-1][2] < 0.5 * 24 * 700 * 700 * 12
    assert run_once.json("report.json")["workers"][0]["offload"]["prefetch_ops"] > 0


def test_the_cases_in_one_process(run_once):
    pytorch.run_cases(run_once, "cases_checkpoint.py", pytorch.FOLDER / "cases_resuming.py")
