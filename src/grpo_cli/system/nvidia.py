"""What the NVIDIA driver says of this machine, and what vLLM's compilers need of it. Nothing here imports torch."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# The oldest driver for each major version of CUDA.
OLDEST_DRIVER = {12: 525, 13: 580}
USE_THE_CPU = 'To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
_QUERY = "--query-gpu=name,driver_version,memory.total,compute_cap"
_DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Driver:
    """`cards` has nvidia-smi's line for each card. `fault` says why it could not list cards that are there."""

    cards: tuple[str, ...] = ()
    fault: str | None = None

    @property
    def has_card(self) -> bool:
        return bool(self.cards or self.fault)

    @property
    def version(self) -> str | None:
        fields = self.cards[0].split(", ") if self.cards else []
        return fields[1] if len(fields) > 1 else None

    def is_too_old_for(self, cuda: str) -> bool:
        major = (self.version or "").partition(".")[0]
        return major.isdigit() and int(major) < oldest_driver(cuda)


def oldest_driver(cuda: str) -> int:
    return OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)


def cards_are_hidden() -> bool:
    """Whether the user or the scheduler has given this process no GPU on purpose."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")


def read_driver() -> Driver:
    try:
        done = subprocess.run(
            ["nvidia-smi", _QUERY, "--format=csv,noheader"], capture_output=True, text=True, timeout=20
        )
    except subprocess.TimeoutExpired:
        return Driver(fault="nvidia-smi did not answer within 20 s")
    except OSError:
        said = "nvidia-smi is not installed"
    else:
        if done.returncode == 0 and done.stdout.strip():
            return Driver(tuple(done.stdout.strip().splitlines()))
        said = " ".join((done.stdout + done.stderr).split())
        if "version mismatch" in said:  # the driver was upgraded, and the machine not restarted
            return Driver(fault=said)
    return Driver(fault=said or "nvidia-smi lists no card") if _can_open_a_card() else Driver()


def _can_open_a_card() -> bool:
    """A scheduler leaves the files of other jobs' cards in place, and forbids opening them."""
    for file in _DEVICE_FILES.glob("nvidia[0-9]*"):
        try:
            os.close(os.open(file, os.O_RDWR))
        except OSError:
            continue
        return True
    return False


def why_cuda_is_unavailable(driver: Driver, cuda: str | None) -> str:
    """The cause and the way out, for a card that torch cannot use. `cuda` is the version that torch was built for."""
    if cuda is None:
        return 'This torch is a CPU build. Run pip install -c constraints.txt ".[vllm]" in a new environment.'
    if driver.fault:
        return f"The driver does not work ({driver.fault}). Restart the machine, or install the driver again."
    if driver.is_too_old_for(cuda):
        return (
            f"The driver is {driver.version}, and torch's CUDA {cuda} needs {oldest_driver(cuda)} or newer. "
            "Upgrade it, or on a data-centre card put NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH."
        )
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"Check that CUDA_VISIBLE_DEVICES={visible} names a card that nvidia-smi -L lists."
    return (
        f"CUDA {cuda} did not start. It needs driver {oldest_driver(cuda)} or newer; in Docker, --gpus all; "
        "and on a machine with NVSwitch, nvidia-fabricmanager running."
    )


def c_compiler() -> str | None:
    """The compiler that Triton builds its launchers with, found as Triton finds it."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def python_header() -> Path:
    return Path(sysconfig.get_path("include"), "Python.h")


def missing_build_tools() -> str | None:
    """What vLLM lacks to compile its Triton kernels at start-up, with the way out."""
    if c_compiler() is None and os.environ.get("CC"):
        return f"CC={os.environ['CC']} names no program. Install gcc (apt install gcc), and correct or unset CC."
    if c_compiler() is None:
        return "There is no C compiler. Install gcc (apt install gcc), or name one with CC."
    if not python_header().is_file():
        return f"There is no {python_header()}. Install Python's headers (apt install python3-dev)."
    return None
