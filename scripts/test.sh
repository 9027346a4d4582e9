#!/usr/bin/env bash
# Installs the test environment into .venv-test and runs the tests, on the CPU. Arguments go to pytest.
# They run on the torch that GPUs get. TORCH=cpu takes that of the CPU image.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

make_environment "$ROOT/.venv-test"
# The real vLLM, without its CUDA-only dependencies and with plain-torch kernels in place of its own.
uv pip install --quiet --constraint constraints.txt --overrides "constraints-${TORCH:-cuda}.txt" \
  --excludes tests/support/vllm_on_cpu/excludes.txt --editable ".[vllm,dev]" tests/support/vllm_on_cpu
# The tests start many processes. Without cached bytecode, each would compile torch, transformers and vLLM again.
unset PYTHONDONTWRITEBYTECODE
pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
