"""Checks that misbehave, for the doctor's runner."""

import os
import signal
import subprocess
import sys
import time

from grpo_cli.doctor.checks import Finding


def passes():
    return Finding("ok", "Fine.", figures={"pid": os.getpid()})


def raises():
    print("a line of the log", file=sys.stderr)
    raise RuntimeError("an illegal memory access")


def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    with open("child.pid", "w") as file:
        file.write(str(child.pid))
    time.sleep(600)


def lacks_a_package():
    import no_such_package  # noqa: F401
