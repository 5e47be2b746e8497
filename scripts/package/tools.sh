#!/usr/bin/env bash
# Checks the tools of a build that pip has started, and prints the environment for it, as `env -0` does.
# Unlike the other scripts it installs nothing, since pip must leave the system alone.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../setup.sh"
apt_install() { return 1; }

CARGO_TARGET_DIR=$(realpath -m -- "${CARGO_TARGET_DIR:-$ROOT/target}")
export CARGO_TARGET_DIR MPICC=${MPICC:-mpicc}
# It would make cargo link another MPI than that of MPICC.
unset MPI_PKG_CONFIG
TOOLS=$CARGO_TARGET_DIR/tools
mkdir -p "$TOOLS/lib"

has_c_compiler || die "no working C compiler was found; install gcc, or load its module"
has_rust || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
has_rust || die "Rust 1.$RUST_MINOR_MIN or newer is needed to build hetrun; load its module, install it with rustup, or install hetrun's wheel"
has_mpi_compiler || die "$MPICC cannot build an MPI program; load your site's MPI, as in: module load openmpi, or name its C compiler in MPICC"
need_hwloc

# The hwloc that MPI loads comes before any other, since a process can hold only one.
HETRUN_LIBRARY_FOLDERS=$({ mpi_libraries | cut -f2 && readlink -f "$(cc -print-file-name=libhwloc.so)"; } | non_system_folders | paste -sd:)
export HETRUN_LIBRARY_FOLDERS
# pkg-config would give the linker the system's folder, where it may find another libmpi.so first.
[ -z "$HETRUN_LIBRARY_FOLDERS" ] || export HWLOC_NO_PKG_CONFIG=1
has_libclang || export HETRUN_LACKS_LIBCLANG=1
export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1
env -0
