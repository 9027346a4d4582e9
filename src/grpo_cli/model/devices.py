"""Moving, releasing and measuring memory, for either kind of device."""

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_cli.records import Metrics

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's


def release_host_memory(device: torch.device) -> None:
    """Returns freed memory to the system. glibc would keep blocks that the next phase's tensors do not fit into."""
    if _malloc_trim and device.type == "cpu":
        _malloc_trim(0)


class UpdateMemory:
    """What the updates allocate on a GPU, on top of the weights and the engine's reservation."""

    def __init__(self, device: torch.device) -> None:
        self.before = torch.cuda.memory_allocated() if device.type == "cuda" else None
        if self.before is not None:
            torch.cuda.reset_peak_memory_stats()

    def peak(self) -> Metrics:
        if self.before is None:
            return {}
        return {"memory/update_gib": (torch.cuda.max_memory_allocated() - self.before) / 2**30}


def to_device(values: Tensor | np.ndarray | Sequence[Any], device: torch.device) -> Tensor:
    """Copies values to the device through pinned memory: an ordinary copy to a GPU waits for its queued work."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the tensors on the CPU, in one transfer for each type, and with one wait for the GPU.

    They land in pinned memory, which is several times faster to fill, and which torch reuses for the next copies.
    """
    kinds = defaultdict(list)
    for name, tensor in tensors.items():
        kinds[tensor.device, tensor.dtype].append(name)
    copies = {}
    for names in kinds.values():
        flat = torch.cat([tensors[name].detach().flatten() for name in names]).to("cpu", non_blocking=True)
        for name, part in zip(names, flat.split([tensors[name].numel() for name in names]), strict=True):
            copies[name] = part.view(tensors[name].shape)
    for device in {device for device, _ in kinds if device.type == "cuda"}:
        torch.cuda.synchronize(device)
    return {name: copies[name] for name in tensors}
