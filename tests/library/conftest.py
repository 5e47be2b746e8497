import functools
import os
import shutil

import pytest

from support.harness import ROOT, require
from support.install import compilers, shell


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Installs one MPI's build, and then moves it, as unpacking an archive elsewhere would."""

    @functools.cache
    def install(mpi):
        folder = tmp_path_factory.mktemp("installed")
        line = '"$ROOT/scripts/install.sh" --prefix first --built "$BUILT"; mv first prefix'
        shell(line, folder, ROOT=str(ROOT), BUILT=str(mpi.folder), **compilers(mpi))
        return folder / "prefix"

    return install


@pytest.fixture
def build(run, installed):
    """Copies sources to the job's folder, and runs a line that builds them there."""
    prefix = installed(run.mpi)

    def make(line, *sources, needs=()):
        for tool in ["pkg-config", *needs]:
            require(shutil.which(tool), tool)
        for source in sources:
            shutil.copy(source if os.path.isabs(source) else examples / source, run.folder)
        paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "PREFIX": str(prefix)}
        return shell(line, run.folder, **paths, **compilers(run.mpi))

    examples = prefix / "share" / "doc" / "hetrun" / "examples"
    return make
