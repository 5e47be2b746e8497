#!/usr/bin/env bash
# Installs what is missing, and runs the tests: scripts/test.sh [--quick] [PYTEST ARGUMENT]...
#
# The whole-program tests run under the MPI on the PATH, and under Debian's other one if it is
# installed. Those of launching, binding, signals and the library also run under Open MPI 5 and over
# UCX. A test whose tool cannot be installed says so and is skipped, except in CI.
#
# --quick is for use after each edit. It makes an incremental build under target/quick, and runs the
# fast unit tests, the whole-program tests marked `quick` under one MPI, and the import check.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$ROOT"

# Many tests spend their time waiting, so four run at once.
PYTEST=(python -m pytest -n 4 --dist worksteal)

test_quickly() {
    local mpicc=${MPICC:-mpicc} options=(--workspace --lib --test faults --test scenarios) crate
    need_python_packages -r tests/requirements.txt
    want pkg-config pkg-config --version
    need_nvrtc
    need_transformers
    # No quick test needs PyTorch, but one that is there serves the tests that are asked for by name.
    export HETRUN_TEST_TORCH=${HETRUN_TEST_TORCH:-$TOOLS/torch/bin/python}
    # Only hetrun's own crates get other settings, so the release build's dependencies serve as they are.
    for crate in $(cargo tree --locked --workspace --depth 0 --prefix none --format '{p}' | cut -d' ' -f1); do
        options+=(--config "profile.release.package.$crate.incremental=true")
        case $crate in
        # The apps' vector loops and the PTX interpreter are far too slow without the whole optimiser.
        hetrun-kernels | hetrun-cuda-stand-in) ;;
        *) options+=(--config "profile.release.package.$crate.opt-level=1") ;;
        esac
    done
    build "$ROOT/target/quick" "$mpicc" --bins "${options[@]}"
    HETRUN_SIM_SEEDS=${HETRUN_SIM_SEEDS:-0..50} MPICC=$mpicc \
        cargo test --quiet --release --locked --target-dir target/quick "${options[@]}" -- --skip fuzz
    HETRUN_TEST_BUILDS="mpirun target/quick/release" "${PYTEST[@]}" -m 'quick and not mpi_variant' "$@"
    python scripts/check_imports.py
}

need_build_tools
if [ "${1:-}" = --quick ]; then
    test_quickly "${@:2}"
    exit
fi

# APBS writes a log into the current folder, even for its version.
want apbs env -C "$TOOLS" sh -c 'apbs --version 2>&1 | grep APBS'
[ "$(id -u)" != 0 ] || need_scheduler || true
succeeds chromium --version || want chromium-headless-shell chromium-headless-shell --version
want iproute2 ip -V
want procps ps --version
for tool in g++ gfortran cmake make pkg-config git groff; do want ${tool/groff/groff-base} $tool --version; done
want python3-torch /usr/bin/python3 -c 'import torch'
need_python_packages -r tests/requirements.txt
need_nvrtc
need_old_nvrtc
need_nvdisasm
need_transformers
need_open_mpi_5 || true
need_torch &

build "$ROOT/target" "${MPICC:-mpicc}" --workspace
want pocl-opencl-icd sh -c 'target/release/hetrun devices --json | grep opencl:0'
builds="mpirun target/release"
for other in openmpi mpich; do
    if has "mpicc.$other" && [ "$("mpicc.$other" -show)" != "$(cat target/mpi.txt)" ]; then
        build "$ROOT/target/$other" "mpicc.$other" --workspace
        builds+=$'\n'"mpirun.$other target/$other/release"
    fi
done

MPICC=${MPICC:-mpicc} cargo test --release --locked --workspace --target-dir target
need_torch || true
HETRUN_TEST_BUILDS=$builds "${PYTEST[@]}" "$@"
