"""Batch systems for the tests: a real Slurm with its PBS front end, and a stand-in for PBS."""

import os
import subprocess
from pathlib import Path

from support.harness import ROOT, require, wait_for


class Scheduler:
    """What scripts/scheduler.sh starts. Commands run on its login node."""

    def __init__(self):
        require(os.geteuid() == 0 and Path("/usr/sbin/slurmctld").exists(), "Slurm, as root,")
        self.process = subprocess.Popen(
            [ROOT / "scripts/scheduler.sh", "sh", "-c", "env; echo ready; read -r _"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        self.env = {}
        while (line := self.process.stdout.readline()) != "ready\n":
            assert line, "the scheduler did not start"
            if line.startswith(("SLURM_", "OMPI_")):
                self.env.update([line.rstrip("\n").split("=", 1)])
        pid = self.process.pid
        self.first_pid = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()

    def close(self):
        self.process.communicate("\n", timeout=60)


class Login:
    """A user on the login node, in the folder of `run` and with its hetrun and mpirun."""

    def __init__(self, scheduler, run):
        self.folder, self.bin = run.folder, run.folder.parent / "bin"
        self.enter = ["nsenter", "--target", scheduler.first_pid, "-n", "-u", "-i", "-m", "-p"]
        # Entering a mount namespace leaves any chroot that the tests run in.
        self.enter += ["--root", "--wd"]
        self.bin.mkdir()
        (self.bin / "hetrun").symlink_to(run.program())
        write_mpirun(self.bin, run.mpi)
        self.env = {**os.environ, **scheduler.env, "PATH": f"{self.bin}:{os.environ['PATH']}"}
        self.env["XDG_CONFIG_HOME"] = str(run.folder.parent)

    def __call__(self, *command, code=0):
        done = subprocess.run(
            [*self.enter, "env", "-C", self.folder, *map(str, command)],
            env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120,
        )  # fmt: skip
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def submit(self, *arguments):
        """The ID of the job that `hetrun pbs` submits."""
        return int(self("hetrun", "pbs", "--submit", *arguments).stdout)

    def drain(self, timeout=120):
        """Waits for all jobs, and returns their logs in order."""
        states = "--states=pending,running,completing,configuring"
        wait_for(lambda: not self("sh", "-c", f"sleep 0.2; squeue -h {states}").stdout, timeout)
        logs = {}
        for path in sorted(self.folder.glob("*.[eo][0-9]*")):
            job = int(path.suffix[2:])
            logs[job] = logs.get(job, "") + path.read_text()
        return dict(sorted(logs.items()))

    def job(self, number):
        """What the server knows of a job."""
        return self("scontrol", "show", "job", number).stdout


def write_program(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


def directives(script):
    return [line.removeprefix("#PBS ") for line in script.split("\n") if line.startswith("#PBS ")]


def write_mpirun(folder, mpi):
    """Called by its whole path, Open MPI's puts its own folder first on the ranks' PATH."""
    name = "mpirun" if mpi.name == "openmpi" else mpi.mpirun
    write_program(folder / "mpirun", f'exec -a {name} {mpi.mpirun} "$@"')


class StandIn:
    """The variables of a PBS job on this host, a qstat and a pbsnodes that print a text, and a
    qsub that only keeps what it is given. It is no PBS."""

    def __init__(self, run):
        self.run, self.bin = run, run.folder.parent / "bin"
        self.bin.mkdir()
        self.node_file, self.submitted = self.bin / "nodes", self.bin / "submitted"
        write_mpirun(self.bin, run.mpi)
        for name in ["qstat", "pbsnodes"]:
            write_program(self.bin / name, 'echo "$@" >>"$0.calls"; cat "$0.txt"')
        keep = f'/bin/cp "$1" {self.submitted}; pwd >"$0.folder"; echo "$PATH" >"$0.path"'
        write_program(self.bin / "qsub", f"{keep}; echo 8.pbs1")
        self.outside = {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(run.folder.parent),
        }
        self.inside = {
            **self.outside,
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": "7.pbs1",
            "PBS_NODEFILE": str(self.node_file),
            "PBS_O_WORKDIR": str(run.folder),
        }

    def answer(self, text, command="qstat"):
        (self.bin / "answer").write_text(text)
        (self.bin / "answer").replace(self.bin / f"{command}.txt")

    def grant(self, chunk, hosts=None, more="", **resources):
        """Has qstat show a job with that chunk on each host, as OpenPBS does."""
        hosts = hosts or [os.uname().nodename]
        lines = [
            "exec_host = " + "+".join(f"{host}/0" for host in hosts),
            "exec_vnode = " + "+".join(f"({host}:{chunk})" for host in hosts),
            *(f"Resource_List.{name} = {value}" for name, value in resources.items()),
            *more.splitlines(),
        ]
        self.answer("Job Id: 7.pbs1\n" + "".join(f"    {line}\n" for line in lines))

    def calls(self, command):
        path = self.bin / f"{command}.calls"
        return path.read_text().splitlines() if path.exists() else []

    def on_hosts(self, names, *arguments, env=None):
        """Runs hetrun with one rank under each of those host names."""
        require(os.geteuid() == 0 and len(os.sched_getaffinity(0)) > 1, "root, with two cores,")
        rank = "$((${OMPI_COMM_WORLD_RANK:-$PMI_RANK} + 1))"
        name = f'hostname "$(echo {" ".join(names)} | cut -d" " -f{rank})" && exec "$@"'
        program = ["unshare", "-u", "sh", "-c", name, "sh", self.run.program(), *arguments]
        command = ["mpirun", *self.run.mpi.launcher(len(names))[1:], *program]
        return self.run.spawn(command, {**self.inside, **(env or {})}).finish()

    def script(self, command, resources, more=""):
        return (
            f'#!/bin/bash\n#PBS -l {resources}\n#PBS -W group_list="a b"\n{more}'
            f'cd "$PBS_O_WORKDIR"\nexec {command}\n'
        )

    def chain(self, job, resources="walltime=00:00:08", most=10, more=""):
        """A script for the test app."""
        command = (
            f'{self.run.program("hetrun-test-app")} launch --resubmit "$0" --max-resubmits {most}'
            f" -- --devices cpu:1 --checkpoint saved --events events.jsonl {job}"
        )
        return self.script(command, resources, more)

    def start(self, script, ranks=2, env=None):
        """Runs a script as PBS does: a copy of it, in another folder, after a new node file."""
        copy = self.bin / "7.pbs1.SC"
        copy.write_text(script)
        self.node_file.write_text(f"{os.uname().nodename}\n" * ranks)
        self.submitted.unlink(missing_ok=True)
        return self.run.spawn(["env", "-C", "/", "bash", copy], {**self.inside, **(env or {})})

    def follow_chain(self, words, walltime, env):
        """Runs the script of `hetrun pbs` and each that it submits, and returns their logs."""
        resources = ["--nodes=1", "--ncpus=1", "--mem=2gb", f"--walltime={walltime}"]
        text, logs = self.run("pbs", *resources, "--dialect=openpbs", *words, env=env).stdout, []
        while True:
            job = self.start(text, ranks=1, env={"PATH": f"{self.bin}:/usr/bin:/bin"})
            job.process.wait(120)
            logs.append(job.finish(job.process.returncode).stderr)
            if not self.submitted.exists():
                return logs
            text = self.submitted.read_text()
