import importlib
import sys

import pytest

from support.harness import BUILDS
from support.python import package_path


@pytest.fixture(scope="module")
def hetrun():
    """The package inside the test's own process, on two CPU threads at most."""
    sys.path.insert(0, str(package_path(BUILDS[0].folder)))
    package = importlib.import_module("hetrun")
    sys.path.pop(0)
    with package.Runtime(devices="cpu"):
        yield package
