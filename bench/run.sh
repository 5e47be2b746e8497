#!/usr/bin/env bash
# Builds hetrun and its peers, and runs the benchmarks that are named, or all. See bench/README.md.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../scripts/setup.sh"

need_build_tools
need_python_packages numpy scikit-learn huggingface_hub 'tokenizers>=0.23,<1'
# These are a download of several gigabytes.
if [[ $# = 0 || $* = *gpt2-score* || $* = *gpt2-train* ]]; then need_python_packages torch transformers accelerate; fi
if [[ $# = 0 || $* = *torch-* ]]; then need_torch; fi
if [[ $# = 0 || $* = *peers* ]]; then
    need_python_packages mpi4py distributed
    pkg-config --list-all 2>/dev/null | grep '^starpu-' >/dev/null || apt_install pkg-config libstarpu-dev || true
fi
if [[ $# = 0 || $* = *kernel-forms* || $* = *python-sums* ]]; then
    # KeOps compiles each formula into a Python module.
    want g++ g++ --version
    need_python_packages pykeops numba
    want python3-dev python -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
fi
if [[ $# = 0 || $* = *kernel-cutoff* ]]; then
    want make make --version
    want libgsl-dev gsl-config --version
    # Corrfunc builds itself for this CPU, so a wheel from another machine would not do.
    need_python_packages --no-cache-dir --no-binary Corrfunc scipy Corrfunc
fi
if [[ $# = 0 || $* = *python-map* ]]; then need_python_packages mpi4py cloudpickle; fi
if [[ $# = 0 || $* = *gpu-start* ]]; then
    need_nvrtc
    export LD_LIBRARY_PATH=$HETRUN_TEST_NVRTC_13${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
if [[ $# = 0 || $* = *map* ]]; then want parallel parallel --version; fi
build "$ROOT/target" "${MPICC:-mpicc}" --workspace
# On one node, Open MPI would look for fabrics for 0.2 s at each start.
export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1}
python "$ROOT/bench/main.py" "$@"
