"""Several hosts on this machine, as network namespaces."""

import signal
import subprocess
import uuid

from support.harness import OPEN_MPI_UCX, require, wait_for


class Network:
    """Hosts 1 to 4 on a switch of their own, with a stand-in for ssh that first reads hN.sh."""

    def __init__(self, run):
        self.run, self.prefix = run, f"hetrun{uuid.uuid4().hex[:6]}"
        self.agent = run.folder.parent / "agent"
        self.agent.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nn=${1##*.}; shift\n'
            f'[ ! -f "{run.folder}/h$n.sh" ] || . "{run.folder}/h$n.sh"\n'
            f'exec ip netns exec {self.prefix}$n unshare -u sh -c "hostname h$n; $*"\n'
        )
        self.agent.chmod(0o755)

    def ip(self, host, words):
        subprocess.run(["ip", "-n", f"{self.prefix}{host}", *words.split()], check=True)

    def build(self):
        for host in range(5):
            added = subprocess.run(["sh", "-c", 'ip netns add "$0"', f"{self.prefix}{host}"])
            require(added.returncode == 0, "the right to add network namespaces")
        self.ip(0, "link add switch up type bridge")
        for n in range(1, 5):
            self.ip(0, f"link add port{n} type veth peer name eth0 netns {self.prefix}{n}")
            self.ip(0, f"link set port{n} master switch up")
            for words in [
                f"addr add 10.77.0.{n}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ]:
                self.ip(n, words)

    def list_hosts(self, *hosts):
        (self.run.folder / "hosts").write_text("".join(f"10.77.0.{n}\n" for n in hosts))

    def reach(self):
        """The words with which mpirun reaches the hosts, and those that run it on the first."""
        words = {
            "openmpi": f"--mca plm_rsh_agent {self.agent} --bind-to none",
            "mpich": f"-launcher ssh -launcher-exec {self.agent} -iface eth0 "
            "-genv UCX_TLS tcp,self",
        }[self.run.mpi.name].split()
        if self.run.mpi == OPEN_MPI_UCX:
            # UCX would find the other hosts' shared memory, and bypass the links.
            words += ["-x", "UCX_TLS=tcp,self"]
        on_first = ["ip", "netns", "exec", f"{self.prefix}1", "unshare", "-u"]
        on_first += ["sh", "-c", 'hostname h1; exec "$@"', "sh"]
        return words, on_first

    def start(self, hosts, *arguments, mpirun=(), env=None, program="hetrun"):
        """Starts hetrun with one rank on each of the hosts."""
        words, on_first = self.reach()
        listing = ["-host", ",".join(f"10.77.0.{n}" for n in hosts)]
        launcher = self.run.mpi.launcher(len(hosts), *words, *listing, *mpirun)
        return self.run.spawn([*on_first, *launcher, self.run.program(program), *arguments], env)

    def launch(self, *arguments):
        words, on_first = self.reach()
        options = ["--hostfile", "hosts", "--heartbeat-timeout", "7", "--devices", "cpu:1"]
        options += [f"--mpirun-arg={word}" for word in words]
        return self.run.launch(*options, *arguments, prefix=on_first)

    def launch_triangle(self, *options, job):
        """The test app, whose run options all belong to the `job`."""
        words, on_first = self.reach()
        options = ["--hostfile", "hosts", *options, *[f"--mpirun-arg={word}" for word in words]]
        job = [*job, "--devices", "cpu:1", "--events", "events.jsonl"]
        return self.run.launch(*options, "--", *job, prefix=on_first, program="hetrun-test-app")

    def await_job_on(self, *hosts):
        def is_there():
            starts = self.run.events("job_launched")
            has_begun = len(self.run.events("generation_started")) == len(starts) > 0
            return has_begun and starts[-1]["hosts"] == [f"10.77.0.{n}" for n in hosts]

        wait_for(is_there)

    def cut_off(self, host):
        self.ip(0, f"link set port{host} down")

    def finish_after_cut(self, job):
        """Open MPI's own daemon waits on a cut-off host for its network to come back."""
        job.process.wait(120)
        for pid in job.pids_named("orted", "prted"):
            job.signal(pid, signal.SIGKILL)
        job.finish()

    def kill(self, host, job):
        listing = subprocess.run(
            ["ip", "netns", "pids", f"{self.prefix}{host}"], capture_output=True
        )
        subprocess.run(["ip", "netns", "del", f"{self.prefix}{host}"], check=True)
        for pid in listing.stdout.split():
            job.signal(int(pid), signal.SIGKILL)
