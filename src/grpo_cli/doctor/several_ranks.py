"""The checks of several ranks: NCCL's all-reduce, and a short training with an engine on each.

Under torchrun, this module is one rank of the all-reduce.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from grpo_cli.doctor.checks import REPORT_IT, Finding, judged
from grpo_cli.doctor.device import best_seconds
from grpo_cli.errors import RunError
from grpo_cli.system import files
from grpo_cli.system.exiting import leave, reporting_with
from grpo_cli.system.ranks import NCCL_ADVICE, join_ranks, torchrun_options
from grpo_cli.system.signals import die_with_parent

if TYPE_CHECKING:  # it imports transformers, which a rank of the all-reduce does not need
    from grpo_cli.doctor.fixture import Fixture

_GRADIENT_NUMBERS = 17_596_416  # of a rank-32 adapter on Qwen2.5-0.5B
_FIRST_CONTACT_SECONDS = 40  # within the check's own limit, so that a hang gets NCCL's advice


def check_all_reduce(fixture: "Fixture") -> Finding:
    count, folder = fixture.nproc, fixture.scratch / "all-reduce"
    if fixture.card and count > torch.cuda.device_count():
        advice = f"Use --nproc {torch.cuda.device_count()} or less."
        return Finding("failed", f"There are {torch.cuda.device_count()} GPUs for {count} ranks.", advice)
    command = [sys.executable, "-m", "torch.distributed.run", *torchrun_options(count), "-m", __name__, str(folder)]
    code = subprocess.run(command).returncode
    results = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    errors = [result["error"] for result in results if "error" in result]
    if code or errors:
        return Finding("failed", errors[0] if errors else f"The ranks died with code {code}.", NCCL_ADVICE)
    slowest = max(results, key=lambda result: result["seconds"])
    summary = (
        f"{slowest['backend']} sums an adapter's gradient over {count} ranks in {1000 * slowest['seconds']:.1f} ms."
    )
    return judged(all(result["is_right"] for result in results), summary, f"The sum is wrong. {NCCL_ADVICE}", slowest)


def check_training_on_ranks(fixture: "Fixture") -> Finding:
    from grpo_cli.doctor.trainer import training_arguments
    from grpo_cli.records import GAP
    from grpo_cli.reporting.health import GAP_WARNING

    engine = "vllm" if fixture.card and importlib.util.find_spec("vllm") else "transformers"
    soon_started = ["sampler.vllm.enforce_eager=true", "sampler.vllm.kv_cache_gib=0.25"] if engine == "vllm" else []
    sampler = f"sampler={engine}", *soon_started
    ranks = f"rollout.prompts={2 * fixture.nproc}", "train.updates=2", f"--nproc={fixture.nproc}"
    command = [
        sys.executable,
        "-m",
        "grpo_cli",
        "train",
        *training_arguments(fixture, "ranks", steps=2),
        *sampler,
        *ranks,
    ]
    done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        error = json.loads(done.stdout)["error"] if done.stdout.strip() else f"It died with code {done.returncode}."
        return Finding("failed", error, f"Train on one GPU here. {REPORT_IT}")
    metrics = files.read_rows(fixture.scratch / "ranks" / "metrics.jsonl")
    gap, norm = max(row[GAP] for row in metrics), min(row["grad_norm"] for row in metrics)
    return judged(
        gap < GAP_WARNING and norm > 0,
        f"{fixture.nproc} ranks train and exit, each sampling with {engine}. The sampler's gap is {gap:.2g}.",
        f"The gap is too wide, or there was no gradient. {REPORT_IT}",
        {"gap": gap, "grad_norm": norm, "engine": engine},
    )


def _time_all_reduce() -> dict[str, Any]:
    with join_ranks(first_contact_seconds=_FIRST_CONTACT_SECONDS) as ranks:
        parameter = torch.nn.Parameter(torch.zeros(_GRADIENT_NUMBERS, device=ranks.device))
        parameter.grad = torch.full_like(parameter, ranks.rank + 1)
        ranks.sum_gradients([parameter])
        is_right = bool((parameter.grad == ranks.size * (ranks.size + 1) / 2).all())
        seconds = best_seconds(lambda: ranks.sum_gradients([parameter]), ranks.device, repeats=3)
        return {"backend": str(dist.get_backend()), "is_right": is_right, "seconds": seconds, "ranks": ranks.size}


def _be_a_rank(result_file: Path) -> int:
    def report(error: BaseException) -> int:
        files.write_json(result_file, {"error": str(error)})
        return 1

    die_with_parent()
    try:
        with reporting_with(report):
            files.write_json(result_file, _time_all_reduce())
    except (RunError, RuntimeError) as error:
        return report(error)
    return 0


if __name__ == "__main__":
    leave(_be_a_rank(Path(sys.argv[1], f"{os.environ['RANK']}.json")))
