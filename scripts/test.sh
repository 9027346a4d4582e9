#!/usr/bin/env bash
# Installs the test environment into .venv-test and runs the tests, on the CPU. Arguments go to pytest.
# They run on the torch that GPUs get. TORCH=cpu takes that of the CPU image.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

# The sandbox's tests need bubblewrap, and one of reasoning-gym's dependencies is compiled.
if ! command -v bwrap > /dev/null || ! command -v cc > /dev/null; then
  as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes bubblewrap gcc libc6-dev > /dev/null
fi
make_environment "$ROOT/.venv-test"
# The real vLLM, without its CUDA-only dependencies and with plain-torch kernels in place of its own.
uv pip install --quiet --constraint constraints.txt --overrides "constraints-${TORCH:-cuda}.txt" \
  --excludes tests/support/vllm_on_cpu/excludes.txt --editable ".[vllm,dev,reasoning-gym]" tests/support/vllm_on_cpu
# Triton, for the tests of vLLM's V2 runner. Apart, since vLLM would use its slow interpreter in every other test too.
uv pip install --quiet --target .venv-test/triton --no-deps --constraint constraints-cuda.txt triton
# The transformers that many servers still have, which must read an export alike.
uv pip install --quiet --target .venv-test/transformers-4 --no-deps transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.0
# A real OpenEnv server, whose dependencies rule out vLLM's.
uv venv --quiet --allow-existing .venv-test/openenv
uv pip install --quiet --python .venv-test/openenv --no-deps --requirements tests/support/openenv-requirements.txt
# The tests start many processes. Without cached bytecode, each would compile torch, transformers and vLLM again.
unset PYTHONDONTWRITEBYTECODE
pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
