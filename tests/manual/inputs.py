"""The files that a reader brings to a page, and that nobody could type: a protein, a survey.

Each function fills the page's folder. `request.getfixturevalue` gives it the tests' fixtures.
"""

import shutil

import numpy as np
from segyio import TraceField

from support import llama
from support.harness import ROOT
from support.seismic import Survey, on_x

INPUTS = {}


def for_pages(*names):
    def register(make):
        for name in names:
            INPUTS.setdefault(name, []).append(make)
        return make

    return register


@for_pages("kernel.md", "torch-finetune.md")
def examples(folder, request):
    """The folder `examples`, as a checkout or an installation has it."""
    shutil.copytree(ROOT / "examples", folder / "examples")


@for_pages("kirchhoff.md")
def streamer(folder, request):
    """A marine line whose headers have sources and offsets, but no receivers."""
    shot, channel = (index.ravel() for index in np.indices((20, 24)))
    sources, offsets = 1000 + 40.0 * shot, 100 + 20 * channel
    fields = {TraceField.GroupX: 0, TraceField.offset: offsets, TraceField.FieldRecord: shot + 1}
    survey = Survey(on_x(sources), on_x(sources - offsets)).reflecting(0.4)
    survey.write(folder / "streamer.sgy", fields=fields)


@for_pages("gpt2.md", "offload.md")
def language_model(folder, request):
    """A small model with random weights stands in for distilgpt2, which would take minutes."""
    tiny = request.getfixturevalue("tiny")
    tiny.other_model(folder / "distilgpt2", width=64, heads=4, positions=128, layers=6)
    shutil.copy(ROOT / "LICENSE", folder / "book.txt")


@for_pages("torch-finetune.md", "torch-offload.md")
def chat_model(folder, request):
    """A tiny Llama stands in for SmolLM2. transformers takes a folder of that name first."""
    llama.write_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
