"""Runs the doctor's checks in turn, each within its time limit, and reports each as it ends."""

import contextlib
import importlib.util
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from grpo_cli.doctor import machine, parts
from grpo_cli.doctor.findings import REPORT_IT, Finding
from grpo_cli.doctor.parts import Check
from grpo_cli.system import nvidia

CheckResult = dict[str, Any]  # a finding with its name and its seconds, as --json prints it
_LOG_CHARACTERS = 4000
_OUT_OF_TIME = Finding("skipped", "The time that --seconds allows is over.")


def run_checks(
    longer: Sequence[Check] = (),
    nproc: int = 1,
    tiny: bool = False,
    show: Callable[[CheckResult], None] = lambda check: None,
    seconds: float | None = None,
) -> dict[str, Any]:
    """Runs the quick checks and then the `longer` ones. `tiny` takes the CPU's sizes even on a GPU.

    A check fails only at its own time limit. Those that the `seconds` for all of them cut short are skipped.
    """
    started, checks = time.monotonic(), dict[str, CheckResult]()
    deadline = started + (seconds or math.inf)
    driver = nvidia.read_driver()
    uses_gpu = driver.has_card and not nvidia.cards_are_hidden()

    def record(name: str, check: Callable[[], CheckResult]) -> None:
        start = time.monotonic()
        checks[name] = {"name": name} | check() | {"seconds": round(time.monotonic() - start, 1)}
        show(checks[name])

    record("driver", lambda: asdict(machine.check_driver(driver)))
    record("versions", lambda: asdict(machine.check_versions(uses_gpu)))
    record("compiler", lambda: asdict(machine.check_compiler(uses_gpu)))
    record("shared_memory", lambda: asdict(machine.check_shared_memory(uses_gpu)))
    with (
        tempfile.TemporaryDirectory(prefix="grpo-doctor-", ignore_cleanup_errors=True) as scratch,
        contextlib.closing(_Runner(Path(scratch), tiny, nproc, deadline)) as runner,
    ):
        for part in (parts.CUDA, *longer):
            record(part.name, partial(runner.check, part, checks))
    result = {
        "status": "finished",
        "checks": list(checks.values()),
        "seconds": round(time.monotonic() - started, 1),
        "machine": machine.describe_machine(driver),
    }
    if failed := [name for name, check in checks.items() if check["status"] == "failed"]:
        return result | {"status": "failed", "error": f"These checks failed: {', '.join(failed)}.", "exit_code": 1}
    return result


class _Runner:
    """Keeps the process that runs the parts. After an error it starts another, since a CUDA error outlasts its call."""

    def __init__(self, scratch: Path, tiny: bool, nproc: int, deadline: float) -> None:
        self.scratch, self.options, self.deadline = scratch, {"tiny": tiny, "nproc": nproc}, deadline
        self.log_file = scratch / "log"
        self.process: subprocess.Popen[str] | None = None

    def check(self, part: Check, earlier: dict[str, CheckResult]) -> CheckResult:
        if missing := [package for package in part.packages if importlib.util.find_spec(package) is None]:
            return asdict(Finding("skipped", f"It needs {missing[0]}, which is not installed."))
        before = earlier.get(part.after or "", {})
        if before.get("status") == "failed" or (part.after != "cuda" and before.get("status") == "skipped"):
            return asdict(Finding("skipped", f"It needs the check {part.after} to pass."))
        seconds = min(part.seconds, self.deadline - time.monotonic())
        if seconds < 1:
            return asdict(_OUT_OF_TIME)
        if part.own_process:
            self.close()
        logged = self.log_file.stat().st_size if self.log_file.exists() else 0
        check = self._ask(part, seconds)
        if check.get("traceback"):
            self.close()
        else:
            check.pop("traceback", None)
        if check["status"] == "failed":
            check["log"] = self.log_file.read_bytes()[logged:].decode(errors="replace")[-_LOG_CHARACTERS:]
        return check

    def _ask(self, part: Check, seconds: float) -> CheckResult:
        process = self.process or self._start()
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # its death shows as an empty reply
            print(part.function, file=process.stdin, flush=True)
        if not select.select([self.replies], [], [], seconds)[0]:
            self.close()
            if seconds < part.seconds:
                return asdict(_OUT_OF_TIME)
            advice = f"Run it again, since a first run compiles kernels and reads cold files. If it recurs: {REPORT_IT}"
            return asdict(Finding("failed", f"It did not end within {seconds:.0f} s.", advice))
        if reply := self.replies.readline():
            return json.loads(reply)
        self.close()
        advice = f"A code of -9 usually means too little host memory. Otherwise: {REPORT_IT}"
        return asdict(Finding("failed", f"Its process died with code {process.returncode}.", advice))

    def _start(self) -> "subprocess.Popen[str]":
        ours, theirs = os.pipe()
        options = json.dumps(self.options | {"replies": theirs})
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", parts.__name__, options, str(self.scratch)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                env=_environment(),
                text=True,
                start_new_session=True,
            )
        os.close(theirs)
        self.replies = os.fdopen(ours)
        return self.process

    def close(self) -> None:
        """Lets the process remove its files if it is idle, and then kills it with all that it started."""
        if self.process is None:
            return
        process, self.process = self.process, None
        # torchrun gives each rank a session of its own, so a signal to the process group would miss them.
        family = psutil.Process(process.pid).children(recursive=True)
        with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
            process.communicate(timeout=2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be killed
            process.wait(timeout=2)
        self.replies.close()


def _environment() -> dict[str, str]:
    """This one, with nothing to be downloaded, and without a place among the ranks of whatever started the doctor."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    return inherited | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
