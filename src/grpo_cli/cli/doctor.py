"""`grpo doctor`: picks the checks, and prints each as it ends."""

import os
import sys
import textwrap

from grpo_cli.cli import outcome
from grpo_cli.doctor import checks
from grpo_cli.doctor.runner import CheckResult, run_checks
from grpo_cli.errors import UsageError
from grpo_cli.messages import printable

_INDENT = " " * 27


def respond(full: bool, nproc: int, seconds: int | None, as_json: bool) -> int:
    """The checks are the result, so they go to stdout. With --json they are progress, on stderr."""
    sys.stdout.flush()
    with open(os.dup(2 if as_json else 1), "w", errors="backslashreplace") as output:

        def work() -> outcome.Result:
            if nproc > 1 and not full:
                raise UsageError("--nproc checks NCCL, which is one of the longer checks. Add --full.")
            longer = [*checks.FULL, *checks.ON_RANKS] if nproc > 1 else checks.FULL if full else []
            return run_checks(
                longer, nproc, show=lambda check: print(_line(check), file=output, flush=True), seconds=seconds
            )

        return outcome.respond("doctor", work, as_json)


def _line(check: CheckResult) -> str:
    text = "\n".join(filter(None, [check["summary"], check["advice"]]))
    return f"{check['status']:<9}{check['name']:<18}{textwrap.indent(printable(text), _INDENT).lstrip()}"
