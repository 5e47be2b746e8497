#!/bin/sh
# Links against an older glibc than the system's, which zig can do.
exec maturin zig cc -- -target "$HETRUN_ZIG_TARGET" -L"$HETRUN_ZIG_LIBRARIES" "$@"
