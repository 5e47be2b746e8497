"""Hands a worker's state to the agent of `hetrun exec`, and gets it back. A state is named bytes.

The messages are those of ``runtime/tools/src/exec/state/messages.rs``. Nothing here needs PyTorch.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .._errors import Error, Stopped
from ._exec import Agent

# Segments, and the tensors in them, start at multiples of this.
ALIGNMENT = 64


@dataclass
class Source:
    """The bytes of a segment that is to be saved. Each piece is written before the next is made."""

    bytes: int
    pieces: Iterable[Any]


@dataclass
class Segment:
    """Where the bytes of a saved segment lie."""

    file: int
    offset: int
    bytes: int

    def read_into(self, buffer: Any, start: int = 0) -> None:
        rest, at = memoryview(buffer), self.offset + start
        while rest:
            count = os.preadv(self.file, [rest], at)
            if count == 0:
                raise Error("a file of the checkpoint has been cut short")
            rest, at = rest[count:], at + count

    def read(self) -> bytearray:
        self.read_into(buffer := bytearray(self.bytes))
        return buffer


@dataclass
class SavedState:
    """One worker's state.

    Attributes:
        is_own: Whether a worker of the same RANK has saved it.
        resized_from: The number of workers that the job had then, if it has another now.
        differing: The segments that were not the same for all of those workers.
    """

    step: int
    segments: dict[str, Segment]
    is_own: bool = True
    resized_from: int | None = None
    differing: list[str] = field(default_factory=list)


@contextlib.contextmanager
def open_on_disk(folder: int, description: Mapping[str, Any]) -> Iterator[SavedState]:
    with contextlib.ExitStack() as stack:
        segments = {}
        for stored in description["segments"]:
            file = os.open(stored["file"], os.O_RDONLY, dir_fd=folder)
            stack.callback(os.close, file)
            segments[stored["name"]] = Segment(file, 0, stored["bytes"])
        yield SavedState(**{**description, "segments": segments})


class Holder:
    """The part of the agent that holds this worker's state."""

    def __init__(self, agent: Agent, *, maps_slots: bool = True) -> None:
        """A copy into a mapped slot is three times as fast as a write to the slot's file. But the
        slot then counts as memory of this process."""
        self._agent = agent
        self._maps_slots = maps_slots
        self._maps: dict[int, mmap.mmap] = {}  # by inode

    @contextlib.contextmanager
    def restore(self) -> Iterator[SavedState | None]:
        """The state to resume from, which can be read until the block ends."""
        with self._ask("restore") as (answer, file):
            if answer == "go_on":
                yield None
            elif "on_disk" in answer:
                with open_on_disk(file, answer["on_disk"]) as state:
                    yield state
            else:
                step, listed = answer["in_memory"]["step"], answer["in_memory"]["segments"]
                segments = {it["name"]: Segment(file, it["offset"], it["bytes"]) for it in listed}
                yield SavedState(step, segments)

    def refuse(self, why: str) -> NoReturn:
        """Ends the job, since no restart would make the state fit."""
        self._tell({"refuse": why[:2000]})
        raise ValueError(why)

    def prepare(self, sources: Mapping[str, Source]) -> None:
        """Lets the agent take the memory for such a state before it is needed."""
        self._tell({"prepare": _room(sources)})

    def end_step(
        self,
        step: int,
        capture: Callable[[], Mapping[str, Source]],
        *,
        is_forced: bool,
        is_in_step: bool,
    ) -> None:
        """Copies the state if the agent says so. Raises Stopped if the job is stopping."""
        call = {"step": step, "is_forced": is_forced, "is_in_step": is_in_step}
        answer = self._tell({"step": call})
        if answer == "copy":
            answer = self._tell({"end": self._copy(capture())})
        if answer == "stop":
            raise Stopped(f"stopped after step {step}; the same command continues")

    def _copy(self, sources: Mapping[str, Source]) -> dict[str, Any]:
        """A copy that finds no room is the agent's to report, and does not end the training."""
        segments, offset = [], 0
        try:
            with self._ask({"begin": _room(sources)}) as (_, file):
                mapped = self._find_map(file)
                for name, source in sources.items():
                    offset += -offset % ALIGNMENT
                    segments.append({"name": name, "offset": offset, "bytes": source.bytes})
                    for piece in source.pieces:
                        offset += _write(file, mapped, piece, offset)
                if self._maps_slots and _is_in_memory(file) and len(mapped or b"") < offset:
                    threading.Thread(target=self._map, args=[os.dup(file)]).start()
        except (Error, OSError) as cause:
            return {"Err": str(cause)}
        return {"Ok": segments}

    def _find_map(self, file: int) -> mmap.mmap | None:
        if not _is_in_memory(file):
            # The agent has found the memory short, and a mapping would keep a slot alive.
            self._maps_slots = False
            self._maps.clear()
        return self._maps.get(os.fstat(file).st_ino)

    def _map(self, file: int) -> None:
        """Maps a slot for the next copy, which takes as long as a copy does."""
        with open(file, "rb"), contextlib.suppress(OSError):
            mapped = mmap.mmap(file, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._maps[os.fstat(file).st_ino] = mapped

    def _tell(self, request: Any) -> Any:
        with self._ask(request) as (answer, _):
            return answer

    @contextlib.contextmanager
    def _ask(self, request: Any) -> Iterator[tuple[Any, int]]:
        answer, files = self._agent.ask({"state": request})
        try:
            if isinstance(answer, dict) and "error" in answer:
                raise Error(answer["error"])
            yield answer, files[0] if files else -1
        finally:
            for file in files:
                os.close(file)


def _room(sources: Mapping[str, Source]) -> int:
    return sum(source.bytes + ALIGNMENT for source in sources.values())


def _is_in_memory(file: int) -> bool:
    return os.readlink(f"/proc/self/fd/{file}").startswith("/memfd:")


def _write(file: int, mapped: mmap.mmap | None, piece: Any, offset: int) -> int:
    view, done = memoryview(piece), 0
    if mapped is not None and offset + len(view) <= len(mapped):
        mapped[offset : offset + len(view)] = view
        return len(view)
    while done < len(view):
        done += os.pwrite(file, view[done:], offset + done)
    return done
