"""Runs this program again: on several ranks, or once for each job of a sweep."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from grpo_cli.cli.outcome import RESULTS_FOLDER, Result, failure
from grpo_cli.errors import Interrupted, RunError
from grpo_cli.system.signals import STOP_SIGNALS, die_with_parent

log = logging.getLogger(__name__)


def on_ranks(arguments: list[str], count: int) -> Result:
    """torchrun runs in this process, where it forwards the signals."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from grpo_cli.system.ranks import torchrun_options

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    options = torchrun_options(count)
    ending: BaseException | None = None
    with tempfile.TemporaryDirectory(prefix="grpo-") as scratch:
        os.environ[RESULTS_FOLDER] = scratch
        try:
            torchrun.run(torchrun.parse_args([*options, f"--log-dir={scratch}", "-m", "grpo_cli", *arguments]))
        except SignalException as error:
            _wait_for_ranks()
            ending = Interrupted(f"stopped by {error.sigval.name}")
        except ChildFailedError as error:
            rank, first = error.get_first_failure()
            ending = RunError(f"Rank {rank} died with code {first.exitcode}. Run the same command to resume.")
        finally:
            del os.environ[RESULTS_FOLDER]
        files = sorted(Path(scratch).glob("*.json"), key=lambda file: int(file.stem))
        reports = [json.loads(file.read_text()) for file in files]
    if ending is None:
        return reports[0]["result"]
    if isinstance(ending, Interrupted):
        saved: Result = next((each["result"] for each in reports if each["result"].get("status") == "interrupted"), {})
        return saved | failure(ending)
    return _cause(reports, count) or failure(ending)


def _cause(reports: list[dict[str, Any]], count: int) -> Result | None:
    """The result of the rank that ended the job. The others saw its note, a broken connection or torchrun's SIGTERM."""
    from grpo_cli.system.ranks import is_broken_connection

    errors = [report for report in reports if "error" in report["result"]]
    for report in sorted(errors, key=lambda report: (report["is_effect"], "traceback" in report["result"])):
        result = report["result"]
        if result["status"] != "interrupted" and not ("traceback" in result and is_broken_connection(result["error"])):
            return result
    if len(reports) < count:
        return None  # a rank died without a word
    return next((report["result"] for report in errors if report["result"]["status"] == "interrupted"), None)


def _wait_for_ranks() -> None:
    """Repeated signals make torchrun stop waiting, while rank 0 may still be saving."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def in_turn(jobs: dict[str, list[str]], root: Path) -> Result:
    """A job that fails does not stop the others. A signal stops them all, and the same command resumes."""
    results = []
    for number, (name, arguments) in enumerate(jobs.items()):
        log.info("Job %d of 0 to %d: %s", number, len(jobs) - 1, name)
        command = [sys.executable, "-m", "grpo_cli", *arguments, "--json"]
        stop = None
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=die_with_parent) as process:
            try:
                output, _ = process.communicate()
            except Interrupted as signalled:
                stop = signalled
                process.send_signal(signal.SIGTERM)
                output, _ = process.communicate()
        died = RunError(f"It died with code {process.returncode}.")
        results.append({"name": name} | (json.loads(output) if output.strip() else failure(died)))
        if stop or process.returncode == Interrupted.exit_code:
            log.info("To resume the sweep, run the same command with run.dir=%s", root)
            stop = stop or Interrupted(f"job {name} was stopped")
            stop.progress = {"run_dir": str(root), "new_steps": sum(job.get("new_steps", 0) for job in results)}
            raise stop
    result: Result = {"status": "finished", "run_dir": str(root), "jobs": results}
    if failed := [job for job in results if "error" in job]:
        names = " ".join(job["name"] for job in failed)
        code = min(job["exit_code"] for job in failed)
        result |= {"status": "failed", "error": f"{len(failed)} of {len(jobs)} jobs failed: {names}", "exit_code": code}
    return result
