"""The checks that need no torch: the driver, the packages, the compiler and /dev/shm."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from grpo_cli.doctor.checks import Finding, Status
from grpo_cli.system import nvidia
from grpo_cli.system.packages import how_to_install, installed_version

_SHARED_MEMORY, _ENOUGH_SHARED_MEMORY = Path("/dev/shm"), 1 << 30
_TESTED_PYTHONS = ((3, 11), (3, 12), (3, 13))
# What stops working without a package. Nothing trains without any of the others.
_NEEDED_FOR = {
    "datasets": "hub data sets",
    "pyarrow": "Parquet files",
    "openpyxl": "Excel files",
    "matplotlib": "reports",
    "httpx": "OpenEnv servers",
    "openai": "vLLM servers and the judge",
    "pytest": "reward=code",
    "wandb": "logger=wandb",
    "vllm": "fast sampling on a GPU",
}
_REPORTED_PACKAGES = ("grpo-cli", "triton", "flashinfer-python", "nvidia-nccl-cu13", "tokenizers")
_REPORTED_VARIABLES = re.compile(r"(CUDA|NCCL|GLOO|VLLM|TORCH|PYTORCH|TRITON|OMP)\w*|CC|LD_LIBRARY_PATH")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")


def describe_machine(driver: nvidia.Driver) -> dict[str, Any]:
    """What a bug report needs beside the findings. Variables that may hold a secret are left out."""
    names = [*_REPORTED_PACKAGES, *(requirement.name for requirement in _requirements("grpo-cli", "vllm"))]
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpus": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
        "cards": list(driver.cards),
        "packages": {name: installed_version(name) for name in sorted(names)},
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if _REPORTED_VARIABLES.fullmatch(name) and not _SECRET.search(name)
        },
    }


def check_driver(driver: nvidia.Driver) -> Finding:
    if not driver.has_card:
        advice = "If there should be one: in Docker add --gpus all, under Slurm --gpus=1, or else install the driver."
        return Finding("warning", "There is no NVIDIA GPU, so training uses the CPU.", advice)
    cuda = _cuda_of_torch() or "13.0"
    if driver.fault:
        status: Status = "warning" if nvidia.cards_are_hidden() else "failed"
        return Finding(status, "nvidia-smi cannot list the cards.", nvidia.why_cuda_is_unavailable(driver, cuda))
    if driver.is_too_old_for(cuda):  # cuda-compat may make up for it, which only the check of CUDA can tell
        summary = f"Driver {driver.version} is too old, unless the check of CUDA passes."
        return Finding("warning", summary, nvidia.why_cuda_is_unavailable(driver, cuda))
    names = [card.partition(", ")[0] for card in driver.cards]
    cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return Finding("ok", f"Driver {driver.version}, with {cards}.", figures={"version": driver.version})


def _cuda_of_torch() -> str | None:
    """The CUDA that torch was built for, read without importing it."""
    spec = importlib.util.find_spec("torch")
    version_file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    found = re.search(r"^cuda\b.*= ['\"]([\d.]+)", version_file.read_text(), re.MULTILINE) if version_file else None
    return found[1] if found else None


def check_versions(uses_gpu: bool) -> Finding:
    """Compares what is installed with this package's bounds, and with vLLM's on the libraries that both use."""
    ours = _requirements("grpo-cli", "vllm")
    shared = {requirement.name for requirement in ours} | {"setuptools"}
    faults, remarks = [], []
    for asker, requirement in [("grpo", r) for r in ours] + [("vLLM", r) for r in _requirements("vllm")]:
        name, version = requirement.name, installed_version(requirement.name)
        if name not in shared:
            continue
        if version is None and name not in _NEEDED_FOR:
            faults.append(f"{name} is missing")
        elif version is None and asker == "grpo" and (name != "vllm" or uses_gpu):
            remarks.append(f"{name} is missing, which is for {_NEEDED_FOR[name]}")
        elif version and not requirement.specifier.contains(version, prereleases=True):
            # vLLM's compiled kernels load only into the torch that they were built with.
            breaks = uses_gpu and (name == "vllm" or (asker, name) == ("vLLM", "torch"))
            (faults if breaks else remarks).append(f"{name} is {version}, and {asker} asks for {requirement.specifier}")
    if sys.version_info[:2] not in _TESTED_PYTHONS:
        remarks.append(f"Python {platform.python_version()} is untested, unlike 3.11 to 3.13")
    if faults or remarks:
        advice = f"Install the tested versions. {how_to_install('vllm' if uses_gpu else '')}"
        return Finding("failed" if faults else "warning", "; ".join(dict.fromkeys(faults + remarks)) + ".", advice)
    shown = [
        f"{name} {installed_version(name)}"
        for name in ("torch", "transformers", "peft", "vllm")
        if installed_version(name)
    ]
    return Finding("ok", f"Python {platform.python_version()}, {', '.join(shown)}.")


def _requirements(package: str, extra: str = "") -> list[Requirement]:
    every = map(Requirement, (metadata.requires(package) or []) if installed_version(package) else [])
    return [needed for needed in every if needed.marker is None or needed.marker.evaluate({"extra": extra})]


def check_compiler(uses_gpu: bool) -> Finding:
    """Builds a file against Python.h, as Triton does when vLLM starts."""
    is_needed = uses_gpu and importlib.util.find_spec("vllm") is not None
    if advice := nvidia.missing_build_tools() or _compile_error():
        if is_needed:
            return Finding("failed", "vLLM cannot compile its kernels.", advice)
        return Finding("warning", "vLLM could not compile its kernels here, which matters only on a GPU.", advice)
    return Finding("ok", f"{nvidia.c_compiler()} builds against Python.h.")


def _compile_error() -> str | None:
    with tempfile.TemporaryDirectory(prefix="grpo-") as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\nint probe(void) { return PY_MAJOR_VERSION; }\n")
        command = [str(nvidia.c_compiler()), "-shared", "-fPIC", f"-I{nvidia.python_header().parent}", "probe.c"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=10)
            said = (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else None
        except (subprocess.TimeoutExpired, OSError) as error:
            said = str(error)
    return said and f"{command[0]} failed: {said[:300]}\nInstall build-essential, or name another compiler with CC."


def check_shared_memory(uses_gpu: bool) -> Finding:
    """NCCL connects the GPUs of a node through it, and vLLM is given each adapter through it."""
    advice = "In Docker add --shm-size 8g, and in Kubernetes mount an emptyDir with medium: Memory there."
    free = shutil.disk_usage(_SHARED_MEMORY).free if os.access(_SHARED_MEMORY, os.W_OK) else 0
    summary, figures = f"{_SHARED_MEMORY} has {free / 2**30:.2f} GiB free", {"free_gib": round(free / 2**30, 2)}
    if free >= _ENOUGH_SHARED_MEMORY:
        return Finding("ok", f"{summary}.", figures=figures)
    effect = (
        "NCCL may fail on several GPUs, and adapters go through the disk" if uses_gpu else "a GPU run would need more"
    )
    return Finding("warning", f"{summary}: {effect}.", advice, figures)
