"""What TRL's side of every benchmark shares. It runs in TRL's own environment."""

import time

import torch

CUDA = torch.cuda.is_available()
# TRL at its fastest on this device: nothing is recomputed, saved or reported.
SETTINGS = {
    "gradient_checkpointing": False,
    "bf16": CUDA,
    "use_cpu": not CUDA,
    "use_vllm": CUDA,
    "vllm_mode": "colocate",
    "model_init_kwargs": {"dtype": "bfloat16" if CUDA else "float32"},
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()
