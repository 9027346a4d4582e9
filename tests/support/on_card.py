"""Runs grpo on the pretended card, with the vLLM that a GPU gets.

From a shell: PYTHONPATH=tests python -m support.on_card train ...
There, PRETENDED_CARD names another card, and VLLM_USE_V2_MODEL_RUNNER=0 does without Triton's interpreter,
which is too slow for a real model. With REAL_CARD=1 the machine's own GPU is used, on which nothing is counted.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from grpo_cli.cli.app import main, run
from grpo_cli.engines.vllm_local import VllmEngine
from support import pretend_cuda, vllm_v2
from support.processes import FORKS

_ON_THE_HOST = {
    "enforce_eager": True,
    "enable_chunked_prefill": False,
    "enable_sleep_mode": False,
    "gpu_memory_utilization": 0.1,
}
asked_of_vllm = {}


def install(card="h100", has_values=True, lora_kernels=True):
    if os.environ.get("REAL_CARD"):
        return
    pretend_cuda.install(card, has_values)
    start = VllmEngine.__init__

    def start_on_the_host(*arguments):
        VllmEngine.__init__ = start  # vLLM is imported only by a run that needs it, and patched once
        _keep_vllm_on_the_host(lora_kernels)
        start(*arguments)

    VllmEngine.__init__ = start_on_the_host


def _keep_vllm_on_the_host(lora_kernels):
    """vLLM is asked as for a card, and then runs on the CPU."""
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0":
        vllm_v2.install(lora_kernels)
    import vllm

    llm = vllm.LLM

    def on_the_host(model, **arguments):
        asked_of_vllm.update(arguments)
        return llm(model, **arguments | _ON_THE_HOST)

    vllm.LLM = on_the_host


def call(function, *arguments, **card):
    """The result of a function of a test's module, from a new process that has the card."""
    with ProcessPoolExecutor(1, FORKS) as process:
        return process.submit(_call, os.getcwd(), card, function, arguments).result(timeout=900)


def _call(folder, card, function, arguments):
    os.chdir(folder)
    install(**card)
    return function(*arguments)


@dataclass
class Counted:
    code: int
    waits: dict
    operations: dict
    peak: int


def command(*arguments):
    """One command line, with what it did on the card. Call it in the process that has the card."""
    counts = pretend_cuda.counts
    counts.waits.clear()
    counts.operations.clear()
    before = counts.peak = counts.allocated
    code = run([str(argument) for argument in arguments])
    return Counted(code, dict(counts.waits), dict(+counts.operations), counts.peak - before)


if __name__ == "__main__":
    install(os.environ.get("PRETENDED_CARD", "h100"))
    main()
