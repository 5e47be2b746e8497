#!/usr/bin/env bash
# Proves and times hetrun on a GPU machine that has no Rust, no MPI and no network.
#
#     scripts/gpu-check.sh pack [FILE]            here: builds, and packs all into one file
#     scripts/gpu-check.sh run [FILE [PART]...]   there: runs it, as `sh FILE [PART]...` does
#
# docs/gpus.md says what it checks.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

BYTES_MAX=50000000

# copy_libraries FOLDER PROGRAM...: all that the programs load, but for the C library.
copy_libraries() {
    local library
    ldd "${@:2}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|util|resolv)\.so/ { print $3 }' | sort -u |
        while read -r library; do install -D -t "$1" "$library"; done
}

pack() {
    local file=$1 mpicc=${MPICC:-mpicc.mpich} hydra program
    need_build_tools
    # Unlike Open MPI, MPICH works from any folder.
    has "$mpicc" || apt_install mpich libmpich-dev || mpicc=mpicc
    hydra=$(command -v mpiexec.hydra) || die "the pack needs MPICH; load its module"
    has patchelf || apt_install patchelf || die "patchelf was not found"
    has xz || apt_install xz-utils || die "xz was not found"
    need_nvrtc
    build "$ROOT/target/mpich" "$mpicc" --workspace

    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    local all=$work/all outer=$work/outer
    install -D -s -t "$all/bin" "$ROOT"/target/mpich/release/{hetrun,hetrun-gpu-check}
    install -t "$all/bin" "$hydra" "$(command -v hydra_pmi_proxy)"
    install -D -t "$outer/bin" "$(command -v xz)"
    for folder in "$all" "$outer"; do
        copy_libraries "$folder/lib" "$folder"/bin/*
        # In place of LD_LIBRARY_PATH, which would force these libraries on the machine's own programs.
        for program in "$folder"/bin/*; do patchelf --force-rpath --set-rpath "\$ORIGIN/../lib" "$program"; done
    done
    # The machine may be unable to look up its own name. Over TCP, MPICH may hang at its end.
    cat >"$all/bin/mpirun" <<'END'
#!/bin/sh
export UCX_TLS=sm,self
exec "${0%/*}/mpiexec.hydra" -launcher fork -localhost 127.0.0.1 "$@"
END
    chmod +x "$all/bin/mpirun"
    # The Python package, for the machine's own PyTorch.
    need_python_packages --no-compile --target "$all/python" 'cloudpickle>=3'
    tar -c -C "$ROOT/runtime/python" --exclude __pycache__ --exclude 'hetrun/hetrun*' --exclude '*.so' hetrun | tar -x -C "$all/python"
    local module=$all/python/hetrun/_native.abi3.so
    install -s "$ROOT/target/mpich/release/libhetrun_python.so" "$module"
    copy_libraries "$all/lib" "$module"
    patchelf --force-rpath --set-rpath "\$ORIGIN/../../lib" "$module"
    install -D -t "$all/cuda/lib64" "$HETRUN_TEST_NVRTC_12"/libnvrtc{,-builtins}.so.12*
    copy_libraries "$all/lib" "$all"/cuda/lib64/*
    tar -c -C "$all" . | xz --x86 --lzma2=preset=5,dict=32MiB -T0 >"$outer/all.tar.xz"

    cat - >"$file" <<'END'
#!/bin/sh
# hetrun's GPU check. It needs the driver, the C library, tail, tar, mktemp and rm.
set -e
pack=$(mktemp -d)
trap 'rm -rf "$pack"' EXIT
tail -n +11 "$0" | tar -x -C "$pack"
"$pack/bin/xz" -d <"$pack/all.tar.xz" | tar -x -C "$pack"
# The machine's own NVRTC comes first, if it is on the library path or in CUDA_HOME.
CUDA_PATH=$pack/cuda PYTHONPATH=$pack/python${PYTHONPATH:+:$PYTHONPATH} "$pack/bin/hetrun-gpu-check" "$@"
exit
END
    tar -c -C "$outer" --owner=0 --group=0 . >>"$file"
    local bytes
    bytes=$(stat -c %s -- "$file")
    [ "$bytes" -lt $BYTES_MAX ] || die "$file has $bytes bytes, and should have under $BYTES_MAX"
    say "packed $file, $((bytes / 1000000)) MB; on the GPU machine: sh $(basename -- "$file")"
}

file=${2:-$ROOT/target/hetrun-gpu-check.run}
case ${1:-} in
pack) pack "$file" ;;
run)
    [ -f "$file" ] || die "there is no $file; make it with: scripts/gpu-check.sh pack"
    exec sh "$file" "${@:3}"
    ;;
*) die "usage: scripts/gpu-check.sh pack [FILE] | run [FILE [PART]...]" ;;
esac
