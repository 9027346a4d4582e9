#!/usr/bin/env bash
# sbatch scripts/slurm/one-gpu.sbatch algo=dapo model=qwen-0.5b
#SBATCH --gpus=1 --cpus-per-task=8 --mem=48G --time=4:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=USR1@120
set -uo pipefail
# In Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# The run's folder is runs/slurm-JOB_ID, which a requeued job finds again.
srun grpo train "$@"
code=$?
if [ "$code" -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$code"
