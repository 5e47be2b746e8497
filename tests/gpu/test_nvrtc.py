"""NVIDIA's own compiler accepts every kernel for each architecture, and spills no registers."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.harness import ROOT
from support.reference import random_atoms, write_pqr
from support.seismic import cross_spread, stacked_line


def coulomb(folder):
    return ["coulomb", write_pqr(folder / "in.pqr", random_atoms(3)), "--spacing", "20"]


def kernel(name, *options):
    def arguments(folder):
        (folder / "rows.csv").write_text("1,2,3,4\n")
        tables = ["--input", "rows.csv", "--targets", "rows.csv", "-o", "out.npy"]
        return ["kernel", ROOT / "examples" / "kernels" / name, *tables, *options]

    return arguments


def kirchhoff(folder, survey):
    grid = ["--counts=2,2,200", "--velocity=2000"]
    return ["kirchhoff", survey.noisy().write(folder / "in.sgy"), *grid]


def kmeans(folder, width, k):
    np.save(folder / "in.npy", np.random.default_rng(0).random((k, width), np.float32))
    return ["kmeans", "in.npy", "-k", str(k), "-o", "out.npy", "--iterations=0"]


def gpt2(folder):
    """One layer with heads as wide as the published models', since those set the registers."""
    sizes = {
        "n_embd": 64,
        "n_head": 1,
        "n_layer": 1,
        "n_inner": 1,
        "n_positions": 2,
        "vocab_size": 1,
    }
    (folder / "config.json").write_text(json.dumps(sizes))
    shapes = {"wte.weight": (1, 64), "wpe.weight": (2, 64)}
    maps = {
        "attn.c_attn": (64, 192),
        "attn.c_proj": (64, 64),
        "mlp.c_fc": (64, 1),
        "mlp.c_proj": (1, 64),
    }
    maps = {f"h.0.{name}": shape for name, shape in (maps | {"ln_1": (64,), "ln_2": (64,)}).items()}
    for name, shape in (maps | {"ln_f": (64,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    save_file(
        {name: np.zeros(shape, "f4") for name, shape in shapes.items()},
        folder / "model.safetensors",
    )
    for name, text in {"vocab.json": '{"a": 0}', "merges.txt": "", "text": "aa"}.items():
        (folder / name).write_text(text)
    return ["gpt2", "score", "--model=.", "--text=text", "--context=2"]


# Each makes the arguments of a tiny job.
APPS = {
    "coulomb": coulomb,
    "debye": kernel("debye.c", "--outputs=2", "--param=Q_STEP=0.1"),
    "pair-distances": kernel("pair_distances.c", "--outputs=2", "--param=BIN_WIDTH=1.0"),
    "potential": kernel("potential.c", "--precision=f32"),
    "coulomb-reproducible": lambda folder: [*coulomb(folder), "--reproducible"],
    # No class is tiny, so the CPU takes most of it.
    "ep": lambda _: ["ep", "--class=S", "--schedule=static", "--weights=999,1"],
    "gpt2": gpt2,
    "kirchhoff": lambda folder: kirchhoff(folder, stacked_line(3)),
    "kirchhoff-reproducible": lambda folder: [
        *kirchhoff(folder, cross_spread(3)),
        "--reproducible",
    ],
    "kmeans": lambda folder: kmeans(folder, 32, 64),
    "kmeans-reproducible": lambda folder: [*kmeans(folder, 70, 64), "--reproducible"],
}


@pytest.mark.parametrize("major,capability", [(12, 70), (12, 80), (12, 90), (13, 80), (13, 90)])
@pytest.mark.parametrize("app", APPS)
def test_a_kernel_compiles_without_spills(run_once, stand_in_with, app, major, capability):
    settings = {"STAND_IN_CAPABILITY": str(capability), "HETRUN_COMPILER_LOG": "1"}
    arguments = [
        *APPS[app](run_once.folder),
        "--devices",
        "cpu:1,cuda:0" if app == "ep" else "cuda:0",
    ]
    log = run_once(*arguments, env={**stand_in_with(major), **settings}).stderr
    assert f"NVRTC {major}." in log and f"for 'sm_{capability}'" in log
    spills = re.findall(r"(\d+) bytes spill", log)
    assert spills and set(spills) == {"0"}, log
