#!/bin/sh
# For scripts/wheel.sh, cargo compiles hetrun's own crates through this script. A linker in cargo's
# settings would do the same, but cargo would then compile all dependencies again.
exec "$@" -C "linker=${0%/*}/zigcc.sh"
