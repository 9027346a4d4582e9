#!/usr/bin/env bash
# Installs grpo into .venv, with vLLM where there is an NVIDIA GPU, and runs the quickstart. Arguments are passed on.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

make_environment "$ROOT/.venv"
if nvidia-smi --list-gpus >/dev/null 2>&1; then
  uv pip install --constraint "$ROOT/constraints.txt" --editable "${ROOT}[vllm]"
else
  uv pip install --constraint "$ROOT/constraints.txt" --constraint "$ROOT/constraints-cpu.txt" --editable "$ROOT"
fi
grpo train recipe=quickstart "$@"
echo "To use grpo in this shell: source $ROOT/.venv/bin/activate" >&2
