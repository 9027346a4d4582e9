#!/usr/bin/env bash
# Installs grpo into .venv, with vLLM where there is an NVIDIA GPU, and runs the quickstart. Arguments are passed on.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

make_environment "$ROOT/.venv"
if nvidia-smi --list-gpus >/dev/null 2>&1; then
  package="${ROOT}[vllm]" torch=cuda
else
  package=$ROOT torch=cpu
fi
# From the root, since uv splits the path of a constraints file at spaces.
(cd "$ROOT" && uv pip install --constraint constraints.txt --constraint "constraints-$torch.txt" --editable "$package")
grpo train recipe=quickstart "$@"
echo "To use grpo in this shell: source $ROOT/.venv/bin/activate" >&2
