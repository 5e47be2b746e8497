"""Installs a build, for programs that are compiled outside the checkout."""

import os
import shutil
import subprocess
from pathlib import Path

from support.harness import BUILDS, ROOT, require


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


def copy_checkout(folder, target):
    """Commits the checkout's files to `folder`/repository, and prepares a quick build of them.

    The registry's crates are built already, and a copy of them in `target` saves minutes. Below
    `folder`, cargo leaves hetrun's own crates and PyO3 unoptimised, which saves more.
    """
    require(shutil.which("git") and (ROOT / ".git").exists(), "git, with a repository,")
    shell(
        """mkdir repository .cargo
        git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
            tar -C "$ROOT" --null -T - --ignore-failed-read -c | tar -C repository -x
        git -C repository init -q && git -C repository add -A
        git -C repository -c user.name=test -c user.email=test@invalid commit -qm copy
        mkdir -p "$TARGET/release"
        tar -C "$BUILT" --exclude '*hetrun*' --format posix -c .fingerprint build deps |
            tar -C "$TARGET/release" -x
        for own in $(sed -En 's/^name = "(hetrun.*|pyo3|numpy)"/\\1/p' repository/Cargo.lock); do
            echo "profile.release.package.$own.opt-level = 0"
        done >.cargo/config.toml""",
        folder,
        ROOT=str(ROOT),
        BUILT=str(BUILDS[0].folder),
        TARGET=str(target),
    )
    return folder / "repository"
