#!/bin/sh
# On the machine without internet: sh DIR/check.sh [--nproc N]
# Runs `grpo doctor --full` and a short training of a random model, with the machine's own torch, transformers and PEFT.
# It installs nothing: the wheels are unpacked into DIR/site. PYTHON names the interpreter, and OUT the results' folder.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
results=${OUT:-$here/results}

version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if [ "$version" != "$(cat "$here/python-version")" ]; then
  echo "error: the wheels are for Python $(cat "$here/python-version"), and $python is $version." >&2
  echo "Name another with PYTHON, or gather them again with: gather.sh DIR $version" >&2
  exit 2
fi
for wheel in "$here"/wheels/*.whl; do
  "$python" -m zipfile --extract "$wheel" "$here/site"
done
export PYTHONPATH="$here/site${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$results"

code=0
"$python" -m grpo_cli doctor --full --json "$@" >"$results/doctor.json" || code=$?
# Random weights get no sum right, so the reward is one that they can earn.
cat >"$scratch/reward.py" <<'END'
def even_ids(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
END
"$python" -m grpo_cli.doctor.random_model "$scratch/model"
"$python" -m grpo_cli train algo=dapo sampler=transformers data=arithmetic "model.name=$scratch/model" \
  "reward=$scratch/reward.py:even_ids" reward.correct=null rollout.prompts=8 rollout.max_new_tokens=32 \
  train.steps=3 eval.every=0 logger.report=false "run.dir=$scratch/run" --json "$@" >"$results/training.json" || code=$?
if [ -f "$scratch/run/metrics.jsonl" ]; then cp "$scratch/run/metrics.jsonl" "$results"; fi
echo "The results are in $results" >&2
exit "$code"
