"""All that offload asks of CUDA: pinned memory, two streams and events."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from ._stats import Stats


class Link:
    """Copies between the host and a GPU, beside the stream that computes.

    The stream that computes allocates every tensor on the GPU. So such a tensor may be freed only
    after `finish` has made that stream wait for the tensor's copy.
    """

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device = device
        self._stats = stats
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._timings: collections.deque[tuple[str, Any, Any]] = collections.deque()

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cpu and tensor.is_pinned())

    def pin(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        pinned = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=True)
        return pinned.untyped_storage().copy_(storage)

    def upload(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """Begins to copy. Returns the copies, and the event of their arrival."""
        copies = [torch.empty_like(tensor, device=self.device) for tensor in tensors]
        # Kernels that are queued may still use that memory.
        self._up.wait_stream(torch.cuda.current_stream(self.device))
        start = self._mark(self._up)
        with torch.cuda.stream(self._up):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
        return copies, self._time("copy_s", start, self._up)

    def download(
        self, tensor: torch.Tensor, prepare: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, Any]:
        """Begins to copy ``prepare(tensor)``. Returns the copy, and the event of its arrival."""
        self._down.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._down):
            source = prepare(tensor)
            copy = torch.empty_like(source, device="cpu", pin_memory=True)
            copy.copy_(source, non_blocking=True)
        return copy, self._down.record_event()

    def finish(self, event: Any) -> None:
        """Makes the stream that computes wait for a copy."""
        stream = torch.cuda.current_stream(self.device)
        start = self._mark(stream)
        stream.wait_event(event)
        self._time("stall_s", start, stream)

    def synchronize(self, event: Any) -> None:
        """Makes this thread wait for a copy."""
        event.synchronize()

    def peak_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated(self.device))

    def collect_times(self) -> None:
        """Adds up the times of the copies that have ended."""
        while self._timings and self._timings[0][2].query():
            name, start, end = self._timings.popleft()
            vars(self._stats)[name] += start.elapsed_time(end) / 1e3

    def _mark(self, stream: Any) -> Any:
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def _time(self, name: str, start: Any, stream: Any) -> Any:
        end = self._mark(stream)
        self._timings.append((name, start, end))
        return end
