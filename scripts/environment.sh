# shellcheck shell=bash
# Sourced by the other scripts. make_environment DIR creates and activates a virtual environment with uv in it.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

make_environment() {
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: grpo needs Python 3.11 or newer. Name one, as in PYTHON=python3.12." >&2
    exit 2
  fi
  if [ -n "${PYTHON:-}" ] && [ -x "$1/bin/python" ] && [ "$("$1/bin/python" -V)" != "$("$python" -V)" ]; then
    echo "error: $1 has $("$1/bin/python" -V), not $("$python" -V). Remove that folder, or leave PYTHON unset." >&2
    exit 2
  fi
  [ -x "$1/bin/pip" ] || "$python" -m venv "$1"
  export VIRTUAL_ENV=$1 PATH=$1/bin:$PATH
  # uv reads none of pip's settings, so a site's certificates, index and wheel folder are passed on.
  export UV_SYSTEM_CERTS=1
  if [ -n "${PIP_FIND_LINKS:-}" ]; then export UV_FIND_LINKS=$PIP_FIND_LINKS; fi
  if [ -n "${PIP_INDEX_URL:-}" ]; then export UV_DEFAULT_INDEX=$PIP_INDEX_URL; fi
  pip install --quiet --disable-pip-version-check --constraint "$ROOT/constraints.txt" uv
}
