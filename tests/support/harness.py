"""Starts real jobs under a real mpirun, and checks that each leaves no process behind."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"
MARK = "HETRUN_TEST_JOB"


def require(is_present, what):
    """CI has every tool and data file, so there a missing one is a failure."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def public_file(name):
    require((DATA / name).exists(), f"the public test file {DATA / name}")
    return DATA / name


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def parent_of(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("PPid:")[1].split()[0])


def read_events(path, name=None):
    text = path.read_text() if path.exists() else ""
    events = [json.loads(line) for line in text.split("\n")[:-1]]
    return [event for event in events if name in (None, event["event"])]


@dataclass(frozen=True)
class Mpi:
    """One MPI's launcher, and the programs that were built for it."""

    name: str
    mpirun: str
    folder: Path
    # What sets it apart from the MPI that they were built for, and the variables that do so.
    variant: str = ""
    env: dict = field(default_factory=dict, compare=False)

    def __str__(self):
        return self.name + self.variant

    def launcher(self, ranks, *extra):
        oversubscribe = ["--oversubscribe"] if self.name == "openmpi" and ranks > 2 else []
        return [self.mpirun, *oversubscribe, *extra, "-np", str(ranks)]


def find_builds():
    """scripts/test.sh lists them in HETRUN_TEST_BUILDS, a line of `mpirun folder` for each."""
    builds = []
    for line in os.environ.get("HETRUN_TEST_BUILDS", "mpirun target/release").splitlines():
        mpirun, folder = line.split(maxsplit=1)
        banner = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
        name = "openmpi" if "Open" in banner else "mpich"
        builds.append(Mpi(name, shutil.which(mpirun), ROOT / folder))
    return builds


def find_variants():
    """The Open MPI build as sites run it: under version 5, which has the same binary interface,
    and with NVIDIA's parameter file. Their `mpirun` is None where they are missing."""
    plain = next((mpi for mpi in BUILDS if mpi.name == "openmpi"), Mpi("openmpi", None, ROOT))
    newer = plain.mpirun and shutil.which(os.environ.get("HETRUN_TEST_OPENMPI_5", ""))
    file = str(ROOT / "tests/fixtures/openmpi-ucx.conf")
    site = {"OMPI_MCA_mca_base_param_files": file, "OMPI_MCA_pml": None}
    return [
        # It would look for a fabric for a second.
        replace(plain, variant="5", mpirun=newer, env={"OMPI_MCA_btl": "^ofi"}),
        replace(plain, variant="-ucx", env=site),
    ]


def under(*mpis):
    """Marks a test to run under just these."""
    cases = [pytest.param(mpi, marks=[pytest.mark.mpi_variant] * bool(mpi.variant)) for mpi in mpis]
    return pytest.mark.parametrize("run", cases, indirect=True, ids=str)


BUILDS = find_builds()
OPEN_MPI_5, OPEN_MPI_UCX = find_variants()
every_launcher = under(*BUILDS, OPEN_MPI_5, OPEN_MPI_UCX)


class Job:
    """A running command. All its processes carry a mark in their environment."""

    def __init__(self, command, folder, env=None):
        self.mark = uuid.uuid4().hex
        self.folder = folder
        self.logs = [folder.parent / f"{self.mark}.{stream}" for stream in ("out", "err")]
        root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        # Open MPI otherwise waits two seconds after a rank has exited with an error.
        quick = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
        # It would also look for fabrics, for 0.2 s at each start.
        quick["OMPI_MCA_pml"] = "ob1"
        # No job starts warm from another, unless its test names a history.
        history = {"HETRUN_HISTORY": str(folder.parent / f"{self.mark}.history")}
        env = {**os.environ, **root, **quick, **history, MARK: self.mark, **(env or {})}
        env = {name: value for name, value in env.items() if value is not None}
        # Hydra dies of SIGPIPE if it reads end-of-file only after a short job has ended.
        words = [*command, *env.values()]
        is_hydra = any(mpi.name == "mpich" and mpi.mpirun in words for mpi in BUILDS)
        stdin = subprocess.PIPE if is_hydra else subprocess.DEVNULL
        with self.logs[0].open("w") as out, self.logs[1].open("w") as err:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder, env=env, stdin=stdin, stdout=out, stderr=err,
            )  # fmt: skip

    @property
    def stdout(self):
        return self.logs[0].read_text()

    @property
    def stderr(self):
        return self.logs[1].read_text()

    def pids(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found += [int(path.parent.name)] * (self.mark.encode() in path.read_bytes())
        return found

    def pids_named(self, *names):
        """Its processes that run one of those programs. Any process may end during the search."""
        found = []
        for pid in self.pids():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{pid}/comm").read_text().removesuffix("\n") in names:
                    found.append(pid)
        return found

    def has_ended(self):
        return self.process.poll() is not None

    def signal(self, pid, number):
        """Signals one of this job's own processes, if it is still there."""
        with contextlib.suppress(ProcessLookupError):
            if pid in self.pids():
                os.kill(pid, number)
                return True
        return False

    def finish(self, code=0, timeout=120):
        """Waits for the end. With `code` None, any failure will do."""
        actual = self.process.wait(timeout)
        assert actual != 0 if code is None else actual == code, f"exit {actual}\n{self.stderr}"
        wait_for(lambda: not self.pids(), 10)
        return self

    def error(self):
        """The one message that a failed job must give."""
        assert self.stderr.count("error:") == 1, self.stderr
        return self.stderr.split("error:")[1]

    def end(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.communicate()


class Runner:
    """Runs jobs in a folder of their own."""

    def __init__(self, mpi, folder):
        self.mpi, self.folder, self.jobs = mpi, folder, []

    def program(self, name="hetrun"):
        return self.mpi.folder / name

    def spawn(self, command, env=None):
        self.jobs.append(Job(command, self.folder, {**self.mpi.env, **(env or {})}))
        return self.jobs[-1]

    def start(self, *arguments, ranks=None, program="hetrun", env=None, prefix=()):
        launcher = self.mpi.launcher(ranks) if ranks else []
        return self.spawn([*prefix, *launcher, self.program(program), *arguments], env)

    def __call__(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).finish(code)

    def start_triangle(self, *arguments, **options):
        """The test app, which checks its own sum."""
        return self.start(*arguments, program="hetrun-test-app", **options)

    def start_held_triangle(self, *arguments, **options):
        """Returns the job, which is ten times slower until the second result is called."""
        hold = self.folder / "hold"
        hold.touch()
        return self.start_triangle(*arguments, "--slow-token", hold, **options), hold.unlink

    def triangle(self, *arguments, code=0, **options):
        return self.start_triangle(*arguments, **options).finish(code)

    def launch(self, *arguments, **options):
        return self.start("launch", "--mpirun", self.mpi.mpirun, *arguments, **options)

    def await_progress(self, done, job):
        """Waits until the job has computed that much, or has ended."""
        wait_for(lambda: job.has_ended() or any(e["done"] >= done for e in self.events("progress")))

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def events(self, name=None):
        return read_events(self.folder / "events.jsonl", name)
