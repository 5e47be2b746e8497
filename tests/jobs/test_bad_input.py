"""Bad input gives one message with the cause and exit 2, and touches no output."""

import gzip
import os

import pytest

from support.harness import BUILDS, every_launcher, require

GOOD = "ATOM      1  N   ALA A   1      11.104   6.134  -6.504 -0.3000 1.8240\n"
PDB = "ATOM      1  N   MET A   1      27.340  24.430   2.614  1.00  9.67           N\n"
OUTPUTS = ["-o", "map.dx", "--report", "report.json", "--events", "events.jsonl"]


def refused(run, start):
    """Checks the promises that hold for all bad input, and returns the message."""
    (run.folder / "map.dx").write_text("an earlier map")
    before = {path: path.stat().st_mtime_ns for path in run.folder.iterdir()}
    job = start().finish(2, timeout=60)
    assert {path: path.stat().st_mtime_ns for path in run.folder.iterdir()} == before
    assert "atoms" not in job.stdout
    return job.error()


@pytest.mark.parametrize(
    "content,cause",
    [
        (None, "cannot read in.pqr: No such file"),
        (b"", "in.pqr: the file is empty"),
        (b"REMARK only\n", "no ATOM or HETATM record"),
        (f"HEADER\n{PDB}{PDB}".encode(), "in.pqr, line 2: this is a PDB file"),
        ((GOOD + GOOD.replace("ATOM", "ATMO")).encode(), 'line 2: "ATMO" is not ATOM'),
        ((GOOD + GOOD[:50]).encode(), "line 2: the record is cut off"),
        (GOOD.replace("-0.3000", "NaN").encode(), "line 1: the charge is NaN"),
        (gzip.compress(GOOD.encode() * 9)[:-12], "the compressed data are cut off"),
        (bytes(range(256)), "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.quick
def test_a_bad_file(run, content, cause):
    if content is not None:
        (run.folder / "in.pqr").write_bytes(content)
    assert cause in refused(run, lambda: run.start("coulomb", "in.pqr", *OUTPUTS, ranks=3))


@pytest.mark.parametrize(
    "options,cause",
    [
        ("--spacing 0", "'0' for '--spacing"),
        ("--spacing nan", "'nan' for '--spacing"),
        ("--spacing -1,1,1", "'-1,1,1' for '--spacing"),
        ("--spacing 0.001", "of memory on"),
        ("--origin 0,0,0 --counts 9999999,9999999,9999999", "too large for any memory"),
        ("--origin 0,0,0", "--counts"),
        ("--dielectric 0", "'0' for '--dielectric"),
        ("--model 2", "there is no model 2"),
        ("--devices tpu:0", "unknown device 'tpu:0'"),
        ("--devices cuda:99", "has no device cuda:99"),
        ("--devices cpu:0", "needs a thread count"),
        ("--devices cpu --weights 1,2,3,4", "--weights has 4 weights, but the job has"),
        ("--devices cpu:1 --weights 0", "must not all be zero"),
        ("--schedule learned --weights 1", "--weights needs --schedule static"),
        ("--walltime 10", "--walltime needs --checkpoint"),
        ("--checkpoint c --walltime 1:2:3:4", "for '--walltime"),
        ("--checkpoint map.dx", "cannot use map.dx for checkpoints"),
        ("--stall-timeout 0", "'0' for '--stall-timeout"),
        ("--chunk 0", "'0' for '--chunk"),
    ],
)
def test_a_bad_option(run, molecule, options, cause):
    arguments = ["coulomb", molecule, *OUTPUTS, *options.split()]
    assert cause in refused(run, lambda: run.start(*arguments, ranks=2))


@pytest.mark.parametrize(
    "options,cause",
    [
        ("-o missing/map.dx", "the folder missing does not exist"),
        ("-o map.dx --report ./map.dx", "which the job uses already"),
        ("-o map.dx --events ../molecule.pqr", "which the job uses already"),
        ("-o map.txt", "must end in .dx or .npy"),
        ("-o /proc/map.dx", "cannot write /proc/map.dx"),
        ("-o map.dx --report .", "it is a folder"),
        ("-o map.dx --events missing/events", "cannot write missing/events"),
    ],
)
def test_an_unwritable_path(run_once, molecule, options, cause):
    arguments = ["coulomb", molecule, *options.split()]
    assert cause in refused(run_once, lambda: run_once.start(*arguments))


def test_gpu_only_where_all_are_hidden(run, molecule):
    arguments, env = (
        ["coulomb", molecule, *OUTPUTS, "--devices", "gpu"],
        {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert "has no usable GPU" in refused(run, lambda: run.start(*arguments, ranks=2, env=env))


def test_a_misspelt_flag_on_32_ranks(run, molecule):
    message = refused(run, lambda: run.start("coulomb", molecule, "--spaceing", "1", ranks=32))
    assert "'--spaceing'" in message and "'--spacing'" in message


@every_launcher
def test_help_is_printed_once(run):
    assert run("coulomb", "--help", ranks=4).stdout.count("Usage:") == 1


@every_launcher
@pytest.mark.parametrize("other", ["--spacing=2", "--spaceing=1"])
def test_ranks_that_disagree(run, molecule, other):
    command = [run.program(), "coulomb", molecule, *OUTPUTS]
    both = [*run.mpi.launcher(1), *command, "--spacing=1", ":", "-np", "1", *command, other]
    message = refused(run, lambda: run.spawn(both))
    assert "different arguments" in message and "--spacing=1" in message and other in message


def test_the_launcher_of_another_mpi(run, molecule):
    others = [mpi for mpi in BUILDS if mpi.name != run.mpi.name]
    require(others, "a second MPI")
    command = [*others[0].launcher(3), run.program(), "coulomb", molecule, *OUTPUTS]
    message = refused(run, lambda: run.spawn(command))
    assert "that MPI's own mpirun" in message
    assert {"openmpi": "Open MPI", "mpich": "MPICH"}[run.mpi.name] in message


def test_a_full_disk_is_a_failure_with_a_cause(run, molecule):
    os.symlink("/dev/full", run.folder / "map.dx")
    job = run("coulomb", molecule, "-o", "map.dx", "--spacing", "2", ranks=2, code=1)
    assert "cannot write map.dx: No space left" in job.error()
