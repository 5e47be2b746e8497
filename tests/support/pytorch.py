"""Runs scripts under the Python that has a current PyTorch and transformers, with the package."""

import os
from pathlib import Path

from support import python
from support.harness import ROOT, require

FOLDER = ROOT / "tests/torch"
# Several tests run at once, and none of them may reach for a model by name.
SETTINGS = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def interpreter():
    path = os.environ.get("HETRUN_TEST_TORCH", "")
    require(Path(path).is_file(), "a current PyTorch")
    return path


def environment(mpi):
    """The variables for `interpreter()`. Its scripts can also import the modules of tests/torch."""
    variables = python.environment(mpi)
    return variables | SETTINGS | {"PYTHONPATH": f"{variables['PYTHONPATH']}:{FOLDER}"}


def start(run, text, *arguments, env=None):
    """Saves `text` as script.py in the test's folder and starts it."""
    variables = environment(run.mpi) | (env or {})
    return python.start(run, text, *arguments, env=variables, python=interpreter())


def execute(run, text, *arguments, code=0, **options):
    """The same, to its end. The script's own assertions are the test."""
    return start(run, text, *arguments, **options).finish(code, timeout=300)


def run_cases(run, name, *arguments, env=None):
    """Runs the pytest cases of tests/torch/NAME in one process, since PyTorch is slow to import."""
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull]
    options += ["--rootdir", FOLDER, "--basetemp", run.folder / "cases", "--tb=short"]
    command = [interpreter(), "-m", "pytest", *options, FOLDER / name, *arguments]
    job = run.spawn(command, environment(run.mpi) | (env or {}))
    assert job.process.wait(600) == 0, job.stdout + job.stderr
    return job.finish()
