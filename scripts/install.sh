#!/usr/bin/env bash
# Builds hetrun and its libraries, and installs or packs them. It needs no root.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

USAGE="usage: scripts/install.sh [--prefix DIR] [--archive FILE.tar.gz] [--built DIR]
  --prefix DIR    install into DIR/bin, DIR/lib, DIR/include and DIR/share
  --archive FILE  pack the same files; they work wherever they are unpacked
  --built DIR     take the programs from this cargo release folder, and build nothing
MPICC and MPIFC name the MPI's compilers."

# stage FOLDER: puts every file in its place below FOLDER.
stage() {
    local to=$1 api=$ROOT/runtime/capi version mpi template
    local fortran=${MPIFC:-${mpicc/mpicc/mpifort}}
    version=$("$built/hetrun" --version | cut -d' ' -f2)
    mpi=$(echo '#include <mpi.h>' | "$mpicc" -E -dM -x c - | awk '
        $2 == "MPICH_VERSION" { gsub(/"/, ""); name = "MPICH " $3 }
        $2 ~ /^OMPI_M..OR_VERSION/ { part[$2] = $3; name = "Open MPI " part["OMPI_MAJOR_VERSION"] "." part["OMPI_MINOR_VERSION"] }
        END { print name ? name : "MPI" }')

    # Open MPI's library has had this number since its version 3.
    if [[ $(ldd "$built/hetrun") == *libmpi.so.40* ]]; then [[ $mpi == Open* ]]; else [[ $mpi != Open* ]]; fi ||
        die "$built was built for another MPI than that of $mpicc; set MPICC"

    install -D -t "$to/bin" "$built/hetrun"
    install -D "$built/libhetrun_c.so" "$to/lib/libhetrun.so.0"
    install -D -t "$to/lib/hetrun" "$built/hetrun-worker"
    ln -sf libhetrun.so.0 "$to/lib/libhetrun.so"
    install -m 644 "$built/libhetrun_c.a" "$to/lib/libhetrun.a"
    install -D -m 644 -t "$to/include" "$api/include/hetrun.h" "$api/fortran/hetrun.f90"
    mkdir -p "$to"/lib/{pkgconfig,cmake/hetrun,hetrun} "$to/share/doc/hetrun"
    fill() {
        local names=("${mpicc##*/}" "${fortran##*/}")
        sed -e "s/@VERSION@/$version/; s/@MPI@/$mpi/; s/@MPICC@/${names[0]}/; s/@MPIFC@/${names[1]}/" \
            -e "s/@MPICXX@/${names[0]/mpicc/mpicxx}/" "$api/$1.in" >"$to/lib/$2/$1"
    }
    fill hetrun.pc pkgconfig
    for template in hetrun-config.cmake hetrun-config-version.cmake; do fill $template cmake/hetrun; done
    if (cd "$to/lib/hetrun" && "$fortran" -O2 -fPIC -c ../../include/hetrun.f90) &>"$work/fortran.log"; then
        ar rcs "$to/lib/libhetrun_fortran.a" "$to/lib/hetrun/hetrun.o"
        rm "$to/lib/hetrun/hetrun.o"
        fill hetrun-fortran.pc pkgconfig
    else
        say "the Fortran module is left as source, since $fortran failed: $(head -1 "$work/fortran.log")"
    fi

    keep() { "$built/hetrun" "${@:2}" | install -D -m 644 /dev/stdin "$to/share/$1"; }
    keep man/man1/hetrun.1 man
    keep bash-completion/completions/hetrun completions bash
    keep zsh/site-functions/_hetrun completions zsh
    keep fish/vendor_completions.d/hetrun.fish completions fish
    (cd "$ROOT" && cp -r --parents README.md LICENSE docs bench/README.md examples "$to/share/doc/hetrun")
}

prefix='' archive='' built='' mpicc=${MPICC:-mpicc}
while [ $# -gt 0 ]; do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    --prefix) prefix=${2:-} ;;
    --archive) archive=${2:-} ;;
    --built) built=${2:-} ;;
    -h | --help) echo "$USAGE" && exit ;;
    *) die "unknown option $1"$'\n'"$USAGE" ;;
    esac
    shift 2 || die "$1 needs a value"
done
[ -n "$prefix$archive" ] || die "give --prefix or --archive"$'\n'"$USAGE"
# The shell leaves the tilde in --prefix=~/x alone.
prefix=${prefix/#\~\//$HOME/}
for folder in ${prefix:+"$prefix"} ${archive:+"$(dirname -- "$archive")"}; do
    { mkdir -p -- "$folder" && [ -w "$folder" ]; } || die "cannot write to $folder"
done

if [ -z "$built" ]; then
    need_build_tools
    build "$ROOT/target" "$mpicc" -p hetrun-cli -p hetrun-capi
    built=$ROOT/target/release
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
name=$("$built/hetrun" --version | tr ' ' -)
stage "$work/$name"
if [ -n "$prefix" ]; then
    # New files take the place of the old, so that running jobs keep theirs.
    cp -RP --remove-destination -- "$work/$name"/* "$prefix"
    prefix=$(realpath -- "$prefix")
    say "installed; now: export PATH=$prefix/bin:\$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig"
fi
if [ -n "$archive" ]; then
    tar -c -z -C "$work" --owner=0 --group=0 "$name" >"$archive"
    say "packed $archive"
fi
