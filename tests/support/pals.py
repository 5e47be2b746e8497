"""A stand-in for `mpiexec` of HPE Cray's PALS. It is no PALS.

Its options, messages and variables follow the help of PALS 1.x, HPE's `cray mpiexec`, and the
guides of the sites that run it. Each host is a name on this machine. The MPI's own launcher, in
FAKE_PALS_MPIRUN, joins the ranks, but its variables are hidden from them: Hydra plays
`--pmi=cray`, and Open MPI plays `--pmi=pmix`, with which PALS tells no rank the size of the job.
"""

import json
import os
import shutil
import sys
from pathlib import Path

USAGE = """Usage: mpiexec [global_options] [command_options] cmd1
    [: [command_options] cmd2 [: ...] ]"""
ALIASES = {"n": "np", "d": "depth", "l": "label"}
VALUED = {"np", "ppn", "hosts", "hostfile", "cpu-bind", "mem-bind", "depth", "pmi"}
FLAGS = {"transfer", "no-transfer", "envall", "label", "no-label", "line-buffer", "version"}
HIDDEN = ("OMPI_COMM_WORLD_", "PRTE_LAUNCHED", "MPI_LOCAL", "HYDI_")


def fail(message, code=1):
    print(message, file=sys.stderr)
    sys.exit(code)


def parse(words):
    options = {"np": "1", "ppn": "0", "cpu-bind": "thread"}
    for name, variable in [("np", "NRANKS"), ("ppn", "PPN"), ("cpu-bind", "CPU_BIND")]:
        options[name] = os.environ.get(f"PALS_{variable}", options[name])
    while words and words[0].startswith("-"):
        word = words.pop(0)
        name, has_value, value = word.lstrip("-").partition("=")
        name = ALIASES.get(name, name)
        if name not in VALUED | FLAGS:
            fail(f"mpiexec: unrecognized option '{word}'\n{USAGE}")
        options[name] = value if has_value or name in FLAGS else words.pop(0)
    return options


def place(options):
    """Each rank's host. Without --ppn, each entry of the list takes one rank."""
    file = options.get("hostfile", os.environ.get("PBS_NODEFILE"))
    hosts = Path(file).read_text().split() if file else [os.uname().nodename]
    hosts = options["hosts"].split(",") if "hosts" in options else hosts
    for host in hosts:
        if ":" in host:
            fail(f"Couldn't resolve hostname {host}", 127)
    if each := int(options["ppn"]):
        hosts = [host for host in dict.fromkeys(hosts) for _ in range(each)]
    if len(hosts) < int(options["np"]):
        fail("Cannot place all ranks on node list", 127)
    return hosts[: int(options["np"])]


def start(words):
    options = parse(words)
    if "version" in options:
        return print("mpiexec version 1.8.0 revision 0000000")
    if ":" in words:
        fail("this stand-in runs one command only")
    hosts, spool = place(options), Path(os.environ["FAKE_PALS_SPOOL"]) / str(os.getpid())
    spool.mkdir(parents=True)
    if "no-transfer" not in options:
        words[0] = shutil.copy(shutil.which(words[0]), spool)
    plan = {"hosts": hosts, "binding": options["cpu-bind"], "command": words}
    (spool / "plan.json").write_text(json.dumps(plan))
    mpirun = os.environ["FAKE_PALS_MPIRUN"]
    own = [sys.executable, "-S", __file__, "--as-rank", str(spool)]
    # Hydra would read the node file, and reach its made-up hosts by ssh.
    os.environ.update(
        OMPI_MCA_rmaps_base_oversubscribe="1", HYDRA_RMK="user", HYDRA_LAUNCHER="fork"
    )
    os.execv(mpirun, [mpirun, "--bind-to", "none", "-np", str(len(hosts)), *own])


def become_rank(spool):
    plan = json.loads((spool / "plan.json").read_text())
    rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    hosts, (kind, _, lists) = plan["hosts"], plan["binding"].partition(":")
    host, cpus = hosts[rank], sorted(os.sched_getaffinity(0))
    local = hosts[:rank].count(host)
    if kind == "list":
        os.sched_setaffinity(0, map(int, lists.split(":")[local].split(",")))
    elif kind != "none":
        os.sched_setaffinity(0, [cpus[local % len(cpus)]])
    env = {name: value for name, value in os.environ.items() if not name.startswith(HIDDEN)}
    own = {"RANKID": rank, "LOCAL_RANKID": local, "LOCAL_SIZE": hosts.count(host), "DEPTH": 1}
    own |= {"NODEID": list(dict.fromkeys(hosts)).index(host), "SPOOL_DIR": spool}
    own |= {"APID": spool.name, "PMI": "cray" if "PMI_RANK" in env else "pmix"}
    env |= {f"PALS_{name}": str(value) for name, value in own.items()}
    named = ["unshare", "-u", "sh", "-c", 'hostname "$0" && exec "$@"', host]
    # Python ignores these two, and a program would inherit that.
    os.execvpe("env", ["env", "--default-signal=PIPE,XFSZ", *named, *plan["command"]], env)


if __name__ == "__main__":
    become_rank(Path(sys.argv[2])) if sys.argv[1:2] == ["--as-rank"] else start(sys.argv[1:])
