"""Installs a build, for programs that are compiled outside the checkout."""

import os
import subprocess
from pathlib import Path


def shell(line, folder, **env):
    done = subprocess.run(
        ["bash", "-ec", line], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compilers(mpi):
    """Debian names each MPI's compilers as it names its launcher."""
    suffix = Path(mpi.mpirun).suffix
    return {name.upper(): name + suffix for name in ["mpicc", "mpicxx", "mpifort"]}
