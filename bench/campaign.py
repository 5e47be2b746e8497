"""The planner over a thousand simulated jobs, and real launches that follow a deadline."""

import subprocess
from pathlib import Path

from common import HETRUN, WORK, Bench, events, timed

SIM = Path(HETRUN).with_name("hetrun-sim")
TEST_APP = str(Path(HETRUN).with_name("hetrun-test-app"))
LIMITS = {
    "Planner, median time over the oracle's": 1.1,
    "Planner, lost to walltime": 0,
    "Planner, lost to memory": 0,
}

HOSTS = 8
DEADLINE_S = 80
WORK_S = 200
# The whole launch has a network of its own, with only loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
# Stands in for ssh. A host is no more than a name in a namespace of its own.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
n=${1##*.}; shift
exec unshare --uts sh -c "hostname h$n; $*"
"""


def run(bench: Bench) -> None:
    spreads = ["uniform", "log-uniform"]
    sims = [subprocess.Popen([SIM, name], stdout=subprocess.PIPE, text=True) for name in spreads]
    for spread, sim in zip(spreads, sims, strict=True):
        lines = sim.communicate()[0].splitlines()
        if sim.returncode != 0:
            raise SystemExit("the simulation failed")
        print(f" node counts {spread} from 1 to 64")
        for name, value in (line.split(": ") for line in lines):
            if name in LIMITS:
                bench.check(name, float(value), most=LIMITS[name])
            else:
                bench.show(name, f"{float(value):.4g}")


def launch_s(*options: str) -> float:
    """Of the test app, which sleeps for its items, so that each host adds the same speed."""
    settings = {"plm_rsh_agent": WORK / "agent", "plm_rsh_no_tree_spawn": 1}
    settings |= {"oob_tcp_if_include": "lo", "btl_tcp_if_include": "lo"}
    words = [word for name, value in settings.items() for word in ["--mca", name, value]]
    launch = [TEST_APP, "launch", "--hostfile=pool", f"--deadline={DEADLINE_S}", *options]
    launch += [f"--mpirun-arg={word}" for word in [*words, "--allow-run-as-root"]]
    job = [f"--items={100 * WORK_S}", "--item-ms=10", "--slow-token=slow-{}", "--devices=cpu:1"]
    return timed([*ISOLATED, *launch, "--", *job, "--events=events.jsonl"])


def run_scaling(bench: Bench) -> None:
    if "open-mpi.org" not in subprocess.getoutput("mpirun --version"):
        bench.show("a deadline", "skipped: it needs Open MPI")
        return
    (WORK / "agent").write_text(AGENT)
    (WORK / "agent").chmod(0o755)
    (WORK / "pool").write_text("".join(f"127.0.1.{n}\n" for n in range(1, HOSTS + 1)))
    slow = WORK / "slow-h1"
    for name, options in {"equal hosts": [], "the first host slow": ["--min-nodes=2"]}.items():
        slow.unlink(missing_ok=True)
        if options:
            slow.touch()
        bench.check(f"{name}, time over the deadline", launch_s(*options) / DEADLINE_S, most=1)
        counts = " to ".join(str(len(start["hosts"])) for start in events("job_launched"))
        reasons = ", ".join(change["reason"] for change in events("hosts_chosen"))
        bench.show(f"{name}, hosts", f"{counts} ({reasons})")
