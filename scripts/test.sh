#!/usr/bin/env bash
# Installs what is missing, and runs every test. Any arguments go to pytest.
#
# The whole-program tests run under the MPI on the PATH, and under Debian's other one if it is
# installed. A test whose tool cannot be installed says so and is skipped, except in CI.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$ROOT"

need_build_tools
compgen -G '/etc/OpenCL/vendors/*.icd' >/dev/null || apt_install pocl-opencl-icd || true
has apbs || apt_install apbs || true
[ "$(id -u)" != 0 ] || need_scheduler || true
has chromium-headless-shell || has chromium || apt_install chromium-headless-shell || true
has ip || apt_install iproute2 || true
for tool in g++ gfortran cmake make pkg-config git groff; do has $tool || apt_install ${tool/groff/groff-base} || true; done
/usr/bin/python3 -c 'import torch' 2>/dev/null || apt_install python3-torch || true
need_python_packages -r tests/requirements.txt
need_nvrtc
need_transformers

build "$ROOT/target" "${MPICC:-mpicc}" --workspace
builds="mpirun target/release"
for other in openmpi mpich; do
    if has "mpicc.$other" && [ "$("mpicc.$other" -show)" != "$(cat target/mpi.txt)" ]; then
        build "$ROOT/target/$other" "mpicc.$other" --workspace
        builds+=$'\n'"mpirun.$other target/$other/release"
    fi
done

MPICC=${MPICC:-mpicc} cargo test --release --locked --workspace --target-dir target
# Many tests spend their time waiting, so two run at once.
HETRUN_TEST_BUILDS=$builds python -m pytest -n 2 "$@"
