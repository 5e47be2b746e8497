"""The types in _native.pyi are those of the compiled module."""

import sys

from support.harness import BUILDS
from support.python import environment


def test_the_stub_matches_the_module(run_once):
    # PyO3 lists every name there by itself.
    (run_once.folder / "allowed").write_text("hetrun._native.__all__\n")
    (run_once.folder / "mypy.ini").write_text("[mypy]\nignore_errors = True\n")
    options = ["--allowlist=allowed", "--mypy-config-file=mypy.ini", "--concise"]
    command = [sys.executable, "-m", "mypy.stubtest", *options, "hetrun._native"]
    job = run_once.spawn(command, environment(BUILDS[0]))
    assert job.process.wait(120) == 0, job.stdout + job.stderr
