"""The `vllm` engine: vLLM in the trainer's process, on the same GPU. It gets only the adapter."""

import contextlib
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from grpo_cli.config.schema import Vllm
from grpo_cli.engines import shared_base
from grpo_cli.engines.memory_plan import VLLM_PASS_TOKENS, MemoryPlan, engine_dtype
from grpo_cli.engines.stepped import Job, Sample, SteppedEngine
from grpo_cli.engines.vllm_terms import FINISHES, sampling_fields, served_rank
from grpo_cli.errors import RunError
from grpo_cli.messages import first_line
from grpo_cli.model.adapters import write_for_vllm
from grpo_cli.model.base_files import bare_base
from grpo_cli.model.facts import ModelFacts
from grpo_cli.model.memory import to_host
from grpo_cli.model.policy import Policy
from grpo_cli.system import exiting
from grpo_cli.system.ranks import Ranks
from grpo_cli.system.scratch import ScratchFolder, abandoned

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it is compiled with nvcc, and gives no processed log-probs
}
_FIRST_ADAPTER_ID = 1000  # vLLM warms up with empty adapters, numbered from 1
_SHUTDOWN_SECONDS = 30
_SCRATCH_PREFIX = "grpo-adapters-"


def _scratch_folder(adapter_bytes: int) -> ScratchFolder:
    """A folder for adapters: in memory-backed storage, unless it is as small as a container's by default."""
    shared_memory, disk = Path("/dev/shm"), Path(tempfile.gettempdir())
    for leftover in (*abandoned(shared_memory, _SCRATCH_PREFIX), *abandoned(disk, _SCRATCH_PREFIX)):
        shutil.rmtree(leftover, ignore_errors=True)
    roomy = os.access(shared_memory, os.W_OK) and shutil.disk_usage(shared_memory).free > 16 * adapter_bytes
    return ScratchFolder(shared_memory if roomy else disk, _SCRATCH_PREFIX)


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"vLLM failed while sampling: {first_line(error)}") from error


def _extend(sample: Sample, output: Any) -> None:
    """Appends the tokens of one of vLLM's outputs."""
    if output.finish_reason not in (None, *FINISHES):
        raise RuntimeError(f"a response ended with {output.finish_reason}")
    sample.ids += output.token_ids
    sample.logprobs += [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    sample.finish = FINISHES.get(output.finish_reason, "paused")


class VllmEngine(SteppedEngine):
    is_repeatable = False

    def __init__(self, settings: Vllm, facts: ModelFacts, plan: MemoryPlan, policy: Policy, ranks: Ranks) -> None:
        super().__init__(plan.rows)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import vllm

        on_gpu, share = ranks.device.type == "cuda", 0.1
        if plan.shares_base:
            shared_base.move_to_host(policy)
        if on_gpu:
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            # vLLM refuses to start unless this share is free, even though it is told its cache's size.
            share = min(plan.sampler + (plan.footprint.weights if plan.shares_base else 0), 0.9 * free) / total
        self._base_files = contextlib.ExitStack()
        try:
            self.llm = vllm.LLM(
                self._base_files.enter_context(bare_base(facts)),
                revision=facts.revision,
                tokenizer_revision=facts.revision,
                trust_remote_code=facts.trust_remote_code,
                language_model_only=True,
                dtype=str(engine_dtype(policy.dtype, plan.card)).removeprefix("torch."),
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # the default ignores the temperature
                max_model_len=plan.workload.sequence_limit,
                max_num_seqs=plan.rows,
                max_num_batched_tokens=max(VLLM_PASS_TOKENS, plan.rows),
                kv_cache_memory_bytes=plan.cache,
                gpu_memory_utilization=share,
                enable_prefix_caching=True,
                enforce_eager=settings.enforce_eager or not on_gpu,
                enable_flashinfer_autotune=False,  # it tunes only kernels for quantised weights and for experts
                enable_sleep_mode=plan.sleeps and on_gpu,
                enable_lora=True,
                # Otherwise every token also pays for an empty adapter on the embeddings and on all logits.
                lora_target_modules=sorted({name.split(".")[-3] for name in policy.weights("policy")}),
                max_lora_rank=served_rank(plan.footprint.lora_rank),
                distributed_executor_backend="external_launcher" if ranks.size > 1 else None,
            )
        except Exception as error:
            advice = "`grpo doctor` checks what it needs, and sampler=transformers works without it."
            raise RunError(f"vLLM did not start: {error}\n{advice}") from error
        self.engine, self.policy, self.stop_ids = self.llm.llm_engine, policy, facts.stop_ids
        self.sleeps, self.asleep, self.shares_base = plan.sleeps, False, plan.shares_base
        if plan.shares_base:
            self.llm.apply_model(lambda model: shared_base.share_with(policy, model.named_parameters()))
        adapter_bytes = 4 * plan.footprint.adapter_parameters
        self.scratch = _scratch_folder(adapter_bytes)
        self.numbers = itertools.count(_FIRST_ADAPTER_ID)
        self.adapter: Any = None
        self._jobs_by_id: dict[str, Job] = {}

    def load(self, version: int) -> None:
        from vllm.lora.request import LoRARequest

        self._wake()
        # A new id, name and path each time: with any of them reused, vLLM silently serves stale weights or keys.
        number, previous = next(self.numbers), self.adapter
        folder = self.scratch.files / str(number)
        write_for_vllm(folder, self.policy.model, to_host(self.policy.weights("policy")))
        if previous:
            self.engine.remove_lora(previous.lora_int_id)
            shutil.rmtree(previous.lora_path)
        self.adapter, self.version = LoRARequest(f"policy-{number}", number, str(folder)), version
        self.engine.add_lora(self.adapter)

    def _add(self, job: Job) -> None:
        from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams

        self._wake()
        # An abort returns no tokens, so a request that may be paused must report them as they come.
        kind = RequestOutputKind.DELTA if job.request.pausable else RequestOutputKind.FINAL_ONLY
        fields = sampling_fields(job.request, self.stop_ids)
        if job.request.repetition:
            fields["repetition_detection"] = RepetitionDetectionParams(**fields["repetition_detection"])
        params = SamplingParams(**fields, detokenize="stop" in fields, output_kind=kind)
        prompt = {"type": "token", "prompt_token_ids": [*job.request.prompt_ids, *job.request.context]}
        name = str(next(self.numbers))
        with _as_run_error():
            self.engine.add_request(name, prompt, params, lora_request=self.adapter)
        self._jobs_by_id[name] = job

    def _step(self) -> None:
        rows = min(self.engine.get_num_unfinished_requests(), self.max_rows)
        with _as_run_error():
            for result in self.engine.step():
                job = (
                    self._jobs_by_id.pop(result.request_id) if result.finished else self._jobs_by_id[result.request_id]
                )
                for output in result.outputs:
                    _extend(job.samples[output.index], output)
        self.usage = self.usage.with_pass(rows)

    def _drop(self, jobs: list[Job]) -> None:
        names = [name for name, job in self._jobs_by_id.items() if job in jobs]
        self.engine.abort_request(names)
        self._jobs_by_id = {name: job for name, job in self._jobs_by_id.items() if name not in names}

    def rest(self) -> None:
        if not self.sleeps or self.asleep:
            return
        if self.shares_base:  # the trainer needs the weights
            core = self.engine.engine_core.engine_core
            while core.scheduler.has_requests() or core.batch_queue:  # it forgets a finished request a pass later
                self.engine.step()
            self.llm.sleep(level=0)
            self.llm.release_kv_cache_memory()
        else:
            self.llm.sleep(level=1)  # level 2 would discard the weights
        self.asleep = True

    def _wake(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
            self.asleep = False

    def close(self, failed: bool = False) -> None:
        """Shuts vLLM down, unless a rank has failed: that destroys the process group, and so waits for every rank."""
        self.loop.close()
        self.scratch.remove()
        self._base_files.close()
        if failed:
            exiting.skip_exit_handlers()  # one of them is that shutdown
        elif not exiting.finishes_within(_SHUTDOWN_SECONDS, self._shut_down):
            exiting.skip_exit_handlers()
            log.warning("vLLM did not shut down within %d s. All results are written.", _SHUTDOWN_SECONDS)

    def _shut_down(self) -> None:
        if self.policy.device.type == "cuda":
            torch.cuda.set_device(self.policy.device)  # a new thread starts on the first GPU
        self._wake()  # or it would free again the memory that sleep has freed
        self.engine.engine_core.shutdown()
