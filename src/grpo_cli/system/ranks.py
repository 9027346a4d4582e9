"""This process's place among torchrun's ranks, the few collectives between them, and how they all end if one fails.

The rank that fails leaves a note in the run folder, which all nodes share. torchrun stops only the ranks of its own
node, and only after the failed one has exited, which a blocked shutdown may keep it from doing.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from grpo_cli.errors import Interrupted, PeerFailed, RunError, UsageError
from grpo_cli.messages import first_line
from grpo_cli.system import exiting, files, nvidia, signals
from grpo_cli.system.concurrency import in_daemon_thread
from grpo_cli.system.files import keep_compiled_kernels_local
from grpo_cli.system.signals import STOP_SIGNALS

T = TypeVar("T")
# A rank may wait for another's whole rollout. A peer that dies after joining is noticed at once.
_PATIENCE = timedelta(hours=2)
_SAVE_SECONDS = 120  # before torchrun kills a rank that it has asked to stop
NCCL_ADVICE = (
    "Run with NCCL_DEBUG=INFO to see why. The usual causes are a small /dev/shm (Docker's --shm-size), "
    "the wrong network interface (NCCL_SOCKET_IFNAME) and broken peer-to-peer access (NCCL_P2P_DISABLE=1)."
)
_GLOO_ADVICE = (
    "On several nodes, set GLOO_SOCKET_IFNAME to the network interface that joins them, as `ip address` lists it: "
    "by itself gloo takes the address of the host's name, which may be loopback."
)
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    objects: Any = None  # a gloo group, so that waiting never happens inside a CUDA kernel

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.objects)
        return values

    def merge(self, share: dict[int, T]) -> list[T]:
        """The ranks' shares of one numbered list, in order."""
        whole = {index: value for part in self.gather(share) for index, value in part.items()}
        return [whole[index] for index in range(len(whole))]

    def on_main(self, function: Callable[[], T]) -> T:
        """Runs on rank 0 alone, and gives every rank its result or its error."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = function()
            except RunError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def in_turn(self, function: Callable[[], T]) -> T:
        """Runs on one rank after another."""
        for rank in range(self.size):
            if rank == self.rank:
                result = function()
            self.gather(None)
        return result

    def sum_gradients(self, parameters: list[torch.nn.Parameter]) -> None:
        """One all-reduce. A sum, not a mean: the token weights already span all ranks."""
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self.size > 1:
            gradients = [p.grad for p in parameters if p.grad is not None]
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            # A rank that waits inside NCCL for a peer that has stopped sees no signal, and could not save.
            self.gather(None)
            dist.all_reduce(flat)
            for gradient, summed in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(summed.view_as(gradient))

    def with_own_channel(self) -> "Ranks":
        """For another thread, whose collectives must not interleave with this one's."""
        return self if self.size == 1 else replace(self, objects=dist.new_group(backend="gloo", timeout=_PATIENCE))


def torchrun_options(count: int) -> list[str]:
    """For ranks on this node, which meet at a free port on loopback."""
    from torch.distributed import run as torchrun

    options = [f"--nproc-per-node={count}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options += ["--local-addr=127.0.0.1", f"--signals-to-handle={','.join(number.name for number in STOP_SIGNALS)}"]
    if "--shutdown-timeout" in torchrun.get_args_parser().format_help():  # torch 2.11 always allows 30 s
        options.append(f"--shutdown-timeout={_SAVE_SECONDS}")
    return options


def choose_device() -> torch.device:
    """This rank's GPU, or else the CPU. A card that torch cannot use is refused: the job would hold it idle."""
    keep_compiled_kernels_local()  # before CUDA starts, which reads the place of its own
    if not torch.cuda.is_available():
        if not nvidia.cards_are_hidden() and (driver := nvidia.read_driver()).has_card:
            reason = nvidia.why_cuda_is_unavailable(driver, torch.version.cuda)
            raise UsageError(f"This machine has a GPU, but torch cannot use CUDA.\n{reason}\n{nvidia.USE_THE_CPU}")
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank >= torch.cuda.device_count():
        raise UsageError(f"There are more ranks than GPUs: use at most {torch.cuda.device_count()} on this node.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


@contextmanager
def join_ranks(on_cpu: bool = False, first_contact_seconds: int = 180) -> Iterator[Ranks]:
    """Joins the ranks that torchrun started. `on_cpu` is for work that leaves this machine's GPUs alone."""
    device = torch.device("cpu") if on_cpu else choose_device()
    # Read from the environment: vLLM initialises torch.distributed even for one process.
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield Ranks(device)
        return
    ranks = _meet(device, size, first_contact_seconds)
    _first_all_reduce(ranks, first_contact_seconds)
    yield ranks
    # Not after an error: a peer may be inside a collective, and only this process's exit frees it.
    if dist.is_initialized():
        exiting.finishes_within(exiting.EXIT_SECONDS, dist.destroy_process_group)


def _meet(device: torch.device, size: int, seconds: int) -> Ranks:
    """Waits for the other ranks. One that failed before it came, say for a missing file, shows only by its absence.

    torch waits in a thread, since it would do so for all of `_PATIENCE`, and see no signal.
    """

    def join() -> Ranks:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        return Ranks(device, dist.get_rank(), size).with_own_channel()

    if not wait([joining := in_daemon_thread(join)], seconds).done:
        raise RunError(
            f"Not all of the {size} ranks joined within {seconds} s. "
            f"Look for an error in the other nodes' output.\n{_GLOO_ADVICE}"
        )
    try:
        return joining.result()
    except RuntimeError as error:
        raise RunError(f"The ranks could not connect: {first_line(error)}\n{_GLOO_ADVICE}") from None


def _first_all_reduce(ranks: Ranks, seconds: int) -> None:
    """NCCL connects at its first call. Made now, it shows a fault at once, and the memory plan sees its buffers."""
    silence = RunError(f"The ranks' first all-reduce did not end within {seconds} s.\n{NCCL_ADVICE}")
    ones = torch.ones(1 << 20, device=ranks.device)
    with exiting.deadline(seconds, silence):
        try:
            dist.all_reduce(ones)
            is_right = bool((ones == ranks.size).all())
        except RuntimeError as error:
            raise RunError(f"The ranks' first all-reduce failed: {first_line(error)}\n{NCCL_ADVICE}") from None
    if not is_right:
        raise RunError(f"The ranks' first all-reduce gave a wrong sum.\n{NCCL_ADVICE}")


def is_broken_connection(message: str) -> bool:
    """Whether an error is only the effect of another rank's end. torch gives those no type of their own."""
    return "gloo" in message.lower()


class FailureNote:
    """The file in which the first rank to fail tells the others why."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / ".failure"

    def write(self, message: str) -> None:
        with contextlib.suppress(OSError):
            if not self.read():
                files.write_text(self.file, message)

    def read(self) -> str | None:
        try:
            return self.file.read_text(encoding="utf-8")
        except OSError:
            return None


class Peers:
    """Tells a rank that was killed from one that was asked to stop.

    torchrun answers a rank's death with SIGTERM to the others, just as a scheduler asks for a stop. But a run that is
    `interrupted` gets requeued, and one whose rank is killed for its memory would be requeued for ever.
    """

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        """Every rank makes one at the same time."""
        self.folder, self.rank = folder, ranks.rank
        folder.mkdir(parents=True, exist_ok=True)
        self._presence(self.rank).touch()
        own = socket.gethostname(), os.getpid(), psutil.Process().create_time()
        self.on_this_node = {}
        for rank, (host, pid, created) in enumerate(ranks.gather(own)):
            with contextlib.suppress(psutil.Error):
                if host == own[0] and abs((process := psutil.Process(pid)).create_time() - created) < 2:
                    self.on_this_node[rank] = process

    def _presence(self, rank: int) -> Path:
        return self.folder / f".rank-{rank}"

    def say_goodbye(self) -> None:
        self._presence(self.rank).unlink(missing_ok=True)

    def death(self) -> str | None:
        """The message for a rank of this node that has ended without its goodbye."""
        return next((f"Rank {rank} died. Run the same command to resume." for rank in self._dead()), None)

    def speaks_for_main(self) -> bool:
        """Whether rank 0 is dead, and this is the first rank that is left to write the run's status."""
        dead = self._dead()
        return 0 in dead and self.rank == min(self.on_this_node.keys() - dead)

    def _dead(self) -> list[int]:
        gone = [rank for rank, process in self.on_this_node.items() if _has_ended(process)]
        return [rank for rank in gone if self._presence(rank).exists()]


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def ending_together(folder: Path, ranks: Ranks, record_failure: Callable[[str], None]) -> Iterator[None]:
    """Every rank enters it. An error in the block ends all of them, each after any save that it has under way.

    `record_failure` writes the run's status where rank 0 can no longer do so in its usual way.
    """
    if ranks.size == 1:
        yield
        return
    if ranks.is_main:
        FailureNote(folder).file.unlink(missing_ok=True)
    peers = Peers(folder, ranks)
    is_over = threading.Event()
    threading.Thread(target=_stop_on_failure, args=(folder, ranks, is_over, record_failure), daemon=True).start()
    try:
        with signals.stop_before_errors():
            yield
    except BaseException as error:
        is_over.set()
        with contextlib.suppress(Interrupted), signals.held():  # torchrun's SIGTERM may come just now
            peers.say_goodbye()
            if isinstance(error, Exception) and is_broken_connection(str(error)):
                time.sleep(_POLL_SECONDS)  # a rank's connections break a moment before it is gone
            if death := peers.death():
                FailureNote(folder).write(death)
                if peers.speaks_for_main():
                    record_failure(death)
        note = FailureNote(folder).read()
        # After a peer's failure, an error in a collective is its effect. One of our own errors is never that.
        if isinstance(error, RunError) or (
            isinstance(error, Exception) and not note and not is_broken_connection(str(error))
        ):
            signals.ignore_stops()  # before the note, which brings a SIGTERM
            FailureNote(folder).write(f"rank {ranks.rank}: {error}")
            exiting.abandon_after(exiting.EXIT_SECONDS, error)
        elif note:
            signals.ignore_stops()
            exiting.abandon_after(exiting.EXIT_SECONDS, PeerFailed(note))
            raise PeerFailed(note) from None
        raise
    is_over.set()
    peers.say_goodbye()


def _stop_on_failure(
    folder: Path, ranks: Ranks, is_over: threading.Event, record_failure: Callable[[str], None]
) -> None:
    """Asks the main thread to save and stop. If it is inside a call that never returns, ends the process."""
    while not (note := FailureNote(folder).read()):
        if is_over.wait(_POLL_SECONDS):
            return
    if not is_over.is_set():
        os.kill(os.getpid(), signal.SIGTERM)
    while not is_over.wait(exiting.EXIT_SECONDS):
        if not signals.is_held():
            if ranks.is_main:
                record_failure(note)
            exiting.abandon(PeerFailed(note))
