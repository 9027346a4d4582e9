"""The `vllm` engine: vLLM in the trainer's process, on the same GPU. It gets only the adapter."""

import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from grpo_cli.config.schema import Config, Vllm
from grpo_cli.errors import RunError, UsageError, first_line
from grpo_cli.policy.adapters import write_adapter
from grpo_cli.policy.model_info import GIB, Footprint, ModelInfo
from grpo_cli.policy.policy import Policy
from grpo_cli.ranks import Ranks
from grpo_cli.records import Completion
from grpo_cli.sampling.protocol import Decoding, Request, Results
from grpo_cli.sampling.vllm_terms import sampling_fields, served_rank

log = logging.getLogger(__name__)

ENGINE_OVERHEAD = 2 * GIB  # CUDA graphs, its activations and its logits
TRAINER_OVERHEAD = 2 * GIB  # a chunk of logits, and fragmentation


@dataclass(frozen=True)
class MemoryPlan:
    cache: int
    sleep: bool


def plan_memory(free: int, sizes: Footprint, sequence: int, rows: int, settings: Vllm) -> MemoryPlan:
    """Shares the bytes that are free once the trainer's weights are loaded. Sleeps only if both do not fit."""
    wanted = max(rows, 2) * sequence * sizes.cache_per_token
    if settings.kv_cache_gib:
        wanted = int(settings.kv_cache_gib * GIB)
    asleep = free - sizes.weights - sizes.adapters - ENGINE_OVERHEAD
    awake = asleep - sizes.activations - TRAINER_OVERHEAD
    # Few sequences reach the limit, so half of the worst case rarely makes a request wait.
    enough = wanted if settings.kv_cache_gib else wanted // 2
    sleep = awake < enough if settings.sleep is None else settings.sleep
    cache = wanted if settings.kv_cache_gib else min(wanted, asleep if sleep else awake)
    if asleep <= 0:
        raise UsageError(
            f"The GPU's free {free / GIB:.1f} GiB do not hold vLLM's copy of the weights beside the trainer's.\n"
            "Use sampler=vllm_server on another GPU, or a smaller model."
        )
    if cache < sequence * sizes.cache_per_token:
        raise UsageError(
            f"The GPU's free {free / GIB:.1f} GiB leave vLLM no cache for one sequence of {sequence} tokens.\n"
            "Lower rollout.max_new_tokens or data.max_prompt_tokens, or use sampler=vllm_server on another GPU."
        )
    return MemoryPlan(cache, sleep)


def engine_dtype(trainer: torch.dtype, device: torch.device) -> str:
    """vLLM's LoRA kernels on CUDA take only 16-bit types. The sampler weight corrects for the difference."""
    if device.type == "cuda" and trainer == torch.float32:
        return "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
    return str(trainer).removeprefix("torch.")


def _scratch_root(adapter_bytes: int) -> str | None:
    """Memory-backed storage, unless it is as small as a container's by default."""
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 16 * adapter_bytes
    return "/dev/shm" if roomy else None


class VllmSampler:
    def __init__(self, config: Config, info: ModelInfo, sizes: Footprint, policy: Policy, ranks: Ranks) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
        for name, value in (defaults | {"VLLM_HOST_IP": "127.0.0.1"}).items():
            os.environ.setdefault(name, value)
        import vllm

        settings, on_gpu = config.sampler.vllm, ranks.device.type == "cuda"
        sequence = min(config.data.max_prompt_tokens + config.longest_response + 1, info.context)
        if on_gpu:
            torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info() if on_gpu else (0, 0)
        if on_gpu:
            plan = plan_memory(free, sizes, sequence, settings.max_num_seqs, settings)
            log.info("vLLM gets %.1f GiB of cache%s.", plan.cache / GIB, ", and sleeps during updates" * plan.sleep)
        else:
            plan = MemoryPlan(int((settings.kv_cache_gib or 1) * GIB), bool(settings.sleep))
        # vLLM refuses to start unless this share is free, even though it is told its cache's size.
        share = min(sizes.weights + plan.cache + ENGINE_OVERHEAD, 0.95 * free) / total if on_gpu else 0.1
        try:
            self.llm = vllm.LLM(
                config.model.name,
                dtype=engine_dtype(policy.dtype, ranks.device),
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # the default ignores the temperature
                max_model_len=sequence,
                max_num_seqs=settings.max_num_seqs,
                kv_cache_memory_bytes=plan.cache,
                gpu_memory_utilization=share,
                enable_prefix_caching=True,
                enforce_eager=settings.enforce_eager or not on_gpu,
                enable_sleep_mode=plan.sleep and on_gpu,
                enable_lora=True,
                # Otherwise every token also pays for an empty adapter on the embeddings and on all logits.
                lora_target_modules=sorted({name.split(".")[-3] for name in policy.weights("policy")}),
                max_lora_rank=served_rank(config.model.lora.rank),
                distributed_executor_backend="external_launcher" if ranks.size > 1 else None,
            )
        except Exception as error:
            raise RunError(f"vLLM did not start: {error}\nsampler=transformers works without it.") from error
        self.engine, self.policy, self.stop_ids = self.llm.llm_engine, policy, info.stop_ids
        self.sleeps, self.asleep = plan.sleep, False
        self.scratch = tempfile.TemporaryDirectory(prefix="grpo-", dir=_scratch_root(sizes.adapters // 4))
        self.numbers = itertools.count(1)
        self.adapter: Any = None
        self.version = 0

    def publish(self, version: int) -> None:
        from vllm.lora.request import LoRARequest

        self._wake()
        # A new id, name and path each time: with any of them reused, vLLM silently serves stale weights or keys.
        number, previous = next(self.numbers), self.adapter
        folder = Path(self.scratch.name, str(number))
        write_adapter(folder, self.policy)
        if previous:
            self.engine.remove_lora(previous.lora_int_id)
            shutil.rmtree(previous.lora_path)
        self.adapter, self.version = LoRARequest(f"policy-{number}", number, str(folder)), version
        self.engine.add_lora(self.adapter)

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> Results:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._wake()
        call = next(self.numbers)
        try:
            for index, request in enumerate(requests):
                fields = sampling_fields(request, decoding, self.stop_ids)
                params = SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
                prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
                self.engine.add_request(f"{call}-{index}", prompt, params, lora_request=self.adapter)
            while self.engine.has_unfinished_requests():
                for result in self.engine.step():
                    if result.finished:
                        outputs = sorted(result.outputs, key=lambda output: output.index)
                        yield int(result.request_id.split("-")[1]), [self._completion(output) for output in outputs]
        except Exception as error:
            raise RunError(f"vLLM failed while sampling: {first_line(error)}") from error

    def _completion(self, output: Any) -> Completion:
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"a response ended with {output.finish_reason}")
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        return Completion(list(output.token_ids), logprobs, output.finish_reason, self.version)

    def rest(self) -> None:
        if self.sleeps and not self.asleep:
            self.llm.sleep(level=1)  # level 2 would discard the weights
            self.asleep = True

    def _wake(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
            self.asleep = False

    def close(self) -> None:
        self.scratch.cleanup()
        self.engine.engine_core.shutdown()
