"""The doctor's list of the checks that need torch, what a check finds, and the process that runs them.

They run apart from the doctor itself, since a broken driver or kernel may crash or hang its process.
"""

import contextlib
import inspect
import json
import os
import pkgutil
import traceback
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal

from grpo_cli.errors import RunError
from grpo_cli.messages import first_line
from grpo_cli.reporting.console import start_logging
from grpo_cli.system.packages import missing_package
from grpo_cli.system.worker import serve

Status = Literal["ok", "warning", "failed", "skipped"]
REPORT_IT = "Report it with the output of `grpo doctor --full --json`."
_MODEL = ("torch", "transformers", "peft")
_VLLM = (*_MODEL, "vllm")
_COLD_SECONDS = 900  # for a check that imports from a slow disk, compiles with empty caches, and captures graphs


@dataclass(frozen=True)
class Finding:
    status: Status
    summary: str
    advice: str | None = None  # what to do about a failure or a warning
    figures: dict[str, Any] = field(default_factory=dict)


def judged(is_ok: bool, summary: str, advice: str, figures: dict[str, Any]) -> Finding:
    return Finding("ok", summary, None, figures) if is_ok else Finding("failed", summary, advice, figures)


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # as module:name; it may take the Fixture
    seconds: int  # its time limit
    packages: tuple[str, ...] = _MODEL
    after: str | None = "cuda"  # a check that must not have failed
    own_process: bool = False  # whether it starts a new one, on a card that holds nothing of the earlier checks


CUDA = Check("cuda", "grpo_cli.doctor.device:check_cuda", 180, ("torch",), after=None)
FULL = (
    Check("limits", "grpo_cli.doctor.device:check_limits", 180),
    Check("attention_sdpa", "grpo_cli.doctor.trainer:check_sdpa", 120),
    Check("attention_varlen", "grpo_cli.doctor.trainer:check_varlen", 90),
    Check("update", "grpo_cli.doctor.trainer:check_update", 90),
    Check("update_memory", "grpo_cli.doctor.trainer:check_update_memory", 90),
    Check("sampling", "grpo_cli.doctor.samplers:check_embedded", 90),
    Check("learning", "grpo_cli.doctor.trainer:check_learning", 90),
    Check("vllm", "grpo_cli.doctor.samplers:check_vllm_start", _COLD_SECONDS, _VLLM, own_process=True),
    Check("vllm_swaps", "grpo_cli.doctor.samplers:check_vllm_swaps", 150, _VLLM, "vllm"),
    Check("vllm_sampling", "grpo_cli.doctor.samplers:check_vllm_speed", 150, _VLLM, "vllm"),
    Check("vllm_memory", "grpo_cli.doctor.samplers:check_vllm_memory", 150, _VLLM, "vllm"),
    Check("vllm_sleep", "grpo_cli.doctor.samplers:check_vllm_sleep", 150, _VLLM, "vllm"),
    Check("compile", "grpo_cli.doctor.trainer:check_compile", _COLD_SECONDS, own_process=True),
    Check(
        "vllm_shared_base", "grpo_cli.doctor.samplers:check_shared_base", _COLD_SECONDS, _VLLM, "vllm", own_process=True
    ),
)
ON_RANKS = (
    Check("nccl", "grpo_cli.doctor.several_ranks:check_all_reduce", 100, own_process=True),
    Check("ranks", "grpo_cli.doctor.several_ranks:check_training_on_ranks", 150, after="nccl"),
)


def _answer_all(connection: Connection) -> None:
    """Calls each function that the runner names, and replies with its finding."""
    fixtures: list[Any] = []

    def fixture(options: dict[str, Any]) -> Any:
        from grpo_cli.doctor.fixture import Fixture

        if not fixtures:
            fixtures.append(Fixture(**options))
        return fixtures[0]

    start_logging(is_main=True)
    with contextlib.suppress(EOFError):
        while True:
            (number, (function, options)), raised = connection.recv(), None
            try:
                check = pkgutil.resolve_name(function)
                finding = check(fixture(options)) if inspect.signature(check).parameters else check()
            except Exception as error:
                finding, raised = _from_error(error), traceback.format_exc()
            # As JSON, since a figure's type may be torch's, which the runner does not import.
            connection.send((number, json.dumps(asdict(finding) | {"traceback": raised}, default=str)))
    for each in fixtures:
        each.close()


def _from_error(error: Exception) -> Finding:
    if package := missing_package(error):
        return Finding("skipped", f"It needs {package}, which is not installed.")
    summary = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
    if "out of memory" in summary.lower():
        return Finding("failed", summary, "See in nvidia-smi whether another process holds the card's memory.")
    return Finding("failed", summary, f"Mend any earlier failure or warning first. If there is none: {REPORT_IT}")


if __name__ == "__main__":
    serve(_answer_all)
    os._exit(0)  # the exit handlers of torch and vLLM take seconds
