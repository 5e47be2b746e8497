"""Runs the benchmarks. Exits with 1 if a target is missed."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import balance
import campaign
import cutoff
import ep
import forms
import gpt2
import gpu_start
import kirchhoff
import kmeans
import library
import overhead
import plan
import python_map
import python_sums
import race
import recovery
import release
import scale
import seeding
import speed
import terms
import torch_checkpoint
import torch_offload
import uneven
import user_kernel
import warm_start
from common import ROOT, WORK, Bench
from map import run as run_map
from map import run_million

BENCHMARKS: dict[str, Callable[[Bench], None]] = {
    "speed": speed.run,
    "kernel": user_kernel.run,
    "kernel-terms": terms.run,
    "kernel-forms": forms.run,
    "kernel-cutoff": cutoff.run,
    "library": library.run,
    "python-sums": python_sums.run,
    "python-map": python_map.run,
    "release": release.run,
    **race.PARTS,
    "ep": ep.run,
    "balance": balance.run,
    "uneven": uneven.run,
    "uneven-long": uneven.run_long,
    "overhead": overhead.run,
    "recovery": recovery.run,
    "checkpoints": recovery.run_checkpoints,
    "map": run_map,
    "map-million": run_million,
    "kirchhoff": kirchhoff.run,
    "kmeans": kmeans.run,
    "kmeans-balance": kmeans.run_balance,
    "kmeans-seeding": seeding.run,
    "gpt2-score": gpt2.run_score,
    "gpt2-train": gpt2.run_train,
    "gpt2-cold": gpt2.run_cold,
    "torch-score": torch_offload.run_score,
    "torch-train": torch_offload.run_train,
    "torch-save": torch_checkpoint.run,
    "gpu-start": gpu_start.run,
    "plan": plan.run,
    "plan-gpt2": plan.run_gpt2,
    "warm-start": warm_start.run,
    "history": warm_start.run_history,
    "campaign": campaign.run,
    "scaling": campaign.run_scaling,
    "scale": scale.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join([*BENCHMARKS, "peers"]))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--molecule", type=Path, default=ROOT.parent / "shared/data/pqr/achbp.pqr")
    parser.add_argument(
        "--release", default="0aa748b", help="the commit that `release` runs beside"
    )
    arguments = parser.parse_args()
    if "peers" in arguments.names:
        arguments.names = [*race.PARTS, *(name for name in arguments.names if name != "peers")]
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    self_contained = {*race.PARTS, "map", "map-million", "kernel-forms", "kernel-cutoff"}
    self_contained |= {name for name in BENCHMARKS if name.startswith(("python", "torch"))}
    needs_molecule = set(arguments.names or BENCHMARKS) - self_contained
    if needs_molecule and not arguments.molecule.exists():
        parser.error(f"{arguments.molecule} is absent; give APBS's achbp.pqr with --molecule")
    # No run starts warm from another, unless its benchmark names a history.
    os.environ["HETRUN_HISTORY"] = ""
    WORK.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.molecule.resolve(), arguments.repeats, arguments.release)
    for name in arguments.names or BENCHMARKS:
        print(name, flush=True)
        BENCHMARKS[name](bench)
    if bench.missed:
        raise SystemExit(f"missed: {'; '.join(bench.missed)}")


if __name__ == "__main__":
    main()
