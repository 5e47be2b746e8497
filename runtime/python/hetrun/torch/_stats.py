"""The statistics of offload, under the names that an app's report gives them."""

import atexit
import dataclasses

from ._exec import publish_offload_stats


@dataclasses.dataclass
class Stats:
    peak_resident_bytes: int = 0
    peak_device_bytes: int = 0
    prefetch_bytes: int = 0
    prefetch_ops: int = 0
    prefetch_layers: int = 0
    offload_bytes: int = 0
    offload_ops: int = 0
    copy_s: float = 0.0
    stall_s: float = 0.0

    def __post_init__(self) -> None:
        everyone.append(self)

    def count_offload(self, size: int) -> None:
        self.offload_bytes += size
        self.offload_ops += 1


# A script may call offload several times, as for an encoder and a decoder.
everyone: list[Stats] = []


@atexit.register
def publish() -> None:
    """Gives the process's totals to `hetrun exec`."""
    if everyone:
        totals = {name: sum(vars(stats)[name] for stats in everyone) for name in vars(everyone[0])}
        totals["prefetch_layers"] = max(stats.prefetch_layers for stats in everyone)
        publish_offload_stats(totals)
