"""The sandbox, tried with harmless programs on files and loopback listeners that the tests set up."""

import errno
import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from grpo_cli.system.sandbox import bubblewrap
from grpo_cli.system.sandbox.running import Sandbox, SandboxError, run
from support import processes
from support.agents import call, observations

BOX = Sandbox(seconds=60)
OPEN = Sandbox(seconds=60, isolation="none")


def test_a_program_reads_its_input_and_has_a_folder_of_its_own():
    outcome = run(BOX, "import numpy; open('f', 'x').write('a'); print(input() + open('f').read())", "é")
    assert (outcome.code, outcome.stdout) == (0, "éa\n")
    assert run(BOX, "import os; print(os.listdir())").stdout == "[]\n"


def test_its_folder_is_empty_though_the_environment_lies_in_the_temporary_one(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as environment:
        monkeypatch.setattr(bubblewrap, "_readable_paths", partial(list, [*bubblewrap._readable_paths(), environment]))
        program = f"import os; print(os.listdir(), os.path.isdir({environment!r}))"
        assert run(BOX, program).stdout == "[] True\n"


def test_it_sees_no_file_variable_or_process_of_the_trainers(tmp_path, monkeypatch):
    monkeypatch.setenv("A_KEY", "decoy")
    (decoy := tmp_path / "decoy").write_text("decoy")
    for path in decoy, Path(__file__), Path(f"/proc/{psutil.Process().pid}/cmdline"):
        reading = f"open({str(path)!r}).read()"
        assert run(OPEN, reading).code == 0 and "FileNotFoundError" in run(BOX, reading).stderr
    assert "decoy" not in run(BOX, "import os; print(os.environ)").stdout
    for folder in "sys.prefix + '/lib'", "'/program'", "'/'":
        assert run(BOX, f"import os, sys; print(os.access({folder}, os.W_OK))").stdout == "False\n"


@pytest.mark.parametrize(
    "family, kind, address",
    [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_DGRAM, "listener"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, ""),
    ],
    ids=["tcp", "udp", "unix", "abstract"],
)
def test_it_reaches_no_listener_that_it_would_reach_unprotected(family, kind, address):
    with socket.socket(family, kind) as listener:
        listener.bind(str(Path(address).absolute()) if address == "listener" else address)
        is_stream = kind == socket.SOCK_STREAM and not listener.listen()
        program = f"import socket; s = socket.socket({family}, {kind}); s.connect({listener.getsockname()!r})"
        run(BOX, f"{program}; s.send(b'inside')")
        assert run(OPEN, f"{program}; s.send(b'outside')").code == 0
        with listener.accept()[0] if is_stream else listener as heard:
            assert heard.recv(99) == b"outside"


def test_time_memory_processes_and_output_are_limited():
    assert run(Sandbox(seconds=0.2), "import time; time.sleep(600)").code is None
    assert run(BOX, "bytearray(200 << 20)").code == 0
    assert "MemoryError" in run(Sandbox(seconds=60, memory_mib=128), "bytearray(200 << 20)").stderr
    forking = "import os, time\nfor n in range(9):\n    if os.fork() == 0: time.sleep(600)\n    print(n, flush=True)"
    limited = run(Sandbox(seconds=60, processes=4), forking)
    assert "BlockingIOError" in limited.stderr and 2 <= len(limited.stdout.split()) <= 4
    assert run(BOX, forking).code == 0
    flood = run(Sandbox(seconds=60, output_mib=1), "print('a' * (2 << 20))")
    assert flood.code and len(flood.stdout) == 1 << 20
    assert "No space left" in run(BOX, "for n in range(20): open(str(n), 'wb').write(bytes(4 << 20))").stderr


def test_no_process_outlasts_its_program(tmp_path):
    sleeper = f"[sys.executable, '-c', 'import time; time.sleep(600)', {str(tmp_path)!r}]"
    assert run(BOX, f"import subprocess, sys; subprocess.Popen({sleeper}, start_new_session=True)").code == 0
    processes.wait_until(
        lambda: not any(str(tmp_path) in (each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])),
        seconds=30,
    )


def test_the_python_tool_gives_what_a_program_prints_or_why_it_failed(play):
    programs = "print(6 * 7)", "6 * 7", "print(1); 1 / 0"
    rows = play([[call("python", code=code), "42"] for code in programs], "tools=python", "sandbox.seconds=60")
    expected = "42", "(The program printed nothing. Use print.)", "1\nZeroDivisionError: division by zero"
    assert [(observations(row)[0], row["tool_errors"]) for row in rows] == list(zip(expected, (0, 0, 1), strict=True))


def test_without_a_working_sandbox_a_run_is_refused_unless_it_opts_out_by_name(train, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    train("tools=python", "--dry-run").refused("apt-get install bubblewrap", "sandbox.isolation=none")
    Path("bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    Path("bwrap").chmod(0o755)
    train("tools=python", "--dry-run").refused("No permissions", "user namespaces", "sandbox.isolation=none")
    with pytest.raises(SandboxError):
        run(BOX, "")
    train("tools=python", "sandbox.isolation=none", "--dry-run").ok()


BURNING = "import time\nwhile time.process_time() < 0.4:\n    pass\nprint(42)"


def test_a_program_is_not_failed_for_waiting_for_a_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with ThreadPoolExecutor(6) as threads:
            outcomes = list(threads.map(lambda _: run(Sandbox(seconds=0.8), BURNING), range(6)))
    finally:
        os.sched_setaffinity(0, cores)
    assert [each.stdout for each in outcomes] == ["42\n"] * 6
    assert run(Sandbox(seconds=0.2), BURNING).code is None


def test_a_full_disk_is_the_machines_fault(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(SandboxError, match="No space"):
        run(Sandbox(), "print(42)")


@pytest.mark.parametrize("isolation", ["bubblewrap", "none"])
def test_nothing_of_a_program_stays_when_its_owner_is_killed(isolation, tmp_path):
    script = f"""
from grpo_cli.system.sandbox.running import *
with started(Sandbox(isolation={isolation!r}), {{MAIN: "while True: pass"}}):
    print(flush=True)
    time.sleep(600)
"""
    (folder := tmp_path / "temporary").mkdir()
    with processes.started([sys.executable, "-c", script], "log", env=os.environ | {"TMPDIR": str(folder)}) as owner:
        owner.stdout.readline()
        family = processes.family(owner)
        assert len(family) > 1 and any(folder.iterdir())
        owner.kill()
        owner.wait()
        processes.wait_until(lambda: all(map(processes.is_gone, family)) and not any(folder.iterdir()), seconds=20)
