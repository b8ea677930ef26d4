#!/bin/sh
# Runs `banditstream` with the kernels that were compiled when the image was built.
set -eu

# numba reads a cache only from a folder that it can also write to.
if ! { mkdir -p "$NUMBA_CACHE_DIR" && cp -Rf --no-preserve=mode "${0%/*}/../kernels/." "$NUMBA_CACHE_DIR"; }; then
    echo "cannot write to $NUMBA_CACHE_DIR: mount a tmpfs at /tmp, or point NUMBA_CACHE_DIR elsewhere" >&2
    exit 1
fi

# The cache is keyed by CPU, so name a family that this one belongs to. For any other, numba compiles.
if [ -z "${NUMBA_CPU_NAME:-}" ]; then
    case $(ld.so --help 2>/dev/null) in
        *"x86-64-v3 (supported"*) NUMBA_CPU_NAME=x86-64-v3 ;;
        *) NUMBA_CPU_NAME=generic ;;
    esac
    export NUMBA_CPU_NAME NUMBA_CPU_FEATURES=
fi

exec banditstream "$@"
