"""What clusters do differently: their scheduler, their file systems and their containers.

scripts/slurm_check.py runs the Slurm scripts under a real Slurm, which needs root. Here they get a stand-in for srun.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from grpo_cli.engines.vllm_params import serve_command
from grpo_cli.errors import UsageError
from grpo_cli.runs import lock
from grpo_cli.system.files import keep_compiled_kernels_local
from support.processes import TESTS, started, wait_until

ROOT = TESTS.parent
STOPPED_BETWEEN_TWO_PASSES = """
import asyncio, signal
from grpo_cli.cli.app import main
from grpo_cli.engines.embedded.engine import EmbeddedEngine

step, close = EmbeddedEngine._step, EmbeddedEngine.close

def signalling(engine):
    step(engine)
    if engine.version == 2:
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGUSR1)

def failing(engine, failed):
    close(engine, failed)
    print("closed")
    raise OSError("what is closed after a stop may fail")

EmbeddedEngine._step, EmbeddedEngine.close = signalling, failing
main()
"""


@pytest.mark.parametrize(
    ("script", "job"), [("one-gpu.sbatch", "41"), ("sweep.sbatch", "40_0"), ("several-nodes.sbatch", "41")]
)
def test_a_job_is_requeued_only_if_it_was_stopped_after_a_new_step(script, job, tmp_path):
    Path("srun").write_text('#!/bin/sh\necho "$@" > started; cat result')
    Path("scontrol").write_text('#!/bin/sh\n[ "$1" = show ] || echo "$@" >> requeued')
    for name in "srun", "scontrol":
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "41", "SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "0", "SLURM_NNODES": "2"}
    slurm |= {"SLURM_JOB_NODELIST": "node[1-2]", "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def is_requeued_after(result):
        Path("result").write_text(json.dumps(result))
        Path("requeued").write_text("")
        subprocess.run(["bash", ROOT / "scripts/slurm" / script, "run.dir=mine"], env=os.environ | slurm, check=True)
        return {"": False, f"requeue {job}\n": True}[Path("requeued").read_text()]

    stopped = {"status": "interrupted", "error": "stopped by SIGUSR1", "exit_code": 75}
    assert is_requeued_after(stopped | {"run_dir": "mine", "steps": 12, "new_steps": 10})
    assert not is_requeued_after(stopped | {"run_dir": "mine", "steps": 12, "new_steps": 0})
    assert not is_requeued_after(stopped) and not is_requeued_after({"status": "finished", "new_steps": 3})
    started = Path("started").read_text()
    assert "--ntasks=" in started and "--json" in started and started.count("run.dir") == 1
    assert ("--kill-on-bad-exit=0" in started) == ("torchrun" in started)


def test_a_stopped_training_says_how_many_steps_it_has_added(tiny):
    command = (
        sys.executable,
        "-c",
        STOPPED_BETWEEN_TWO_PASSES,
        "train",
        "--config",
        tiny,
        "train.steps=5",
        "run.dir=run",
    )
    for new_steps in 2, 0:
        done = subprocess.run([*command, "--json"], capture_output=True)
        assert b"closed" in done.stderr
        assert done.returncode == 75 and re.search(rb'"status": "interrupted".*"new_steps"', done.stdout)
        result = json.loads(done.stdout)
        assert (result["run_dir"], result["steps"], result["new_steps"]) == (str(Path("run").absolute()), 2, new_steps)


@pytest.mark.parametrize(
    ("number", "on_folders"), [(errno.EINVAL, True), (errno.EBADF, True), (errno.EIO, True), (errno.EINVAL, False)]
)
def test_only_a_folder_that_cannot_be_synced_is_no_fault(number, on_folders, train, monkeypatch):
    def fsync(descriptor):
        is_checkpoints = "checkpoints" in os.readlink(f"/proc/self/fd/{descriptor}")
        if is_checkpoints and stat.S_ISDIR(os.fstat(descriptor).st_mode) == on_folders:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    ran, is_harmless = train("run.dir=run"), on_folders and number != errno.EIO
    assert (ran.code == 0) == Path("run/checkpoints/step-2").exists() == is_harmless
    assert "disk space" not in ran.err


OTHER_NODE = """
import fcntl, socket, sys
from pathlib import Path

socket.gethostname = lambda: "node7"
fcntl.flock = lambda *_: None  # as under Lustre's localflock, where it binds only that node
from grpo_cli.cli.outcome import respond
from grpo_cli.runs import lock

def write():
    with lock.locked(Path("run")):
        Path("has begun").touch()
        sys.stdin.read()
        Path("has saved").touch()
    return {}

lock.BEAT_SECONDS = 0.3
respond("train", write, as_json=True)
"""


@pytest.fixture
def other_node(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    command, variables = [sys.executable, "-c", OTHER_NODE], os.environ | {"SLURM_JOB_ID": "41"}
    with started(command, "log", env=variables, stdin=subprocess.PIPE) as writer:
        wait_until(Path("has begun").exists, writer)
        yield writer


def test_a_writer_on_another_node_is_noticed_without_the_kernels_lock_until_it_dies(other_node, train):
    for dry in [], ["--dry-run"]:
        train("run.dir=run", *dry).refused("Another run is writing", "(node7, process", "Slurm job 41)")
    other_node.kill()
    train("run.dir=run").ok()
    assert not Path("run/.owner").exists()


@pytest.mark.parametrize("successor_has_ended", [False, True])
def test_a_writer_that_was_replaced_while_it_stood_still_ends_without_saving(successor_has_ended, other_node):
    other_node.send_signal(signal.SIGSTOP)
    with contextlib.ExitStack() as successor:
        successor.enter_context(lock.locked(Path("run")))
        if successor_has_ended:
            successor.close()
        other_node.send_signal(signal.SIGCONT)
        assert other_node.wait(30) == 1 and "has taken run over" in Path("log").read_text()
        assert not Path("has saved").exists() and Path("run/.owner").exists() != successor_has_ended


def test_a_dry_run_takes_nothing_from_a_writer_that_stands_still(other_node, train):
    other_node.send_signal(signal.SIGSTOP)
    train("run.dir=run", "--dry-run").ok()
    other_node.send_signal(signal.SIGCONT)
    time.sleep(1)
    other_node.communicate(timeout=30)
    assert Path("has saved").exists()


def test_a_writer_on_this_node_is_noticed_though_its_lock_file_was_deleted(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    with lock.locked(Path("run")):
        Path("run/.lock").unlink()
        with pytest.raises(UsageError, match="Another run is writing"), lock.locked(Path("run")):
            pass


def test_what_a_crashed_node_leaves_is_waited_out(monkeypatch):
    """A lock that is freed late, and a name that never reached the disk."""
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    Path("run").mkdir()
    Path("run/.owner").touch()
    late = Path("run/.lock").open("w")  # noqa: SIM115
    fcntl.flock(late, fcntl.LOCK_EX)
    threading.Timer(0.5, late.close).start()
    with lock.locked(Path("run")):
        assert late.closed


def test_compiled_kernels_stay_on_the_node_unless_the_user_has_placed_them(monkeypatch, tmp_path):
    def placed():
        monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": "mine"})
        keep_compiled_kernels_local()
        assert os.environ["TRITON_CACHE_DIR"] == "mine"
        [root] = {Path(os.environ[name]).parent for name in ("VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")}
        assert root.parent == tmp_path and stat.S_IMODE(root.stat().st_mode) == 0o700
        return root

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = placed()
    assert placed() == usual
    usual.chmod(0o777)  # anyone could have put code there
    assert placed() != usual


def test_the_image_names_no_cache_that_would_beat_the_hosts():
    variables = re.findall(r"(\w+)=", " ".join(re.findall(r"(?m)^ENV .*", (ROOT / "Dockerfile").read_text())))
    assert set(variables) == {"PATH", "HOME", "PYTHONUNBUFFERED"}


def test_a_suggested_server_listens_only_at_its_address_and_beyond_loopback_needs_a_key():
    assert serve_command("m", "http://localhost:81", "KEY") == "vllm serve m --host localhost --port 81"
    command = serve_command("my model", "http://node1:81", "KEY").replace("vllm", "env echo")
    assert subprocess.run(["sh", "-c", command], env={}, capture_output=True).returncode
    said = subprocess.run(["sh", "-c", command], env={"KEY": "k", "PATH": os.defpath}, capture_output=True, text=True)
    assert said.stdout == "serve my model --host 0.0.0.0 --port 81\n"


def test_of_two_writers_that_start_at_once_without_the_kernels_lock_one_is_refused(monkeypatch):
    monkeypatch.setattr(lock, "_wait_until_free", lambda *_: False)  # both have found the folder free
    with lock.locked(Path("run")), pytest.raises(UsageError, match="Another run"), lock.locked(Path("run")):
        pass
