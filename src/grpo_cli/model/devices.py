"""Moving, releasing and measuring memory, for either kind of device."""

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_cli.records import Metrics

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_host_memory(device: torch.device) -> None:
    """Returns what loading has freed to the system, and from then on keeps freed memory for the next tensors.

    glibc would return it at once, and taking the pages again would cost a tenth of a CPU's step.
    """
    if device.type == "cpu" and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes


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
    kinds, copies = defaultdict(list), {}
    for name, tensor in tensors.items():
        if tensor.is_cpu:
            copies[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        else:
            kinds[tensor.device, tensor.dtype].append(name)
    for names in kinds.values():
        flat = torch.cat([tensors[name].detach().flatten() for name in names]).to("cpu", non_blocking=True)
        for name, part in zip(names, flat.split([tensors[name].numel() for name in names]), strict=True):
            copies[name] = part.view(tensors[name].shape)
    for device in {device for device, _ in kinds}:
        torch.cuda.synchronize(device)
    return {name: copies[name] for name in tensors}
