"""What each fault, a planned resize and a checkpoint cost."""

import os
import random
import shutil
import signal
import socket
import time
from functools import partial
from statistics import median

from common import (
    HETRUN,
    WORK,
    Bench,
    await_events,
    events,
    finish,
    interleave,
    mpirun,
    report,
    start,
    timed,
)

EVENTS = ["--events", "events.jsonl"]
INTERVAL_S = 1
TIMEOUT_S = 3
LAUNCH = [
    HETRUN,
    "launch",
    f"--checkpoint-interval={INTERVAL_S}",
    f"--heartbeat-timeout={TIMEOUT_S}",
]


def killed_worker(bench: Bench) -> None:
    command, delays_s, lost_s = mpirun(2) + bench.coulomb(*EVENTS), [], []

    def with_kill() -> float:
        started, job = time.perf_counter(), start(command)
        pid = await_events("worker_started", 1, job)[0]["pid"]
        time.sleep(random.uniform(0.4, 1.2))
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        finish(job)
        delays_s.append(events("worker_computing")[1]["time"] - killed)
        lost_s.append(report()["metrics"]["time_lost_s"])
        return time.perf_counter() - started

    wall_s = interleave({"killed": with_kill, "plain": partial(timed, command)}, bench.repeats)
    bench.check("a killed worker computes again, ms", 1e3 * median(delays_s), most=50)
    bench.check("and costs the job, s", wall_s["killed"] - wall_s["plain"], -1e9, 0.5)
    bench.show("the most time lost, by the reports", f"{max(lost_s):.3f} s")


def group_restart_s(launcher: list[str]) -> float:
    """From the kill of one worker until both of the next group have started."""
    starts = WORK / "starts.txt"
    starts.write_text("")
    script = "echo $$ $(date +%s.%N) >>starts.txt; "
    script += 'test "$TORCHELASTIC_RESTART_COUNT" = 1 || exec sleep 60'
    # In a file, since torchrun would replace the dollar signs in an argument.
    (WORK / "worker.sh").write_text(script)
    job = start([*launcher, "sh", "worker.sh"])
    while len(lines := starts.read_text().splitlines()) < 2 and job.poll() is None:
        time.sleep(0.01)
    if len(lines) < 2:
        finish(job)
    time.sleep(random.uniform(0.3, 0.4))
    killed = time.time()
    os.kill(int(lines[1].split()[0]), signal.SIGKILL)
    finish(job)
    return max(float(line.split()[1]) for line in starts.read_text().splitlines()) - killed


def torchrun() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    python = os.environ.get("HETRUN_TORCH_PYTHON", "/usr/bin/python3")
    options = ["--nproc_per_node=2", "--max_restarts=1", "--monitor_interval=0.1", "--no_python"]
    return [python, "-m", "torch.distributed.run", f"--master_port={port}", *options]


def restarted_group(bench: Bench) -> None:
    own = [*mpirun(3), HETRUN, "exec", "--devices", "cpu:1,cpu:1", "--"]
    trials = {"exec": lambda: group_restart_s(own), "torchrun": lambda: group_restart_s(torchrun())}
    delay_s = interleave(trials, bench.repeats)
    for name, seconds in delay_s.items():
        bench.show(f"{name} has a new group started", f"{1e3 * seconds:.0f} ms")
    bench.check("time over that of torchrun", delay_s["exec"] / delay_s["torchrun"], most=0.5)


def lost_rank(bench: Bench) -> None:
    command = [*LAUNCH, "-n", "2", "--", *bench.coulomb(*EVENTS, molecule=bench.copies(2))[1:]]

    def wall_s(number: signal.Signals) -> float:
        started, job = time.perf_counter(), start(command)
        await_events("checkpoint_saved", 1, job)
        # Just before the next save, when the most is lost.
        time.sleep(0.9 * INTERVAL_S)
        os.kill(events("rank_started")[1]["pid"], number)
        finish(job)
        return time.perf_counter() - started

    trials = {"killed": partial(wall_s, signal.SIGKILL), "silent": partial(wall_s, signal.SIGSTOP)}
    times = interleave({**trials, "plain": partial(timed, command)}, 3)
    bench.check("a killed rank costs, s", times["killed"] - times["plain"], -1e9, 3 + INTERVAL_S)
    bench.check(
        "a silent one, s", times["silent"] - times["plain"], -1e9, 3 + INTERVAL_S + TIMEOUT_S
    )


def resize_idle_s(bench: Bench) -> float:
    """From the end of the old job's worker until the last of the new job's computes."""
    (WORK / "hosts").write_text("localhost:2\n")
    job = start(
        [
            *LAUNCH,
            "--hostfile",
            "hosts",
            "--",
            *bench.coulomb(*EVENTS, molecule=bench.copies(2))[1:],
        ]
    )
    await_events("checkpoint_saved", 1, job)
    (WORK / "hosts").write_text("localhost:3\n")
    finish(job)
    stopped = min(event["time"] for event in events("worker_state") if event["to"] == "STOPPED")
    return float(events("worker_computing")[-1]["time"] - stopped)


def run(bench: Bench) -> None:
    killed_worker(bench)
    restarted_group(bench)
    lost_rank(bench)
    bench.check(
        "a planned resize idles the devices, s",
        median(resize_idle_s(bench) for _ in range(3)),
        most=0.5,
    )


def run_checkpoints(bench: Bench) -> None:
    """400³ points are a 256 MB map, and 512 MB of sums in every save under `--partition both`."""
    plain = mpirun(2) + bench.coulomb(
        *EVENTS, "--partition", "both", points=400, molecule=bench.copies(2)
    )
    saving = [*plain, "--checkpoint", "saved", "--checkpoint-interval", "10"]
    overheads: dict[str, list[float]] = {"plain": [], "saving": []}

    def compute_s(name: str, command: list[str]) -> float:
        shutil.rmtree(WORK / "saved", ignore_errors=True)
        job = start(command)
        await_events("worker_started", 1, job)
        ranks, spent = [event["pid"] for event in events("rank_started")], 0
        while not any(event["done"] > 0.97 for event in events("progress")):
            time.sleep(0.2)
        # The saves run on threads of the ranks.
        for pid in ranks:
            with open(f"/proc/{pid}/stat") as stat:
                spent += sum(map(int, stat.read().rsplit(") ")[1].split()[11:13]))
        finish(job)
        core_s = report()["compute_s"] * report()["devices"][0]["threads"]
        overheads[name].append(spent / os.sysconf("SC_CLK_TCK") / core_s)
        return float(report()["compute_s"])

    trials = {
        "plain": partial(compute_s, "plain", plain),
        "saving": partial(compute_s, "saving", saving),
    }
    times = interleave(trials, bench.repeats // 2 + 1)
    saves = [event["duration_s"] for event in events("checkpoint_saved")]
    bench.show("saves", f"{len(saves)} of {median(saves):.2f} s each in {times['saving']:.1f} s")
    bench.check(
        "a save every 10 s adds, % of the time",
        100 * (times["saving"] / times["plain"] - 1),
        -1e9,
        2,
    )
    extra = median(overheads["saving"]) - median(overheads["plain"])
    bench.check("and takes, % of the cores' CPU time", 100 * extra, -1e9, 2)
