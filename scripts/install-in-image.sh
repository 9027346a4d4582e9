#!/bin/sh
# The Dockerfile's one layer, for either target: install-in-image.sh cpu|cuda
set -eu
cd "$(dirname "$0")/.."

if [ "$1" = cuda ]; then
  compilers="build-essential python3-dev ninja-build"
  set -- --constraint constraints-cuda.txt ".[vllm]"
else
  compilers=""
  set -- --constraint constraints-cpu.txt .
fi
apt-get update
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
  bubblewrap ca-certificates python3-venv tini $compilers
rm -rf /var/lib/apt/lists/*
python3 -m venv /opt/grpo/venv
/opt/grpo/venv/bin/pip install --no-cache-dir --constraint constraints.txt "$@"
# Open to all, since the image runs under any user id.
install --directory --mode 1777 /workspace /cache
