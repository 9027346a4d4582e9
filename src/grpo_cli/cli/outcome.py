"""Runs a command and reports how it ended: text or one JSON object on stdout, and the exit code."""

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from grpo_cli.cli import views
from grpo_cli.errors import Interrupted, PeerFailed, RunError, UsageError
from grpo_cli.messages import printable
from grpo_cli.redaction import scrubbed_message
from grpo_cli.reporting.console import start_logging
from grpo_cli.system import exiting, files, signals
from grpo_cli.system.packages import how_to_install, missing_package

log = logging.getLogger(__name__)

Result = dict[str, Any]  # what --json prints
# Where `--nproc` asks its ranks to leave their results, since torchrun loses their exit codes.
RESULTS_FOLDER = "GRPO_RANK_RESULTS"


def failure(error: BaseException) -> Result:
    if isinstance(error, Interrupted):
        return {"status": "interrupted", "error": str(error), "exit_code": error.exit_code} | error.progress
    if package := missing_package(error):
        error = UsageError(
            f"This needs the package {package}, which is not installed.\n"
            f"`grpo doctor` lists what is missing. {how_to_install()}"
        )
    if isinstance(error, RunError):
        return {"status": "failed", "error": str(error).strip(), "exit_code": error.exit_code}
    if files.is_out_of_space(error):
        message = f"The disk is full ({error}). Free some space, and run the same command to resume."
        return {"status": "failed", "error": message, "exit_code": 1}
    details = "".join(traceback.format_exception(error))
    return {"status": "failed", "error": f"{type(error).__name__}: {error}", "exit_code": 1, "traceback": details}


def respond(command: str, work: Callable[[], Result], as_json: bool) -> int:
    start_logging(_is_main())
    if RESULTS_FOLDER in os.environ:
        signals.die_with_parent()
    redirection = contextlib.ExitStack()

    def report_error(error: BaseException) -> int:
        redirection.close()
        is_effect = isinstance(error, PeerFailed)
        if is_effect and not _is_main() and RESULTS_FOLDER not in os.environ:
            return RunError.exit_code  # rank 0 and the rank that failed say it
        return _report(command, failure(error), as_json, is_effect)

    try:
        with signals.interruptible(), exiting.reporting_with(report_error), redirection:
            redirection.enter_context(_stdout_to_stderr())
            result = work()
    except (Exception, Interrupted) as error:
        return report_error(error)
    return _report(command, result, as_json)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _report(command: str, result: Result, as_json: bool, is_effect: bool = False) -> int:
    """Gives the result to the user, or to the launcher. `is_effect` marks a failure that another rank caused."""
    is_main = _is_main()
    result |= {name: scrubbed_message(result[name]) for name in ("error", "traceback") if name in result}
    if results_folder := os.environ.get(RESULTS_FOLDER):
        report = {"result": result, "is_effect": is_effect}
        files.write_json(Path(results_folder, f"{os.environ['RANK']}.json"), report)
        return result.get("exit_code", 0)
    if "error" in result:
        level = logging.WARNING if result["status"] == "interrupted" else logging.ERROR
        log.log(level, "%s", result.pop("traceback", result["error"]))
    text = ""
    if is_main:
        text = files.json_line(result).rstrip() if as_json else printable(views.render(command, result))
    encoding = sys.stdout.encoding or "utf-8"
    try:
        if text:
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:  # the terminal has gone, or the pipe's reader
        log.error("The result could not be written to stdout: %s.", error.strerror)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail again as it exits
        return result.get("exit_code", 1)
    return result.get("exit_code", 0)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the descriptor too: vLLM, gloo and users' code print, and stdout is for the result alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
