#!/bin/bash
# Slurm with pyxis. Set IMAGE to REGISTRY#NAME:TAG, or to the path of a .sqsh file from
# `enroot import`. A name with no registry would be looked up on Docker Hub.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
set -eu
IMAGE='registry.example.com#team/bitproof:cuda'

mkdir -p results # every node mounts it, so submit from a shared file system
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# After a failing verdict, the leading node must not be killed before it has written the reports.
srun --kill-on-bad-exit=0 --container-image="$IMAGE" --container-mounts="$PWD/results:/results" \
  bitproof check all-gather --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-endpoint "$leader:29400" --rdzv-id "$SLURM_JOB_ID"
