"""The files that a reader brings to a page, and that nobody could type: a protein, a survey.

Each function fills the page's folder. `request.getfixturevalue` gives it the tests' fixtures.
"""

import shutil

from support.harness import ROOT

INPUTS = {}


def for_pages(*names):
    def register(make):
        for name in names:
            INPUTS.setdefault(name, []).append(make)
        return make

    return register


@for_pages("kernel.md")
def examples(folder, request):
    """The folder `examples`, as a checkout or an installation has it."""
    shutil.copytree(ROOT / "examples", folder / "examples")
