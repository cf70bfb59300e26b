#!/usr/bin/env bash
# Runs ebbtide under mpirun, on one node or many.
#
#   launch/mpirun.sh 8 compare --model llama-3.1-70b
#   HOSTS=node1:8,node2:8 launch/mpirun.sh 16 all-reduce -b 8 -e 1G -f 2
#
# EBBTIDE   a binary built with `--features mpi`, at the same path on every node
#           (default: target/release/ebbtide in this checkout)
# HOSTS     NAME:SLOTS,... (default: this node)
set -euo pipefail

if (($# < 2)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 RANKS COMMAND [ARGUMENT...]" >&2
    exit 2
fi
ranks=$1
shift

binary=${EBBTIDE:-$(dirname "$0")/../target/release/ebbtide}
if ! binary=$(command -v "$binary"); then
    echo "$0: no ebbtide binary; run 'cargo build --release --features mpi', or set EBBTIDE" >&2
    exit 2
fi

# Binding a rank to one core would starve NCCL's proxy thread and the host backend's kernels.
options=(-np "$ranks" --bind-to none)
[[ -z ${HOSTS:-} ]] || options+=(-host "$HOSTS")

# MPICH passes the environment on by itself, and needs neither of the permissions.
if [[ $(mpirun --version 2>&1) == *@(Open MPI|OpenRTE)* ]]; then
    [[ -n ${HOSTS:-} ]] || options+=(--oversubscribe)
    ((EUID != 0)) || options+=(--allow-run-as-root)
    for name in $(compgen -e); do
        case $name in
            EBBTIDE_* | NCCL_* | CUDA_* | FI_* | UCX_* | RUST_LOG) options+=(-x "$name") ;;
            # ebbtide looks for NVIDIA's libraries under each of these.
            LD_LIBRARY_PATH | PATH | PYTHONPATH | VIRTUAL_ENV | CONDA_PREFIX) options+=(-x "$name") ;;
        esac
    done
fi

exec mpirun "${options[@]}" "$(realpath "$binary")" "$@"
