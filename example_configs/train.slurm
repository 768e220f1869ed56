#!/bin/bash
# sbatch --nodes N example_configs/train.slurm CONFIG [--key value ...]
#SBATCH --job-name=shardtune
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
# Five minutes before the limit, the run finishes its step, saves and exits. Submit it again to resume.
#SBATCH --signal=USR1@300
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
  --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 280 \
  -m finetune.train "$@"
