"""Every example in the manual runs. support/manual.py says how a page marks its blocks."""

import os
import sys
from pathlib import Path

import pytest
from inputs import INPUTS

from support import python, pytorch
from support.harness import BUILDS, ROOT
from support.manual import run_page

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, installed, tmp_path, request):
    prefix, folder = installed(BUILDS[0]), tmp_path / "work"
    folder.mkdir()
    for make in INPUTS.get(page.name, []):
        make(folder, request)
    env, interpreter = python.environment(BUILDS[0]), sys.executable
    if page.name.startswith("torch"):
        env, interpreter = env | pytorch.SETTINGS, pytorch.interpreter()
    env |= {
        "PATH": f"{prefix}/bin:{Path(interpreter).parent}:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "CMAKE_PREFIX_PATH": str(prefix),
    }
    run_page(page, folder, env)
