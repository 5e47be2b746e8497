"""What a worker of `hetrun exec` is told, and its line to the agent on its node.

The messages are those of ``runtime/tools/src/exec/worker_socket.rs``. Nothing here needs PyTorch.
"""

import contextlib
import functools
import json
import os
import socket
from collections.abc import Mapping
from typing import Any, TypedDict

from .._errors import Error

MESSAGE_BYTES_MAX = 1 << 17
COUNTS = (
    "peak_resident_bytes",
    "peak_device_bytes",
    "prefetch_layers",
    "prefetch_bytes",
    "prefetch_ops",
    "offload_bytes",
    "offload_ops",
)
TIMES = ("stall_s", "copy_s")


class OffloadOptions(TypedDict, total=False):
    """The offload options on the command line. One that was not given is absent."""

    enable: bool
    device_memory: int  # in bytes
    prefetch: int | str  # a number of layers, or "auto"
    pin_memory: bool


def offload_options() -> OffloadOptions:
    """The offload options that `hetrun exec` was given. Empty outside it."""
    options: OffloadOptions = json.loads(os.environ.get("HETRUN_OFFLOAD", "{}"))
    return options


def publish_offload_stats(stats: Mapping[str, float]) -> None:
    """Gives the report this process's totals so far. Does nothing outside `hetrun exec`."""
    counts = {name: int(stats.get(name, 0)) for name in COUNTS}
    times = {name: float(stats.get(name, 0)) for name in TIMES}
    # Statistics are not worth a failed step.
    with contextlib.suppress(Error):
        if agent := find_agent():
            agent.send({"offload": counts | times})


class Agent:
    """A connection to the hetrun process that has started this worker."""

    def __init__(self, name: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)  # whatever socket.setdefaulttimeout has said
        try:
            self._socket.connect("\0" + name)
        except OSError as cause:
            self._socket.close()
            raise Error(f"cannot reach the agent of hetrun exec: {cause}") from None

    def send(self, message: Any) -> None:
        try:
            self._socket.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)
        except OSError as cause:
            raise Error(f"cannot reach the agent of hetrun exec: {cause}") from None

    def ask(self, message: Any) -> tuple[Any, list[int]]:
        """Waits for the answer. The caller must close the file descriptors that come with it."""
        self.send(message)
        answer, files = b"", list[int]()
        with contextlib.suppress(ConnectionError):
            answer, files, _, _ = socket.recv_fds(self._socket, MESSAGE_BYTES_MAX, 1)
        if not answer:
            raise Error("the agent of hetrun exec has gone")
        return json.loads(answer), files


@functools.cache
def find_agent() -> Agent | None:
    """None outside `hetrun exec`."""
    name = os.environ.get("HETRUN_AGENT")
    return Agent(name) if name else None


# A forked child must not take the answers that are meant for its parent.
os.register_at_fork(after_in_child=find_agent.cache_clear)
