#!/usr/bin/env bash
# gather.sh DIR [PYTHON_VERSION [ARCHITECTURE]]
# Gathers grpo, TRL and what they need beyond torch, transformers and PEFT, for a Linux machine without internet.
# The defaults are 3.12 and x86_64. Copy DIR to that machine, and there run: sh DIR/check.sh
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
if [ $# -lt 1 ] || [ "${1#-}" != "$1" ]; then
  echo "usage: $0 DIR [PYTHON_VERSION [ARCHITECTURE]], as in: $0 offline 3.12 x86_64" >&2
  exit 2
fi
target=$1 version=${2:-3.12} architecture=${3:-x86_64}
if [ -n "$(ls -A "$target" 2>/dev/null)" ]; then
  echo "error: $target is not empty. Name a new folder." >&2
  exit 2
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/venv"
pip=("$scratch/venv/bin/python" -m pip --quiet --disable-pip-version-check)

# The ANTLR runtime is published only as source, so its wheel is built here, like ours.
"${pip[@]}" wheel --no-deps --constraint "$root/constraints.txt" --wheel-dir "$scratch/wheels" \
  "$root" antlr4-python3-runtime
download=("${pip[@]}" download --constraint "$root/constraints.txt" --dest "$scratch/wheels" --find-links "$scratch/wheels"
  --only-binary :all: --python-version "$version"
  --platform "manylinux2014_$architecture" --platform "manylinux_2_28_$architecture")
"${download[@]}" anyio chardet filelock hydra-core omegaconf orjson pydantic typer 'math-verify[antlr4-9-3]'
# TRL imports datasets, which imports the rest. Their other needs are those of transformers and PEFT.
"${download[@]}" --no-deps "$(sed -n 's/^TRL = "\(.*\)"/\1/p' "$root/scripts/benchmark/against_trl.py")" \
  datasets dill multiprocess pandas pyarrow python-dateutil six xxhash

for wheel in "$scratch"/wheels/*.whl; do
  "$scratch/venv/bin/python" -m zipfile --extract "$wheel" "$scratch/site-packages"
done
rm -r "$scratch"/site-packages/{pandas/tests,pyarrow/include,pyarrow/tests} "$scratch"/site-packages/pyarrow/*flight*
ln -s site-packages "$scratch/site" # dill, which datasets uses, breaks on packages in a folder of another name
mkdir -p "$target"
tar --create --directory "$scratch" site site-packages | xz --threads=0 >"$target/site.tar.xz" # half of the wheels' size
mkdir "$target/benchmark"
cp "$root"/scripts/benchmark/*.py "$target/benchmark"
cp "$root/scripts/offline/check.sh" "$target"
echo "$version" >"$target/python-version"
echo "Gathered $(du -sh "$target" | cut -f1) in $target. Copy it over, and there run: sh $target/check.sh"
