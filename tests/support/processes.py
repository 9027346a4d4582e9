"""The command line in other processes."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

GRPO = [sys.executable, "-m", "grpo_cli"]
TESTS = Path(__file__).parents[1]

# Forked from a server that has done the slow imports, so that a test can afford many short lives.
FORKS = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = "grpo_cli.cli.app", "grpo_cli.cli.dispatch", "grpo_cli.commands.train", "peft.tuners.lora.bnb"
FORKS.set_forkserver_preload([*_SLOW_IMPORTS, "transformers.models.qwen2.modeling_qwen2", __name__])


def _child(arguments, folder, hook, nth, delay, number):
    import pkgutil

    from grpo_cli.cli.app import run
    from grpo_cli.rollout import lockstep

    os.chdir(folder)
    lockstep.PATIENCE_SECONDS = 300  # or on a busy machine an episode could be left behind, and round differently
    if hook:
        owner_name, name = hook.rsplit(".", 1)
        owner, calls = pkgutil.resolve_name(owner_name), iter(range(1, 10**9))
        original = getattr(owner, name)

        def signalling(*args, **kwargs):
            if next(calls) == nth:
                if delay:
                    threading.Timer(delay, os.kill, (os.getpid(), number)).start()
                else:
                    os.kill(os.getpid(), number)
            return original(*args, **kwargs)

        setattr(owner, name, signalling)
    sys.exit(run(arguments))


def run_forked(arguments, hook=None, nth=1, delay=0.0, number=signal.SIGKILL):
    """The exit code. The process signals itself `delay` seconds into the nth call of the function `hook`."""
    process = FORKS.Process(target=_child, args=([*map(str, arguments)], os.getcwd(), hook, nth, delay, number))
    process.start()
    process.join(300)
    return process.exitcode


def run(command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done


@contextlib.contextmanager
def started(command, log, **options):
    """Stdout is a pipe. Whatever still runs at the end of the block is killed."""
    with Path(log).open("w") as file:
        options = {"stdout": subprocess.PIPE, "stderr": file, "text": True} | options
        process = subprocess.Popen([*map(str, command)], **options)
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in family(process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.communicate()


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.05)


def steps_done(run_dir):
    metrics = Path(run_dir, "metrics.jsonl")
    return metrics.read_text().count("\n") if metrics.exists() else 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
