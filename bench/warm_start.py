"""What the history gives a learned job's first round, and what it costs a trivial job."""

import shutil
import threading
from functools import partial

from balance import SPEED, throttle
from common import (
    HETRUN,
    WORK,
    Bench,
    await_events,
    events,
    finish,
    interleave,
    mpirun,
    start,
    timed,
)
from kmeans import BALANCE_CLUSTERS, command, make_rows

HISTORY = WORK / "history"
KEEP = ["--history", str(HISTORY)]


def first_round_s(shares: list[float], *options: str) -> float:
    """Of kmeans on two one-thread devices, the second slowed. Adds its share to `shares`."""
    watched = ["--devices", "cpu:1,cpu:1", "--events", "events.jsonl"]
    job = start(mpirun(3) + command(1, *watched, *options))
    pid = next(w["pid"] for w in await_events("worker_started", 2, job) if w["rank"] == 2)
    thread = threading.Thread(target=throttle, args=(pid, lambda: job.poll() is None))
    thread.start()
    thread.join()
    finish(job)
    if bool(events("warm_start")) != (KEEP[0] in options and len(list(HISTORY.iterdir())) > 1):
        raise SystemExit("the job did not start as it was meant to")
    shares.append(events("round_finished")[0]["shares"][1])
    return float(events("round_finished")[0]["duration_s"])


def run(bench: Bench) -> None:
    make_rows("float32", BALANCE_CLUSTERS)
    shutil.rmtree(HISTORY, ignore_errors=True)
    first_round_s([], "--schedule", "learned", *KEEP)
    options = {"warm": ["--schedule", "learned", *KEEP], "cold": ["--schedule", "learned"]}
    # The best split is searched for, since a stopped process loses a little more than its time.
    splits = {f"1 to {SPEED * near:.3f}": SPEED * near for near in [0.9, 1.0, 1.1]}
    options |= {name: ["--weights", f"1,{weight}"] for name, weight in splits.items()}
    shares: dict[str, list[float]] = {name: [] for name in options}
    trials = {name: partial(first_round_s, shares[name], *own) for name, own in options.items()}
    times = interleave(trials, bench.repeats)
    for name, time_s in times.items():
        share = sorted(shares[name])[bench.repeats // 2]
        bench.show(f"first round, {name}", f"{time_s:.3f} s; the slowed device did {share:.3f}")
    best_s = min(times[name] for name in splits)
    bench.check("warm, over the best fixed split", times["warm"] / best_s, most=1.05)


def run_history(bench: Bench) -> None:
    (WORK / "atom.pqr").write_text("ATOM 1 C ALA 1 0.0 0.0 0.0 1.0 1.5\n")
    trivial = [HETRUN, "coulomb", "atom.pqr", "-o", "atom.npy", "--spacing=5", "--devices=cpu"]
    shutil.rmtree(HISTORY, ignore_errors=True)
    timed(trivial + KEEP)
    (first,) = HISTORY.iterdir()
    own_kind = first.name.split("-")[2]
    for number in range(999):
        kind = own_kind if number >= 900 else f"{number // 100:08}"
        shutil.copy(first, HISTORY / f"run-{number:013}-{kind}-{0:016}.json")
    trials = {
        "no history": partial(timed, trivial),
        "a full history": partial(timed, trivial + KEEP),
        "hetrun history": partial(timed, [HETRUN, "history", *KEEP]),
    }
    times = interleave(trials, 10 * bench.repeats)
    bench.show("a trivial job with no history", f"{1e3 * times['no history']:.1f} ms")
    bench.show("listing 1,000 runs", f"{1e3 * times['hetrun history']:.1f} ms")
    added_ms = 1e3 * (times["a full history"] - times["no history"])
    bench.check("what 1,000 runs in the history add to that job, ms", added_ms, -1e9, 3)
