#!/usr/bin/env bash
# sbatch --array=0-5 scripts/slurm/sweep.sbatch algo=grpo,dapo seed=0,1,2
#SBATCH --gpus=1 --cpus-per-task=8 --mem=48G --time=4:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=USR1@120
set -uo pipefail
# In Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# Each job's folder is under runs/slurm-ARRAY_JOB_ID, so `grpo report` on that folder compares them all.
srun grpo train -m --index "$SLURM_ARRAY_TASK_ID" "$@"
code=$?
if [ "$code" -eq 75 ]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; fi
exit "$code"
