"""The build backend that pip calls (PEP 517).

maturin builds the extension module and the wheel. It cannot put programs beside a module, so this
backend builds the `hetrun` command and the worker, and adds them to maturin's wheel. It also stores
the folders of the site's MPI in each binary, so that they run without that MPI's module loaded.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from wheels import binaries, set_rpath, unpacked

Settings = Mapping[str, Any] | None

HERE = Path(__file__).resolve().parent
PACKAGE_SOURCE = HERE.parents[1] / "runtime/python/hetrun"


def bash(*arguments: str | Path) -> bytes:
    """Returns the output. A script that fails has said why, so no traceback is added."""
    done = subprocess.run(["bash", *arguments], stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return done.stdout


def use_tools() -> bool:
    """Checks the compilers and MPI, and sets their variables. False if libclang is missing."""
    entries = bash(HERE / "tools.sh").split(b"\0")
    variables = dict(entry.split(b"=", 1) for entry in entries if entry)
    has_libclang = variables.pop(b"HETRUN_LACKS_LIBCLANG", None) is None
    os.environb.clear()
    os.environb.update(variables)
    return has_libclang


def use_libclang_from_pip() -> None:
    spec = importlib.util.find_spec("clang")
    if spec and spec.origin:
        os.environ["LIBCLANG_PATH"] = str(Path(spec.origin).with_name("native"))
    if not use_tools():
        sys.exit("error: no working libclang was found; load its module, or pip install libclang")


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [] if use_tools() else ["libclang==18.1.1"]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    use_tools()
    return maturin.prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_programs() -> Path:
    """Returns the folder that holds them."""
    if not use_tools():
        use_libclang_from_pip()
    script = 'source "$0"; build "$CARGO_TARGET_DIR" "$MPICC" -p hetrun-cli -p hetrun-capi --bins'
    bash("-ec", script, HERE.parent / "setup.sh")
    return Path(os.environ["CARGO_TARGET_DIR"], "release")


def add_programs(built: Path, wheel: Path, package_source: Path | None = None) -> None:
    """In an editable install, the package is `package_source` and not a folder of the wheel."""
    with unpacked(wheel) as root:
        package = package_source or root / "hetrun"
        [info] = root.glob("*.dist-info")
        scripts = info.with_suffix(".data") / "scripts"
        scripts.mkdir(parents=True)
        shutil.copy(built / "hetrun", scripts)
        # The module starts these as its workers. It cannot know where pip puts the scripts.
        for name in ["hetrun", "hetrun-worker"]:
            (package / name).unlink(missing_ok=True)
            shutil.copy(built / name, package)
        if folders := os.environ["HETRUN_LIBRARY_FOLDERS"]:
            for binary in [*binaries(package), scripts / "hetrun"]:
                set_rpath(binary, folders.split(":"))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    built = build_programs()
    name = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    add_programs(built, Path(wheel_directory, name))
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    built = build_programs()
    name = maturin.build_editable(wheel_directory, config_settings, metadata_directory)
    add_programs(built, Path(wheel_directory, name), PACKAGE_SOURCE)
    return name


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """Packs every file that git tracks. maturin would leave out the crates of the programs."""
    files = subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]
    with tempfile.TemporaryDirectory() as folder:
        info = Path(folder, prepare_metadata_for_build_wheel(folder, config_settings))
        name = f"{info.stem}.tar.gz"
        with tarfile.open(Path(sdist_directory, name), "w:gz") as archive:
            archive.add(info / "METADATA", f"{info.stem}/PKG-INFO")
            for file in files:
                archive.add(file, f"{info.stem}/{file}")
    return name
