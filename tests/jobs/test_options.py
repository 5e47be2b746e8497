"""A run option that a command would ignore is refused, and is not offered."""

import re
import subprocess

import pytest

from support.harness import BUILDS

EP = ["ep", "--class", "S"]
GPT2 = ["gpt2", "score", "--model", "none", "--text", "none"]
# A command, an option that it ignores, and one that it uses.
COMMANDS = [
    (["coulomb", "in.pqr"], "--tensor-offload-pin-memory=true", "--device-memory"),
    (
        ["kernel", "a.c", "--input=a", "--outputs=1", "-ob"],
        "--tensor-offload-pin-memory=true",
        "--chunk",
    ),
    (["kmeans", "a.npy", "-k2", "-ob"], "--partition=output", "--cpu-schedule"),
    (EP, "--enable-tensor-offload", "--memory-limit"),
    (GPT2, "--cpu-schedule=guided", "--device-memory"),
    (["exec", "--", "touch", "ran"], "--memory-limit=1gb", "--max-restarts"),
    (["exec", "--", "touch", "ran"], "--reproducible", "--walltime"),
    (["map", "a.csv", "-ob", "--", "touch", "ran"], "--stall-timeout=5", "--progress"),
    (["plan", "--", *EP], "--report=r.json", "--devices"),
    (["devices"], "--checkpoint=saved", "--devices"),
    (["history"], "--devices=cpu", "--history"),
    (["report", "run.json"], "--log-dir=logs", "--events"),
    (["completions", "bash"], "--quiet", None),
    (["man"], "--events=e.jsonl", None),
]


def output(*words):
    return subprocess.check_output([BUILDS[0].folder / "hetrun", *words], text=True)


@pytest.mark.parametrize("command,ignored,used", COMMANDS)
def test_an_ignored_option_is_refused_wherever_it_stands(run_once, command, ignored, used):
    name = command[0]
    lines = [[ignored, *command], [name, ignored, *command[1:]]]
    if name in ["coulomb", "ep", "gpt2", "exec", "map"]:
        for outer in ["launch", "pbs", "plan"]:
            lines += [[outer, ignored, "--", *command], [outer, "--", *lines[1]]]
    for line in lines:
        message = run_once(*line, code=2).error()
        assert f"{ignored.split('=')[0]} has no effect on {name}" in message, line
    assert not list(run_once.folder.iterdir())


@pytest.mark.parametrize("command,ignored,used", COMMANDS)
def test_only_options_with_an_effect_are_offered(command, ignored, used):
    words = command[: 2 if command == GPT2 else 1]
    page = re.sub(r"\\(f.|%|)", "", output("man"))
    section = page.split(f".SH HETRUN {words[0].upper()}\n")[1].split("\n.SH")[0]
    line = f"COMP_WORDS=(hetrun {' '.join(words)} --); COMP_CWORD={len(words) + 1}"
    line += f'; _hetrun hetrun -- {words[-1]}; echo "${{COMPREPLY[*]}}"'
    script = output("completions", "bash") + line
    offered = subprocess.check_output(["bash"], input=script, text=True)
    for text in [output(*words, "--help"), output("help", *words), section, offered]:
        options = re.findall(r"--[a-z-]+", text)
        assert ignored.split("=")[0] not in options and (used or "--help") in options, text


@pytest.mark.parametrize(
    "words,cause",
    [
        ([*EP, "--checkpoint-interval", "5"], "needs --checkpoint"),
        ([*EP, "--device-memory", "1gb"], "has no effect on ep"),
        (["launch", "--node-timeout", "5", "--", *EP], "needs --hostfile"),
        (["plan", "--nodes", "2", "--max-nodes", "3", "--", *EP], "cannot be used with"),
        (["pbs", "--deadline", "60", "--", "exec", "--", "true"], "--deadline has no effect"),
    ],
)
def test_an_option_that_lacks_what_it_acts_on(run_once, words, cause):
    assert cause in run_once(*words, code=2).error()


def test_a_users_app_refuses_what_its_job_has_no_use_for(run_once):
    message = run_once.triangle("--tensor-offload-num-prefetch-layers", "1", code=2).error()
    assert "has no effect on an app with no model" in message
    (run_once.folder / "bytes").write_bytes(b"abc")
    words, whole = ["bytes", "--rounds", "1", "--partition"], {"program": "hetrun-test-rounds"}
    assert "--partition has no effect" in run_once(*words, "output", code=2, **whole).error()
    run_once(*words, "input", **whole)
