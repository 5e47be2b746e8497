"""The process that runs the tasks of `hetrun.map`, one after another."""

import faulthandler
import importlib
import io
import mmap
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from . import _native
from ._map_arguments import ArgumentReader
from ._map_fingerprint import is_users
from ._map_pickling import Classes, dump_exception, dump_result

# How a task has ended, as the compiled part numbers it.
RETURNED, RAISED, DIED, TIMED_OUT = range(4)

# Whether this process is a worker that is importing the modules of a function.
is_loading = False


def _map_file(descriptor: int) -> mmap.mmap:
    with open(descriptor, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _version(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Modules:
    """The files of the user's modules, as they were when this worker imported them."""

    def __init__(self) -> None:
        self.count = 0
        self.names: set[str] = set()
        self.versions: dict[str, tuple[int, ...]] = {}

    def note_new(self) -> None:
        modules = sys.modules.copy()
        for name in modules.keys() - self.names:
            # A lazy module is loaded when any attribute is read in the usual way.
            with suppress(AttributeError):
                path = object.__getattribute__(modules[name], "__dict__").get("__file__")
                if isinstance(path, str) and is_users(path):
                    self.versions.setdefault(path, _version(path))
        self.count, self.names = len(modules), set(modules)

    def have_changed(self) -> bool:
        return any(_version(path) != version for path, version in self.versions.items())


class _Call:
    """One call of `hetrun.map`, as a worker sees it."""

    def __init__(self, function_file: int, arguments_file: int) -> None:
        global is_loading
        self.classes = Classes()
        self.arguments = ArgumentReader(memoryview(_map_file(arguments_file)))
        # The end of every task, if the function cannot be loaded.
        self.failure: tuple[int, bytes] | None = None
        is_loading = True
        try:
            with _map_file(function_file) as file:
                self.function = self.load_function(pickle.Unpickler(file))
        except BaseException as error:
            with self.classes.in_use():
                self.failure = self.describe(error, "could not load its function")
        is_loading = False

    def load_function(self, unpickler: pickle.Unpickler) -> Callable[..., Any]:
        importlib.invalidate_caches()
        # cloudpickle would update the classes of the last call, and leave what has been deleted.
        getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {}).clear()
        sys.argv = unpickler.load()
        function: Callable[..., Any] = unpickler.load()
        while classes := unpickler.load():
            for key, cls in classes:
                self.classes.add(cls, key)
                # A task may pickle its own objects, as it could in the script.
                if key[0] == "__main__" and "." not in key[1]:
                    setattr(sys.modules["__main__"], key[1], cls)
        return function

    def run(self, task: int) -> tuple[int, bytes]:
        if self.failure:
            return self.failure
        what = "could not load its arguments"
        try:
            arguments = self.arguments.load(task)
            what = "raised an exception"
            result = self.function(*arguments)
            what = "returned a result that cannot be pickled"
            return RETURNED, dump_result(result, self.classes)
        except BaseException as error:
            return self.describe(error, what)

    def describe(self, error: BaseException, what: str) -> tuple[int, bytes]:
        frames = error.__traceback__ and error.__traceback__.tb_next
        lines = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        # In the caller, a `SystemExit` or a `KeyboardInterrupt` would end the program in silence.
        if not isinstance(error, Exception):
            text = f"tried to end its worker on {socket.gethostname()}:\n{lines}"
            return DIED, text.encode(errors="backslashreplace")
        text = f"{what} on {socket.gethostname()}:\n{lines}"
        return RAISED, pickle.dumps((text, dump_exception(error, self.classes)))


def _run_batch(link: _native.MapWorker, call: _Call, folder: int, modules: _Modules) -> None:
    with call.classes.in_use():
        while (task := link.claim()) is not None:
            kind, contents = call.run(task)
            # The next task must not begin where this one has moved to.
            os.fchdir(folder)
            if len(sys.modules) != modules.count:
                modules.note_new()
            # A task may have closed or replaced these.
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            except Exception:
                pass
            link.finish(kind, contents)


def main() -> None:
    link = _native.MapWorker(int(os.environ.pop(_native.MapWorker.PARENT_VARIABLE)))
    # A signal from outside must not pass for the task's own exception.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(RuntimeError):
        faulthandler.enable(all_threads=False)
    for stream in (sys.stdout, sys.stderr):
        # With one write for each line, the lines of two workers do not mix.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    call, folder, modules = None, os.open(".", os.O_PATH), _Modules()
    while True:
        match link.receive():
            case "run", files if files and modules.have_changed():
                # The rank starts another worker. A task's thread must not hold this one up.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(2)
                return
            case "run", files:
                call = _Call(*files) if files or call is None else call
                _run_batch(link, call, folder, modules)
            case "forget", _:
                call = None
            case _:
                return
