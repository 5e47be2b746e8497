import os
import shutil

import pytest

from support.harness import require
from support.install import compilers, shell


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
