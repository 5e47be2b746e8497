# shellcheck shell=bash
# Sourced by the other scripts: installs what is missing, and builds.
#
# With root or passwordless sudo on Debian it uses apt. Otherwise it uses the MPI on the PATH, and
# puts whatever else it must fetch under target/tools.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=$ROOT/target/tools
RUST_MINOR_MIN=89

say() { echo "==> $*" >&2; }

die() {
    echo "error: $*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

# Fails without a word where apt is out of reach.
apt_install() {
    local as_root=()
    has apt-get || return 1
    if [ "$(id -u)" != 0 ]; then
        sudo -n true 2>/dev/null || return 1
        as_root=(sudo)
    fi
    say "installing $*"
    if [ -z "${APT_IS_UPDATED:-}" ]; then
        "${as_root[@]}" apt-get update -qq >&2 || true
        APT_IS_UPDATED=1
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

has_rust() {
    has cargo && [ "$(rustc --version 2>/dev/null | cut -d. -f2)" -ge "$RUST_MINOR_MIN" ] 2>/dev/null
}

need_rust() {
    has_rust || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    # Debian's plain rustc is too old, but it keeps a current one for building browsers.
    has_rust || apt_install rustc-web cargo-web ca-certificates || true
    hash -r
    if ! has_rust && { has rustup || apt_install rustup; }; then
        rustup toolchain install --profile minimal stable && export RUSTUP_TOOLCHAIN=stable
    fi
    has_rust || die "Rust 1.$RUST_MINOR_MIN or newer is needed; load its module, or install it with rustup"
}

need_mpi() {
    # An installed MPI that lacks only its headers should not be displaced by another.
    local packages=(openmpi-bin libopenmpi-dev)
    if has mpirun.mpich && ! has mpirun.openmpi; then packages=(mpich libmpich-dev); fi
    if ! has mpirun || ! echo '#include <mpi.h>' | "${MPICC:-mpicc}" -E -x c - &>/dev/null; then
        apt_install "${packages[@]}" ||
            die "no mpicc and mpirun were found; load your site's MPI, as in: module load openmpi"
    fi
}

# The hwloc library that MPI's launcher, MPI itself or the system has.
find_hwloc() {
    local mpi_libraries
    mpi_libraries=$(dirname "$(readlink -f "$(command -v mpirun)")")/../lib
    {
        ldd "$(command -v mpirun)" "$mpi_libraries"/libmpi.so || true
        PATH=$PATH:/sbin ldconfig -p || true
    } 2>/dev/null | awk '$1 ~ /^libhwloc\.so\.15/ && !found++ { for (i = 2; i <= NF; i++) if ($i ~ /^\//) print $i }'
}

need_hwloc() {
    export LIBRARY_PATH=${LIBRARY_PATH:+$LIBRARY_PATH:}$TOOLS/lib
    echo 'int main(void) { return 0; }' | cc -x c - -lhwloc -o "$TOOLS/probe" 2>/dev/null && return
    apt_install libhwloc-dev && return
    # No header is needed, only a name for the linker.
    local library
    library=$(find_hwloc)
    [ -n "$library" ] || die "hwloc 2 was not found; load its module, as in: module load hwloc"
    ln -sf "$library" "$TOOLS/lib/libhwloc.so"
}

has_libclang() {
    [ -n "${LIBCLANG_PATH:-}" ] || has llvm-config ||
        compgen -G '/usr/lib/llvm-*/lib/libclang*.so*' >/dev/null ||
        compgen -G '/usr/lib64/libclang.so*' >/dev/null
}

# The bindings to MPI are generated from its header at build time.
need_libclang() {
    local wheel=$TOOLS/libclang
    if [ ! -d "$wheel" ]; then
        has_libclang || apt_install libclang-dev || {
            say "installing libclang under $TOOLS"
            need_python
            python -m pip install --quiet --target "$wheel" libclang==18.1.1 >&2
        }
    fi
    if [ -d "$wheel" ]; then
        export LIBCLANG_PATH=$wheel/clang/native
        # The wheel lacks the compiler's own headers, such as stddef.h.
        BINDGEN_EXTRA_CLANG_ARGS=-I$(cc -print-file-name=include)
        export BINDGEN_EXTRA_CLANG_ARGS
    fi
}

# Puts a private Python environment first on the PATH.
need_python() {
    local venv=$TOOLS/venv
    if ! "$venv/bin/python" -m pip --version &>/dev/null; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv || true
        python3 -m venv --clear "$venv" >&2 ||
            die "Python 3.10 or newer with venv is needed; load its module"
    fi
    PATH=$venv/bin:$PATH
}

need_python_packages() {
    need_python
    python -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# NVIDIA's own compiler packages, versions 12 and 13, which need no GPU.
need_nvrtc() {
    local folder=$TOOLS/nvrtc
    export HETRUN_TEST_NVRTC_12=${HETRUN_TEST_NVRTC_12:-$folder/nvidia/cuda_nvrtc/lib}
    export HETRUN_TEST_NVRTC_13=${HETRUN_TEST_NVRTC_13:-$folder/nvidia/cu13/lib}
    if [ ! -d "$HETRUN_TEST_NVRTC_12" ] || [ ! -d "$HETRUN_TEST_NVRTC_13" ]; then
        need_python_packages --target "$folder" nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-nvrtc==13.5.79
    fi
}

# The reference for gpt2: a transformers that runs on Debian's PyTorch, which is a small download.
need_transformers() {
    export HETRUN_TEST_TRANSFORMERS=${HETRUN_TEST_TRANSFORMERS:-$TOOLS/transformers}
    local version
    if [ ! -d "$HETRUN_TEST_TRANSFORMERS" ] && /usr/bin/python3 -c 'import torch' 2>/dev/null; then
        version=$(/usr/bin/python3 -c 'import platform; print(platform.python_version())')
        need_python_packages --target "$HETRUN_TEST_TRANSFORMERS" --python-version "$version" \
            --only-binary :all: --no-warn-conflicts transformers==4.36.2 'numpy<1.25' || true
    fi
}

# Slurm with its PBS front end, for scripts/scheduler.sh.
need_scheduler() {
    PATH=$PATH:/usr/sbin
    # On a machine with PBS itself, this qsub could hide the real one.
    if has qmgr; then return 1; fi
    { has slurmctld && has slurmd && has munged && has qsub && has ip; } ||
        apt_install slurmctld slurmd slurm-client slurm-wlm-torque munge iproute2
}

need_build_tools() {
    mkdir -p "$TOOLS/lib"
    has cc || apt_install gcc libc6-dev || die "no C compiler was found"
    need_rust
    need_mpi
    need_hwloc
    need_libclang
}

# build FOLDER MPICC [CARGO OPTION]...
build() {
    local folder=$1 mpicc=$2 mpi
    shift 2
    # A folder for a second MPI starts with all that the first has built.
    if [ ! -d "$folder" ] && [ -f "$ROOT/target/mpi.txt" ]; then
        mkdir -p "$folder/release"
        cp -a "$ROOT"/target/release/{.fingerprint,build,deps} "$folder/release"
        cp "$ROOT/target/mpi.txt" "$folder"
    fi
    # Cargo does not notice that another MPI has been loaded.
    mpi=$("$mpicc" -show 2>/dev/null || command -v "$mpicc")
    if [ -f "$folder/mpi.txt" ] && [ "$(cat "$folder/mpi.txt")" != "$mpi" ]; then
        cargo clean --quiet --manifest-path "$ROOT/Cargo.toml" --release --target-dir "$folder" -p mpi-sys
    fi
    MPICC=$mpicc cargo build --manifest-path "$ROOT/Cargo.toml" --release --locked --target-dir "$folder" "$@"
    echo "$mpi" >"$folder/mpi.txt"
}

# Open MPI refuses to run as root, as containers do, unless it is told twice.
if [ "$(id -u)" = 0 ]; then
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi
# It also looks for ssh on one node, and stops if there is none.
if ! has ssh; then
    export OMPI_MCA_plm_rsh_agent=${OMPI_MCA_plm_rsh_agent:-false}
fi
