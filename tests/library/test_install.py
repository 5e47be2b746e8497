"""Installed copies serve programs that are built in a folder outside the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.harness import BUILDS, ROOT, require
from support.install import compilers, copy_checkout, shell
from support.reference import random_atoms, write_pqr


def launch(run, ranks, program, *words, env=None):
    launcher = run.mpi.launcher(ranks) if ranks else []
    job = run.spawn([*launcher, run.folder / program, *words], env).finish()
    assert job.stderr == ""
    return job.stdout.count("ok")


@pytest.mark.quick
def test_c_by_pkg_config_on_split_communicators(run, build, opencl):
    flags = "-Wall -Wextra -Werror -O2"
    build(f"$MPICC {flags} ring.c $(pkg-config --cflags --libs hetrun) -lm -o ring", "c/ring.c")
    assert launch(run, 5, "ring") == 5
    assert launch(run, 2, "ring", f"devices={opencl}", "checkpoint=saved") == 2


def test_bad_arguments_with_the_static_library(run, build):
    flags = "$(pkg-config --cflags --libs --static hetrun | sed s/-lhetrun/-l:libhetrun.a/)"
    source = ROOT / "tests/support/programs/bad_arguments.c"
    libraries = build(f"$MPICC -std=c99 bad_arguments.c {flags} -o bad; ldd bad", source)
    assert "libhetrun" not in libraries
    assert launch(run, 1, "bad") == 1 and launch(run, 3, "bad") == 3


def test_sources_across_the_c_interface(run, build):
    source = ROOT / "tests/support/programs/sources.c"
    build("$MPICC -Wall -Werror sources.c $(pkg-config --cflags --libs hetrun) -o shared", source)
    assert launch(run, 1, "shared") == 1 and launch(run, 3, "shared") == 3


def test_registered_arrays_in_fortran(run, build):
    line = "$MPIFORT arrays.f90 $(pkg-config --cflags --libs hetrun-fortran) -o arrays"
    build(line, ROOT / "tests/support/programs/arrays.f90", needs=["gfortran"])
    assert launch(run, 2, "arrays") == 2


@pytest.mark.parametrize(
    ("name", "compiler", "package"),
    [("forms.c", "$MPICC -Wall -Werror", "hetrun"), ("forms.f90", "$MPIFORT", "hetrun-fortran")],
    ids=["c", "fortran"],
)
def test_the_forms_of_a_source(run, build, name, compiler, package):
    line = f"{compiler} {name} $(pkg-config --cflags --libs {package}) -lm -o forms"
    needs = ["gfortran"] if name.endswith(".f90") else []
    build(line, ROOT / "tests/support/programs" / name, needs=needs)
    assert launch(run, 1, "forms") == 1 and launch(run, 3, "forms") == 3


def test_a_program_with_the_header_of_the_first_release(run_once, installed):
    """Its `hetrun_sum` ends before the fields for sources."""
    line = """$MPICC "$PREFIX/share/doc/hetrun/examples/c/ring.c" -I"$HEADERS" -lm -o ring \\
        -L"$PREFIX/lib" -Wl,-rpath,"$PREFIX/lib" -l:libhetrun.so.0"""
    places = {"PREFIX": installed(BUILDS[0]), "HEADERS": ROOT / "tests/fixtures/capi-v1"}
    shell(line, run_once.folder, **places, **compilers(BUILDS[0]))
    assert launch(run_once, 3, "ring") == 3


CMAKE = "cmake -B build -DCMAKE_PREFIX_PATH=$PREFIX; cmake --build build"


@pytest.mark.parametrize("library", ["hetrun", "static"])
def test_cpp_by_cmake_without_mpi_of_its_own(run, build, library):
    choose = f"sed -i 's/hetrun::hetrun/hetrun::{library}/' CMakeLists.txt; "
    build(choose + CMAKE, "cpp/CMakeLists.txt", "cpp/collatz.cpp", needs=["cmake", "g++"])
    assert launch(run, None, "build/collatz") == 1 and launch(run, 3, "build/collatz") == 3


def test_fortran_with_mpi_f08_by_pkg_config(run, build, stand_in):
    line = "$MPIFORT spectrum.f90 $(pkg-config --cflags --libs hetrun-fortran) -o spectrum"
    build(line, "fortran/spectrum.f90", needs=["gfortran"])
    assert launch(run, 3, "spectrum") == 1
    assert launch(run, 2, "spectrum", "devices=gpu", env=stand_in) == 1


def test_fortran_with_use_mpi_by_cmake(run, build):
    (run.folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(labels Fortran)\n"
        "find_package(hetrun 0.1 REQUIRED)\nadd_executable(labels labels.f90)\n"
        "target_link_libraries(labels hetrun::fortran)\n"
    )
    build(CMAKE, ROOT / "tests/support/programs/labels.f90", needs=["cmake", "gfortran"])
    assert launch(run, 2, "build/labels") == 2


def maps_a_molecule(run, hetrun):
    words = ["coulomb", write_pqr(run.folder / "in.pqr", random_atoms(99)), "--reproducible"]
    run(*words, "-o", "expected.npy")
    run.spawn([*run.mpi.launcher(2), hetrun, *words, "-o", "found.npy"]).finish()
    return (run.folder / "found.npy").read_bytes() == (run.folder / "expected.npy").read_bytes()


def test_the_archive_needs_no_checkout(run_once):
    line = '"$ROOT/scripts/install.sh" --archive a.tar.gz --built "$BUILT"; tar xf a.tar.gz'
    shell(line, run_once.folder, ROOT=str(ROOT), BUILT=str(BUILDS[0].folder))
    [prefix] = run_once.folder.glob("hetrun-*")
    # The binary runs where an empty folder hides the checkout.
    hidden = run_once.folder / "hidden"
    hidden.write_text(
        f'#!/bin/sh\nexec unshare -m sh -c \'mount -t tmpfs none "{ROOT}"; exec "$@"\' '
        f'sh {prefix}/bin/hetrun "$@"\n'
    )
    hidden.chmod(0o755)
    require(run_once.spawn(["unshare", "-m", "true"]).process.wait() == 0, "the right to mount")
    assert maps_a_molecule(run_once, hidden)

    require(shutil.which("groff"), "groff")
    page = shell("groff -man -ww -Tutf8 -P-cbou share/man/man1/hetrun.1 2>&1", prefix)
    assert "warning" not in page.split("NAME")[0] and page.count("before the device is") == 1
    assert all(word in page for word in ["HETRUN COULOMB", "--dielectric", "EXIT STATUS"])
    complete = "COMP_WORDS=(hetrun coulomb --die); COMP_CWORD=2; _hetrun hetrun --die coulomb"
    line = f"source share/bash-completion/completions/hetrun; {complete}; echo ${{COMPREPLY[*]}}"
    assert shell(line, prefix) == "--dielectric\n"


@pytest.mark.parametrize("words", [[], ["--prefix"], ["--prefix", "/proc/x"], ["--fast"]])
def test_the_installer_refuses_bad_usage(run_once, words):
    assert run_once.spawn([ROOT / "scripts" / "install.sh", *words]).finish(1).error()


def cargo_can_clone(folder):
    """Debian 12's cargo-web cannot, since it does not fit that release's libgit2."""
    script = """cargo new --quiet --lib --vcs git empty && git -C empty add -A
        git -C empty -c user.name=test -c user.email=test@invalid commit -qm empty
        cargo new --quiet --lib --vcs none user
        echo "empty.git = 'file://$PWD/empty'" >>user/Cargo.toml
        CARGO_HOME=$PWD/home cargo fetch --manifest-path user/Cargo.toml"""
    return subprocess.run(["bash", "-ec", script], cwd=folder).returncode == 0


def test_cargo_installs_and_depends_by_a_git_url(run_once):
    folder = run_once.folder
    copy_checkout(folder, folder / "cache")
    require(cargo_can_clone(folder.parent), "a cargo that can clone a git repository")
    home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    known = set(home.glob("git/*/*"))
    try:
        shell(
            """cargo install --locked --git "file://$PWD/repository" hetrun-cli --root installed \\
                --config .cargo/config.toml

            cp -r repository/examples/rust own
            sed -i "s|path = .*hetrun\\"|git = \\"file://$PWD/repository\\"|" own/Cargo.toml
            cp repository/Cargo.lock own
            cd own && cargo build --release
            mv ../cache/release/line-fit .. && rm -rf ../repository ../cache""",
            folder,
            CARGO_TARGET_DIR=str(folder / "cache"),
        )
    finally:
        for path in set(home.glob("git/*/repository-*")) - known:
            shutil.rmtree(path)
    assert re.search(r'source = "git\+file:', (folder / "own" / "Cargo.lock").read_text())
    assert maps_a_molecule(run_once, folder / "installed" / "bin" / "hetrun")
    assert launch(run_once, 3, "line-fit") == 1 and launch(run_once, None, "line-fit") == 1
