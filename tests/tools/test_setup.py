"""The set-up's checks try each tool, and are not taken in by a name or by a file's presence."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.harness import ROOT


class Machine:
    """Runs functions of setup.sh with fake programs on the PATH, and a fake apt and pip."""

    def __init__(self, folder):
        self.folder = folder
        for name in ["bin", "lib", "tools/lib"]:
            (folder / name).mkdir(parents=True)

    def fake(self, name, script):
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def library(self, name, source="int other;"):
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", self.folder / "lib" / name]
        subprocess.run(command, input=source, text=True, check=True)

    def run(self, script, apt="true", **env):
        start = f"""set -euo pipefail; source "$0"; TOOLS=$PWD/tools
            SYSTEM_LIBRARY_FOLDERS=("$PWD/lib")
            apt_install() {{ echo "apt: $*"; {apt}; }}
            need_python_packages() {{ echo "pip: $*"; }}
        """
        hidden = ["LIBCLANG_PATH", "BINDGEN_EXTRA_CLANG_ARGS", "LD_LIBRARY_PATH"]
        own = {name: value for name, value in os.environ.items() if name not in hidden}
        return subprocess.run(
            ["bash", "-c", start + script, ROOT / "scripts" / "setup.sh"],
            cwd=self.folder, env={**own, "PATH": f"{self.folder}/bin:{own['PATH']}", **env},
            capture_output=True, text=True,
        )  # fmt: skip


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.fake("llvm-config", f"echo {tmp_path}/lib")
    return machine


@pytest.fixture(scope="module")
def libclang():
    """The one that hetrun was built with."""
    script = 'source "$0"; mkdir -p "$TOOLS"; LIBCLANG_PATH=${LIBCLANG_PATH:-none}'
    script += '; has_libclang && echo "$LIBCLANG_PATH"'
    found = subprocess.check_output(
        ["bash", "-c", script, ROOT / "scripts" / "setup.sh"], text=True
    )
    return Path(found.strip())


@pytest.mark.parametrize("decoy", [None, "libclang-cpp.so.14", "libclang.so.1"])
def test_llvm_without_libclang_gets_one(machine, libclang, decoy):
    if decoy:
        machine.library(decoy)
    install = f"ln -s {libclang} lib/libclang-99.so"
    done = machine.run('need_libclang; echo "$LIBCLANG_PATH"', apt=install)
    assert done.stdout.splitlines() == ["apt: libclang-dev", f"{machine.folder}/lib/libclang-99.so"]


def test_a_stale_libclang_path_is_corrected(machine, libclang):
    (machine.folder / "lib" / "libclang.so").symlink_to(libclang)
    done = machine.run('need_libclang; echo "$LIBCLANG_PATH"', LIBCLANG_PATH="/absent")
    assert done.stdout == f"{machine.folder}/lib/libclang.so\n"


def test_without_apt_libclang_comes_from_pip_and_is_tried(machine):
    (machine.folder / "tools/libclang/clang/native").mkdir(parents=True)
    done = machine.run("need_libclang", apt="false")
    assert "pip: " in done.stdout and done.returncode == 1 and "module load llvm" in done.stderr


@pytest.mark.parametrize(
    "tool,script,package,remedy",
    [
        ("cc", "echo 'stdio.h: No such file' >&2; exit 1", "libc6-dev", "module load gcc"),
        ("mpicc", 'case "$*" in *-E*) exit 0;; esac; exit 1', "-dev", "module load openmpi"),
        ("mpirun", "exit 127", "-dev", "module load openmpi"),
        ("cargo", "echo 'no default toolchain' >&2; exit 1", "cargo-web", "Rust 1.89"),
        ("rustc", "echo 'rustc 1.63.0'", "rustc-web", "Rust 1.89"),
    ],
)
def test_a_tool_that_does_not_work_counts_as_missing(machine, tool, script, package, remedy):
    machine.fake(tool, script)
    machine.fake("rustup", "exit 1")
    done = machine.run("need_build_tools", CARGO_HOME=str(machine.folder), MPICC="mpicc")
    assert package in done.stdout and done.returncode == 1 and remedy in done.stderr


def test_hwloc_1_does_not_count(machine):
    machine.library("libhwloc.so", "int hwloc_topology_init;")
    machine.fake("cc", f'exec {shutil.which("cc")} -L{machine.folder}/lib "$@"')
    done = machine.run("need_hwloc")
    assert done.stdout == "apt: libhwloc-dev\n" and "module load hwloc" in done.stderr


def test_nvrtc_that_was_half_installed_is_installed_again(machine):
    folders = {f"HETRUN_TEST_NVRTC_{major}": str(machine.folder / "lib") for major in (12, 13)}
    assert "nvidia-cuda-nvrtc" in machine.run("need_python() { :; }; need_nvrtc", **folders).stdout


def test_a_machine_that_has_everything_installs_nothing(machine, libclang):
    done = machine.run("need_build_tools", LIBCLANG_PATH=str(libclang))
    assert (done.returncode, done.stdout) == (0, "")


def test_the_bindings_are_rebuilt_whenever_the_mpi_may_have_changed(machine):
    machine.fake("cargo", 'echo "$1"; [ -z "$FAIL" ] || [ "$1" = clean ]')
    for name in ["first", "second"]:
        machine.fake(name, f"echo cc -l{name}")
    (machine.folder / "out/release").mkdir(parents=True)

    def cleans(mpicc, **env):
        return "clean" in machine.run(f"build out {mpicc}", **env).stdout

    # Plain cargo has left the folder, for an unknown MPI.
    assert cleans("first") and not cleans("first")
    assert cleans("second", FAIL="1") and cleans("first")


def test_hwloc_is_found_in_an_mpi_outside_the_loaders_path(machine):
    machine.library("libhwloc.so.15")
    options = f"-L{machine.folder}/lib -Wl,--no-as-needed,--allow-shlib-undefined -l:libhwloc.so.15"
    machine.fake(
        "sitecc", f'[ "$1" != -show ] || exec echo cc {options}; exec mpicc "$@" {options}'
    )
    done = machine.run("find_hwloc", MPICC="sitecc")
    assert done.stdout == f"{machine.folder}/lib/libhwloc.so.15\n"
