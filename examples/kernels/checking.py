"""What the scripts in this folder share. They need NumPy and SciPy.

They run the `hetrun` on the PATH, or the command in HETRUN, such as "mpirun -np 3 hetrun".
"""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def kernel(name: str, options: str, **tables: np.ndarray) -> dict[str, np.ndarray]:
    """Runs this folder's kernel `name` beside a TABLE.npy for each table. Gives what it wrote."""
    hetrun = shlex.split(os.environ.get("HETRUN", "hetrun"))
    # A word such as target/release/hetrun must still lead there from the new folder.
    hetrun = [str(Path(w).absolute()) if "/" in w and Path(w).exists() else w for w in hetrun]
    source = str(Path(__file__).absolute().with_name(name))
    # The folder lies in the current one, which other nodes may see too.
    with tempfile.TemporaryDirectory(prefix="hetrun-example-", dir=".") as folder:
        for table, rows in tables.items():
            np.save(Path(folder, f"{table}.npy"), rows)
        command = [*hetrun, "kernel", source, *options.split(), "--quiet"]
        if status := subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode:
            raise SystemExit(f"hetrun failed with status {status}")
        written = [path for path in Path(folder).glob("*.npy") if path.stem not in tables]
        return {path.stem: np.load(path) for path in written}


def check(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float = 0) -> None:
    """Exits with 1 unless the two agree, to `tolerance` times the largest expected value."""
    if found.shape != expected.shape:
        raise SystemExit(f"{what}: WRONG, of shape {found.shape} and not {expected.shape}")
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    if not difference <= tolerance:
        raise SystemExit(f"{what}: WRONG by {difference:.1e}")
    print(f"{what}: ok, off by {difference:.1e}")
