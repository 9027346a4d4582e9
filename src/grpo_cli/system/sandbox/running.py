"""Starts a program in the sandbox, and reports how it ended."""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import psutil
from annotated_types import Gt

from grpo_cli.errors import UsageError
from grpo_cli.messages import manual
from grpo_cli.settings import MAY_CHANGE, Section
from grpo_cli.system.sandbox import bubblewrap

MAIN = "main.py"
_MIB = 2**20
_SCRATCH_BYTES = 64 * _MIB
_PROBE_SECONDS, _LOOK_SECONDS = 30, 0.05
# None of the trainer's variables, which hold its keys. A fixed hash seed makes a program that prints a set repeatable.
_VARIABLES = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}
_VARIABLES |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
_JANITOR = 'exec 3<&0; (trap "" HUP INT TERM USR1; read -r _ <&3; rm -rf -- "$1") &'
_folders: list[Path] = []
_making = threading.Lock()


class SandboxError(ConnectionError):
    """The sandbox itself has failed, which says nothing about the program."""


class Sandbox(Section):
    isolation: Annotated[Literal["bubblewrap", "none"], MAY_CHANGE] = "bubblewrap"
    """What shields this machine from the model's programs. With `none` they run as you, with your files and network."""
    seconds: Annotated[float, Gt(0)] = 5.0
    """How much CPU time one run of a program may take. It may spend twice as long asleep, and waiting for a core is
    free."""
    memory_mib: Annotated[int, Gt(63)] = 1024
    """How much memory (address space) each process of a program may have, in MiB."""
    processes: Annotated[int, Gt(0)] = 16
    """How many processes and threads a program may have."""
    output_mib: Annotated[int, Gt(0)] = 8
    """How much a program may print, or write to one file, in MiB."""

    @property
    def clock_seconds(self) -> float:
        """After which a program that is still within its limits shows that the machine is overloaded."""
        return 30 * self.seconds + 30


@dataclass(frozen=True)
class Outcome:
    code: int | None  # None if it was stopped at the time limit
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    outputs: tuple[IO[bytes], IO[bytes]]

    def outcome(self, sandbox: Sandbox, beside: "Running | None" = None) -> Outcome:
        """Waits for the program's end, or until it has used up its time, together with the one beside it.

        A busy machine must not fail a right program, so the clock only counts while none of its processes could run.
        """
        began, wait, used, asleep = time.monotonic(), sandbox.seconds, 0.0, 0.0
        while used < sandbox.seconds and asleep < 2 * sandbox.seconds:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(wait)
                break
            if time.monotonic() - began > sandbox.clock_seconds:
                raise SandboxError(f"The program got only {used:.1f} s of CPU in {sandbox.clock_seconds:g} s.")
            before, (used, is_ready) = used, _cpu_use([each.process.pid for each in (self, beside) if each])
            asleep += 0.0 if is_ready else max(wait - max(used - before, 0), 0)
            wait = _LOOK_SECONDS
        return self.as_it_is()

    def as_it_is(self) -> Outcome:
        return Outcome(self.process.poll(), *map(_text_in, self.outputs))


def _cpu_use(roots: list[int]) -> tuple[float, bool]:
    """The CPU seconds of these processes and all below them, and whether any waits only for a core or the disk."""
    seconds, is_ready, processes = 0.0, False, list[psutil.Process]()
    for root in roots:
        with contextlib.suppress(psutil.Error):
            processes += [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
            is_ready |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return seconds, is_ready


def run(sandbox: Sandbox, program: str, stdin: str = "") -> Outcome:
    """Runs one script to its end."""
    with started(sandbox, {MAIN: program}, stdin) as running:
        return running.outcome(sandbox)


@contextlib.contextmanager
def started(
    sandbox: Sandbox, files: Mapping[str, str], stdin: str = "", descriptors: Sequence[int] = ()
) -> Iterator[Running]:
    """Starts the files' main.py, with these descriptors as its arguments. No process of it outlasts the block.

    Its streams are files and not pipes, so that the limit on a file's size is also the limit on its output.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=_own_folder())))
            folder.chmod(0o755)
            for name, text in {**files, "launcher.py": Path(__file__).with_name("launcher.py").read_text()}.items():
                (folder / name).write_bytes(text.encode(errors="replace"))
                (folder / name).chmod(0o644)
            given, stdout, stderr = (stack.enter_context(_stream()) for _ in range(3))
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            process, is_ready = _launch(sandbox, folder, (given, stdout, stderr), descriptors, stack)
        except OSError as error:
            raise SandboxError(f"The sandbox did not start: {error}") from None
        if not is_ready:
            raise SandboxError(f"The sandbox did not start: {_text_in(stderr).strip() or 'it gave no reason'}")
        yield Running(process, (stdout, stderr))


def _stream() -> IO[bytes]:
    """A file in memory where the system has those, since a full disk would look like a program that prints nothing."""
    return open(os.memfd_create("grpo-stream"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _own_folder() -> Path:
    """This process's folder for programs. A shell that is no child of ours removes it, however this process ends."""
    with _making:
        if not (_folders and _folders[-1].is_dir()):
            _folders.append(Path(tempfile.mkdtemp(prefix="grpo-sandbox-")))
            atexit.register(shutil.rmtree, _folders[-1], ignore_errors=True)
            heard, _ = os.pipe()  # the other end stays open for life
            silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            command = "/bin/sh", "-c", _JANITOR, "grpo-janitor", str(_folders[-1])
            subprocess.run(command, stdin=heard, start_new_session=True, check=True, **silent)
            os.close(heard)
        return _folders[-1]


def _launch(
    sandbox: Sandbox,
    folder: Path,
    streams: Sequence[IO[bytes]],
    descriptors: Sequence[int],
    stack: contextlib.ExitStack,
) -> tuple[subprocess.Popen[bytes], bool]:
    """The process, which the stack will kill, and whether its launcher has come as far as the script."""
    is_isolated = sandbox.isolation == "bubblewrap"
    leaving_root = bubblewrap.LeavingRoot() if is_isolated and os.getuid() == 0 else None
    outer = bubblewrap.command(folder, _SCRATCH_BYTES) if is_isolated else []
    inside = bubblewrap.PROGRAM_FOLDER if is_isolated else folder
    heard, said = os.pipe()
    uid = bubblewrap.UID_UNDER_ROOT if leaving_root else 0
    # Without a user namespace, the limit would count all of the user's processes. With one, it counts bwrap's too.
    processes = sandbox.processes + 1 if is_isolated else 0
    numbers = said, uid, sandbox.memory_mib * _MIB, processes, sandbox.output_mib * _MIB, *descriptors
    inner = [sys.executable, "-I", "-S", f"{inside}/launcher.py", f"{inside}/{MAIN}", *map(str, numbers)]
    with open(heard, "rb", buffering=0) as ready:
        with open(said, "wb"):
            process = subprocess.Popen(
                [*outer, *(leaving_root.options if leaving_root else ()), *inner],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                pass_fds=[said, *descriptors, *(leaving_root.descriptors if leaving_root else ())],
                cwd=folder,
                env=_VARIABLES,
                start_new_session=True,
            )
        stack.callback(_kill, process)
        if leaving_root:
            leaving_root.map_users()
        return process, bool(ready.read(1))


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _text_in(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def probe(sandbox: Sandbox, needed_by: str) -> None:
    """Refuses to go on unless a program runs in the sandbox."""
    opt_out = "To run them unprotected, set sandbox.isolation=none."
    if sandbox.isolation == "bubblewrap" and not shutil.which("bwrap"):
        raise UsageError(
            f"{needed_by} runs the model's programs under bubblewrap, which is not installed.\n"
            f"Install it: apt-get install bubblewrap. {opt_out}"
        )
    try:
        with started(sandbox, {MAIN: "print(6 * 7)"}) as running:
            outcome = running.outcome(replace(sandbox, seconds=_PROBE_SECONDS))
    except SandboxError as error:
        if sandbox.isolation == "bubblewrap" and (old := bubblewrap.version_if_too_old()):
            raise UsageError(
                f"{needed_by} needs bubblewrap 0.5 or later, and this machine has {old}.\n"
                "Install a later one, such as conda-forge's, and put it first on PATH."
            ) from None
        raise UsageError(
            f"{needed_by} runs the model's programs under bubblewrap. {error}\n"
            f"It needs user namespaces, which Docker and some hosts deny: see {manual('code')}. {opt_out}"
        ) from None
    if outcome.stdout != "42\n":
        raise UsageError(f"Python does not run within the sandbox.* limits: {outcome.stderr.strip()[-500:]}")
