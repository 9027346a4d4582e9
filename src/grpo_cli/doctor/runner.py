"""Runs the doctor's checks in turn, each within its time limit, and reports each as it ends."""

import importlib.util
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from grpo_cli.doctor import checks, machine
from grpo_cli.doctor.checks import REPORT_IT, Finding
from grpo_cli.system import nvidia
from grpo_cli.system.concurrency import Background
from grpo_cli.system.worker import Worker, WorkerLost

CheckResult = dict[str, Any]  # a finding with its name and its seconds, as --json prints it
_LOG_CHARACTERS = 4000
_OUT_OF_TIME = Finding("skipped", "The time that --seconds allows is over.")


def run_checks(
    longer: Sequence[checks.Check] = (),
    nproc: int = 1,
    tiny: bool = False,
    show: Callable[[CheckResult], None] = lambda result: None,
    seconds: float | None = None,
) -> dict[str, Any]:
    """Runs the quick checks and then the `longer` ones. `tiny` takes the CPU's sizes even on a GPU.

    A check fails only at its own time limit. Those that the `seconds` for all of them cut short are skipped.
    """
    started, results = time.monotonic(), dict[str, CheckResult]()
    deadline = started + (seconds or math.inf)
    driver = nvidia.read_driver()
    uses_gpu = driver.has_card and not nvidia.cards_are_hidden()

    def record(name: str, check: Callable[[], CheckResult]) -> None:
        start = time.monotonic()
        results[name] = {"name": name} | check() | {"seconds": round(time.monotonic() - start, 1)}
        show(results[name])

    record("driver", lambda: asdict(machine.check_driver(driver)))
    record("versions", lambda: asdict(machine.check_versions(uses_gpu)))
    record("compiler", lambda: asdict(machine.check_compiler(uses_gpu)))
    record("shared_memory", lambda: asdict(machine.check_shared_memory(uses_gpu)))
    with (
        tempfile.TemporaryDirectory(prefix="grpo-doctor-", ignore_cleanup_errors=True) as scratch,
        Background() as background,
    ):
        runner = _Runner(Path(scratch), tiny, nproc, deadline)
        background.close_at_exit(lambda seconds: runner.close())
        for check in (checks.CUDA, *longer):
            record(check.name, partial(lambda own: background.run(runner.run(own, results)), check))
            if check.name == "vllm_sampling":
                record("faster_sampler", lambda: asdict(faster_sampler(results)))
    summary = {
        "status": "finished",
        "checks": list(results.values()),
        "seconds": round(time.monotonic() - started, 1),
        "machine": machine.describe_machine(driver),
    }
    if failed := [name for name, result in results.items() if result["status"] == "failed"]:
        return summary | {"status": "failed", "error": f"These checks failed: {', '.join(failed)}.", "exit_code": 1}
    return summary


def faster_sampler(results: dict[str, CheckResult]) -> Finding:
    """Names the engine that has sampled the same responses sooner."""
    timed = {"transformers": results.get("sampling", {}), "vllm": results["vllm_sampling"]}
    rates = {name: result.get("figures", {}).get("tokens_per_second") for name, result in timed.items()}
    if not all(rates.values()):
        return Finding("skipped", "It needs the checks sampling and vllm_sampling to pass.")
    slower, faster = sorted(rates, key=lambda name: rates[name])
    ratio = round(rates[faster] / rates[slower], 2)
    summary = f"For a model of this size sampler={faster} is the faster, at {ratio} times the speed of {slower}."
    return Finding("ok", summary, figures={"faster": faster, "ratio": ratio})


class _Runner:
    """Keeps the worker that runs the checks. After an error it starts another, since a CUDA error outlasts its call."""

    def __init__(self, scratch: Path, tiny: bool, nproc: int, deadline: float) -> None:
        self.options, self.deadline = {"scratch": scratch, "tiny": tiny, "nproc": nproc}, deadline
        self.log_file = scratch / "log"
        self.log_file.touch()
        self.worker: Worker | None = None

    async def run(self, check: checks.Check, earlier: dict[str, CheckResult]) -> CheckResult:
        if missing := [package for package in check.packages if importlib.util.find_spec(package) is None]:
            return asdict(Finding("skipped", f"It needs {missing[0]}, which is not installed."))
        before = earlier.get(check.after or "", {})
        if before.get("status") == "failed" or (check.after != "cuda" and before.get("status") == "skipped"):
            return asdict(Finding("skipped", f"It needs the check {check.after} to pass."))
        seconds = min(check.seconds, self.deadline - time.monotonic())
        if seconds < 1:
            return asdict(_OUT_OF_TIME)
        if check.own_process:
            await self.close()
        logged, result = self.log_file.stat().st_size, await self._ask(check, seconds)
        if result.get("traceback"):
            await self.close()
        else:
            result.pop("traceback", None)
        if result["status"] == "failed":
            result["log"] = self.log_file.read_bytes()[logged:].decode(errors="replace")[-_LOG_CHARACTERS:]
        return result

    async def _ask(self, check: checks.Check, seconds: float) -> CheckResult:
        with self.log_file.open("ab") as log:
            self.worker = self.worker or await Worker.start(checks.__name__, _environment(), log.fileno())
        try:
            return json.loads(await self.worker.ask((check.function, self.options), seconds))
        except WorkerLost as lost:
            await self.close()
            if not lost.timed_out:
                advice = f"A code of -9 usually means too little host memory. Otherwise: {REPORT_IT}"
                return asdict(Finding("failed", f"{str(lost).capitalize()}.", advice))
        if seconds < check.seconds:
            return asdict(_OUT_OF_TIME)
        advice = f"Run it again, since a first run compiles kernels and reads cold files. If it recurs: {REPORT_IT}"
        return asdict(Finding("failed", f"It did not end within {seconds:.0f} s.", advice))

    async def close(self) -> None:
        """Lets the worker remove its files if it is idle."""
        if worker := self.worker:
            self.worker = None
            await worker.close(2)


def _environment() -> dict[str, str]:
    """This one, with nothing to be downloaded, and without a place among the ranks of whatever started the doctor."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    return inherited | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
