"""The examples of `hetrun kernel` that check themselves."""

import re
import shlex
import shutil
import sys

import numpy as np
import pytest

from support.kernel_files import EXAMPLES

NAMES = sorted(path.stem for path in EXAMPLES.glob("*.py") if path.with_suffix(".c").exists())


def start(run, script, ranks=None):
    launcher = run.mpi.launcher(ranks) if ranks else []
    hetrun = shlex.join(map(str, [*launcher, run.mpi.folder / "hetrun"]))
    return run.spawn([sys.executable, "-B", script], {"HETRUN": hetrun})


@pytest.mark.parametrize("name", NAMES)
def test_an_example_passes_its_check(run_once, name):
    job = start(run_once, EXAMPLES / f"{name}.py", ranks=3 if name == "neighbours" else None)
    assert ": ok" in job.finish().stdout
    assert not list(run_once.folder.glob("hetrun-example-*"))


def test_an_example_fails_with_a_wrong_kernel(run_once):
    copy = shutil.copytree(EXAMPLES, run_once.folder / "kernels")
    source = (copy / "fourier.c").read_text()
    (copy / "fourier.c").write_text(source.replace("-sample[3]", "sample[3]"))
    assert "scattered samples: WRONG" in start(run_once, copy / "fourier.py").finish(1).stderr


@pytest.mark.parametrize("name", NAMES)
def test_the_command_in_an_example_runs(run_once, name):
    source = shutil.copy(EXAMPLES / f"{name}.c", run_once.folder)
    with open(source) as lines:
        [command] = re.findall(r"^// +hetrun (.*)", lines.read(), re.MULTILINE)
    for option, table in re.findall(r"--(input|targets) (\S+)", command)[::-1]:
        columns = 3 if option == "targets" or name in ["neighbours", "pair_count"] else 4
        np.save(run_once.folder / table, np.random.default_rng(0).random((30, columns)))
    run_once(*command.split())
    result = np.load(run_once.folder / command.split()[-1])
    assert np.isfinite(result).all() and result.any()
