"""The jobs on which hetrun meets its peers, and the file through which `work.c` gets them."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# The layout of `board` in peers/tasks/work.c, up to the items' lengths.
HEADER = struct.Struct("7q1024x")
NEVER_NS = 2**63 - 1
SLOW_SPEED = 0.25


@dataclass(frozen=True)
class Job:
    """Items of given lengths for some CPUs, the last of which may meet with a mishap."""

    cpus: list[int]
    lengths_s: NDArray[np.float64]
    slow_after_s: float | None = None
    kill_after_s: float | None = None

    def ideal_s(self) -> float:
        """The time with no overhead, work that can be cut anywhere, and nothing lost to a kill."""
        cores, work_s = len(self.cpus), float(self.lengths_s.sum())
        if self.slow_after_s is None:
            return work_s / cores
        return self.slow_after_s + (work_s - cores * self.slow_after_s) / (cores - 1 + SLOW_SPEED)

    def post(self, board: Path) -> None:
        mishaps = [self.slow_after_s, self.kill_after_s]
        after_ns = [NEVER_NS if time_s is None else round(time_s * 1e9) for time_s in mishaps]
        header = HEADER.pack(len(self.lengths_s), self.cpus[-1], *after_ns, 0, 0, 0)
        board.write_bytes(header + np.rint(self.lengths_s * 1e9).astype(np.uint32).tobytes())

    def span_s(self, board: Path, who: str) -> float:
        """From the start of the first item to the answer, which must be right."""
        *_, kill_after_ns, began_ns, answered_ns, answer = HEADER.unpack_from(board.read_bytes())
        items = np.arange(len(self.lengths_s), dtype=np.int64)
        expected = int((items * 2654435761 % 1000003 + 1).sum())
        if answer != expected:
            raise SystemExit(f"{who} answered {answer}, not {expected}")
        if kill_after_ns != NEVER_NS:
            raise SystemExit(f"no worker of {who} was killed")
        return float(answered_ns - began_ns) / 1e9


def free_cpus(board: Path) -> None:
    """Lets the threads of a second attempt take the CPUs of the first."""
    board.write_bytes(
        HEADER.pack(*HEADER.unpack_from(old := board.read_bytes())) + old[HEADER.size :]
    )


def even(item_s: float, work_s: float) -> NDArray[np.float64]:
    return np.full(round(work_s / item_s), item_s)


def heavy_tailed(work_s: float, seed: int) -> NDArray[np.float64]:
    """Pareto with shape 1.2 from 0.25 ms, up to 2 s. The mean is a little over 1 ms."""
    draws = np.random.default_rng(seed).pareto(1.2, round(work_s / 0.25e-3))
    lengths_s = np.minimum(0.25e-3 * (1 + draws), 2.0)
    return lengths_s[: np.searchsorted(lengths_s.cumsum(), work_s) + 1]
