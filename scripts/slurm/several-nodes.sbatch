#!/usr/bin/env bash
# sbatch --nodes=2 scripts/slurm/several-nodes.sbatch algo=dapo model=qwen-7b rollout.prompts=256
# The working folder must be on a file system that the nodes share.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64 --mem=0 --time=12:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=USR1@180
set -uo pipefail
# In Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

run_dir=${RUN_DIR:-runs/slurm-$SLURM_JOB_ID}
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))
started=$(mktemp)

srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$head_node:$port" --rdzv-id="$SLURM_JOB_ID" \
  --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout=120 \
  -m grpo_cli train "run.dir=$run_dir" "$@"
code=$?
# torchrun turns 75 into 1, so the status comes from the run's folder, if this attempt wrote it.
if [ "$run_dir/run.json" -nt "$started" ] && grep -qs '"status": "interrupted"' "$run_dir/run.json"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
rm -f "$started"
exit "$code"
