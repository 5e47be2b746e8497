"""Times one map in Python, and prints the seconds of the first call and of the second.

Usage: python_tasks.py hetrun DEVICES empty|sleep|spin TASKS.json
       python -m mpi4py.futures python_tasks.py futures BACKOFF_US CHUNKSIZE TASKS.json
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path


def empty(seconds: float) -> float:
    return seconds


def sleep(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def spin(seconds: float) -> float:
    """Takes that much time of a core, so whatever else runs there delays it."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def measure(run: Callable[[list[float]], list[float]], tasks: list[float]) -> list[float]:
    """The first call has short tasks only, and is there to start the workers."""
    times = []
    for items in [[0.001] * 200, tasks]:
        started = time.perf_counter()
        results = run(items)
        times.append(time.perf_counter() - started)
        if results != items:
            raise SystemExit("the results are wrong")
    return times


def main(name: str, setting: str, kind: str, path: str) -> None:
    tasks = json.loads(Path(path).read_text())
    if name == "futures":
        from mpi4py.futures import MPIPoolExecutor

        with MPIPoolExecutor(backoff=int(setting) / 1e6) as pool:
            print(measure(lambda items: list(pool.map(empty, items, chunksize=int(kind))), tasks))
        return
    import hetrun

    # The sleeping tasks have more slots than cores on purpose.
    warnings.filterwarnings("ignore", ".* threads share")
    function = {"empty": empty, "sleep": sleep, "spin": spin}[kind]
    with hetrun.Runtime(devices=setting, progress=False) as runtime:
        times = measure(lambda items: hetrun.map(function, items), tasks)
        if runtime.rank == 0:
            print(times)


if __name__ == "__main__":
    main(*sys.argv[1:])
