"""Edits hetrun's wheel and the binaries in it."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def unpacked(wheel: Path) -> Iterator[Path]:
    """Gives a folder with the wheel's files, and afterwards packs that folder in its place."""
    tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*tool, "unpack", "--dest", folder, str(wheel)], check=True)
        [root] = Path(folder).iterdir()
        yield root
        subprocess.run([*tool, "pack", "--dest-dir", str(wheel.parent), str(root)], check=True)


def binaries(package: Path) -> list[Path]:
    """The files in the package's folder that may link MPI or hwloc."""
    return [package / name for name in ["_native.abi3.so", "hetrun", "hetrun-worker"]]


def set_rpath(binary: Path, folders: list[str]) -> None:
    """Unlike a RUNPATH, an RPATH also serves MPI's own libraries, and no loaded module beats it."""
    command = ["patchelf", "--force-rpath", "--set-rpath", ":".join(folders), str(binary)]
    subprocess.run(command, check=True)
