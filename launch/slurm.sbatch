#!/usr/bin/env bash
# Runs ebbtide as a Slurm job with one rank for each GPU. Submit it from the checkout:
#
#   sbatch launch/slurm.sbatch compare --model llama-3.1-70b
#   sbatch --nodes=2 launch/slurm.sbatch all-reduce -b 8 -e 1G -f 2
#   sbatch --ntasks-per-node=4 --gpus-per-node=4 launch/slurm.sbatch compare
#
# EBBTIDE          a binary built with `--features mpi` (default: target/release/ebbtide)
# SLURM_MPI_TYPE   the plug-in that suits that MPI (default: pmix; see `srun --mpi=list`)
#
#SBATCH --job-name=ebbtide
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=00:20:00
set -euo pipefail

(($# > 0)) || set -- compare

# Every task sees all its node's GPUs and picks one by local rank. Hiding the others from it
# can stop NCCL from using NVLink.
exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=1 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${EBBTIDE:-target/release/ebbtide}" "$@"
