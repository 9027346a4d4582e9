"""The checks of the device itself, and the means to measure work on it: time, peak memory and costliest operations."""

import itertools
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from grpo_cli.doctor.checks import Finding
from grpo_cli.messages import first_line
from grpo_cli.system import nvidia

if TYPE_CHECKING:
    from grpo_cli.doctor.fixture import Fixture

_OLDEST_CARD = (7, 5)  # for CUDA 13 and for vLLM
Work = Callable[[], object]


def check_cuda() -> Finding:
    figures: dict[str, object] = {"torch": torch.__version__, "cuda": torch.version.cuda}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        driver = nvidia.read_driver()
        if not driver.has_card:
            return Finding("skipped", f"torch {torch.__version__} imports, and has no GPU to use.", figures=figures)
        if nvidia.cards_are_hidden():
            advice = "To use it, unset CUDA_VISIBLE_DEVICES, or ask the scheduler for a GPU."
            return Finding("warning", "CUDA_VISIBLE_DEVICES hides the GPU, so training uses the CPU.", advice, figures)
        summary = " ".join(["There is a GPU, but torch cannot use CUDA.", *(str(one.message) for one in said)])
        advice = f"{nvidia.why_cuda_is_unavailable(driver, torch.version.cuda)} {nvidia.USE_THE_CPU}"
        return Finding("failed", summary, advice, figures)
    return _check_card(figures)


def _check_card(figures: dict[str, object]) -> Finding:
    """Only the first card is given work: another may belong to someone else's job."""
    name, capability = torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0)
    figures = figures | {"card": name, "cards": torch.cuda.device_count(), "capability": list(capability)}
    if capability < _OLDEST_CARD and int(str(torch.version.cuda).partition(".")[0]) >= 13:
        return Finding("failed", f"The {name} is too old for CUDA 13.", "Use a T4 or any later card.", figures)
    try:
        ones = torch.ones(64, 64, device="cuda")
        total = float((ones @ ones).sum())
        free, size = (amount / 2**30 for amount in torch.cuda.mem_get_info(0))
    except RuntimeError as error:
        advice = "See in nvidia-smi whether another process holds the card, and that this torch supports it."
        return Finding("failed", f"A product on the {name} failed: {first_line(error)}", advice, figures)
    figures |= {
        "free_gib": round(free, 1),
        "total_gib": round(size, 1),
        "bfloat16": torch.cuda.is_bf16_supported(False),
    }
    summary = f"CUDA {torch.version.cuda} works on the {name}, which has {free:.1f} of {size:.1f} GiB free."
    if total != 64**3:
        return Finding("failed", f"A product on the {name} is wrong.", "Have the card checked.", figures)
    if free < 0.8 * size:
        return Finding(
            "warning", summary, "Another process uses it. Pick a free one with CUDA_VISIBLE_DEVICES.", figures
        )
    if not figures["bfloat16"]:
        advice = "It has no bfloat16, so the trainer uses float32, which takes twice the memory and is slower."
        return Finding("warning", summary, advice, figures)
    return Finding("ok", summary, figures=figures)


def check_limits(fixture: "Fixture") -> Finding:
    """The two rates that the timings are read against."""
    flops, bandwidth = fixture.limits
    summary = f"Large products run at {flops / 1e12:.3g} TFLOP/s, and copies at {bandwidth / 1e9:.0f} GB/s."
    return Finding("ok", summary, figures={"tflops": flops / 1e12, "gb_per_second": bandwidth / 1e9})


def seconds_of(work: Work, device: torch.device) -> float:
    """Until the device has finished it, not only queued it."""
    _wait_for(device)
    start = time.perf_counter()
    work()
    _wait_for(device)
    return time.perf_counter() - start


def best_seconds(work: Work, device: torch.device, repeats: int) -> float:
    """The first call warms up."""
    work()
    return min(seconds_of(work, device) for _ in range(repeats))


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that torch holds during the work, above what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    assert recording.profiler and recording.profiler.kineto_results
    changes = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in changes), default=0)


def largest_operations(work: Work, device: torch.device, count: int = 8) -> dict[str, float]:
    """The operations that take most of the device's time, each with its share of it."""
    on_gpu = device.type == "cuda"
    if on_gpu and ProfilerActivity.CUDA not in supported_activities():  # it needs NVIDIA's CUPTI
        return {}
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as recording:
        work()
        _wait_for(device)
    times = {
        event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in recording.key_averages()
    }
    total = sum(times.values())
    largest = sorted(times, key=lambda name: -times[name])[:count] if total else []
    return {name[:120]: round(times[name] / total, 3) for name in largest}


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
