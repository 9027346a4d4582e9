"""The `vllm` engine: vLLM in the trainer's process, on the same GPU. It gets only the adapter.

With a small model the GPU waits for the host's Python, so tokens are taken straight from vLLM's engine core, with one
request for each row. That leaves out vLLM's output processor, which would build several objects for every token. Each
token arrives as it is sampled, so a pause costs nothing more, and stop strings and loops are ours to find.
"""

import contextlib
import copy
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from grpo_cli.engines import shared_base
from grpo_cli.engines.protocol import Request
from grpo_cli.engines.settings import VllmSettings
from grpo_cli.engines.stepped import Job, Sample, SteppedEngine
from grpo_cli.engines.vllm_params import sampling_fields
from grpo_cli.errors import RunError
from grpo_cli.memory.plan import GRAPHED_ROWS, MemoryPlan, engine_dtype
from grpo_cli.messages import first_line
from grpo_cli.model.adapters import served_rank, write_for_vllm
from grpo_cli.model.devices import to_host
from grpo_cli.model.facts import ModelFacts, bare_base
from grpo_cli.model.model import Model
from grpo_cli.system import exiting
from grpo_cli.system.files import ScratchFolder, abandoned, keep_compiled_kernels_local
from grpo_cli.system.ranks import Ranks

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


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"vLLM failed while sampling: {first_line(error)}") from error


def _graph_sizes(rows: int, pass_tokens: int) -> list[int]:
    """The passes, in tokens, that get a CUDA graph. vLLM's own list ends at 512, and a wider pass would run without."""
    widest = min(max(rows, min(2 * rows, GRAPHED_ROWS)), pass_tokens)
    return sorted(
        {rows, *(size for size in (1, 2, 4, *range(8, 256, 8), *range(256, widest + 1, 16)) if size <= widest)}
    )


class VllmEngine(SteppedEngine):
    is_repeatable = False

    def __init__(self, settings: VllmSettings, facts: ModelFacts, plan: MemoryPlan, model: Model, ranks: Ranks) -> None:
        super().__init__(plan.rows)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        keep_compiled_kernels_local()
        import vllm

        on_gpu, share = ranks.device.type == "cuda", 0.1
        if plan.shares_base:
            shared_base.move_to_host(model)
        if on_gpu:
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            # vLLM refuses to start unless this share is free, even though it is told its cache's size.
            share = min(plan.sampler + (plan.footprint.weights if plan.shares_base else 0), 0.9 * free) / total
        self._base_files, graph_sizes = contextlib.ExitStack(), _graph_sizes(plan.rows, plan.pass_tokens)
        try:
            self.llm = vllm.LLM(
                self._base_files.enter_context(bare_base(facts)),
                revision=facts.revision,
                tokenizer_revision=facts.revision,
                trust_remote_code=facts.trust_remote_code,
                language_model_only=True,
                dtype=str(engine_dtype(model.dtype, plan.card)).removeprefix("torch."),
                generation_config="vllm",
                logprobs_mode="processed_logprobs",  # the default ignores the temperature
                max_model_len=plan.workload.sequence_limit,
                max_num_seqs=plan.rows,
                max_num_batched_tokens=plan.pass_tokens,
                enable_chunked_prefill=plan.splits_prompts,
                cudagraph_capture_sizes=graph_sizes,
                max_cudagraph_capture_size=graph_sizes[-1],
                kv_cache_memory_bytes=plan.cache,
                gpu_memory_utilization=share,
                enable_prefix_caching=True,
                enforce_eager=settings.enforce_eager or not on_gpu,
                enable_flashinfer_autotune=False,  # it tunes only kernels for quantised weights and for experts
                enable_sleep_mode=plan.sleeps and on_gpu,
                enable_lora=True,
                # Otherwise every token also pays for an empty adapter on the embeddings and on all logits.
                lora_target_modules=sorted({name.split(".")[-3] for name in model.weights("policy")}),
                max_lora_rank=served_rank(plan.footprint.lora_rank),
                distributed_executor_backend="external_launcher" if ranks.size > 1 else None,
            )
        except Exception as error:
            advice = "`grpo doctor` checks what it needs, and sampler=transformers works without it."
            raise RunError(f"vLLM did not start: {error}\n{advice}") from error
        self.engine, self.model, self.stop_ids = self.llm.llm_engine, model, facts.stop_ids
        self.core = self.engine.engine_core
        self.sleeps, self.asleep, self.shares_base = plan.sleeps, False, plan.shares_base
        if plan.shares_base:
            self.llm.apply_model(lambda vllms: shared_base.share_with(model, vllms.named_parameters()))
        for leftover in abandoned(Path(tempfile.gettempdir()), _SCRATCH_PREFIX):
            shutil.rmtree(leftover, ignore_errors=True)
        self.scratch: ScratchFolder | None = None  # with the present adapter
        self.numbers = itertools.count(_FIRST_ADAPTER_ID)
        self.adapter: Any = None
        self._rows: dict[str, tuple[Sample, Request]] = {}  # those that the core has, by their ids there

    def update_weights(self, version: int) -> None:
        from vllm.lora.request import LoRARequest

        self._wake()
        if self.adapter:
            self.engine.remove_lora(self.adapter.lora_int_id)
        self._remove_adapters_files()
        # A new id, name and path each time: with any of them reused, vLLM silently serves stale weights or keys.
        # Not in /dev/shm, which systemd empties when its user logs out of the node.
        number, self.scratch = next(self.numbers), ScratchFolder(Path(tempfile.gettempdir()), _SCRATCH_PREFIX)
        write_for_vllm(self.scratch.files, self.model.peft_model, to_host(self.model.weights("policy")))
        self.adapter, self.version = LoRARequest(f"policy-{number}", number, str(self.scratch.files)), version
        self.engine.add_lora(self.adapter)

    def _remove_adapters_files(self) -> None:
        if self.scratch:
            self.scratch.remove()

    def _add(self, job: Job) -> None:
        from vllm import SamplingParams

        self._wake()
        request = job.request
        prompt = {"type": "token", "prompt_token_ids": [*request.prompt_ids, *request.context]}
        with _as_run_error():
            params = SamplingParams(**sampling_fields(request, self.stop_ids), detokenize=False)
            checked = self.engine.input_processor.process_inputs(
                "", prompt, params, supported_tasks=("generate",), lora_request=self.adapter
            )
            for place, sample in enumerate(job.samples):
                row = copy.copy(checked)
                row.request_id, row.sampling_params = str(next(self.numbers)), copy.copy(checked.sampling_params)
                row.sampling_params.seed += place
                self.core.add_request(row)
                self._rows[row.request_id] = sample, request

    def _step(self) -> None:
        ended = []
        with _as_run_error():
            outputs = self.core.get_output().outputs
            for output in outputs:
                sample, request = self._rows[output.request_id]
                if output.new_token_ids:
                    [token] = output.new_token_ids
                    sample.append(token, output.new_logprobs.logprobs.item(), request, self.stop_ids)
                if output.finish_reason is not None and not sample.finished:
                    if str(output.finish_reason) != "length":  # at the end of the model's context
                        raise RuntimeError(f"a response ended with {output.finish_reason}")
                    sample.finish = "length"
                if sample.finished:
                    ended.append(output.request_id)
            self._forget(ended)
        if outputs:
            self.usage = self.usage.with_pass(len(outputs))

    def _drop(self, jobs: list[Job]) -> None:
        dropped = {id(sample) for job in jobs for sample in job.samples}
        self._forget([name for name, (sample, _) in self._rows.items() if id(sample) in dropped])

    def _forget(self, names: list[str]) -> None:
        """Ends these rows in the core, unless it has done so itself. It discards their tokens from a pass in flight."""
        self.core.abort_requests(names)
        for name in names:
            del self._rows[name]

    def rest(self) -> None:
        if not self.sleeps or self.asleep:
            return
        core = self.core.engine_core
        while core.scheduler.has_requests() or core.batch_queue:  # it forgets an ended row a pass later
            self._step()
        if self.shares_base:  # the trainer needs the weights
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
        self._remove_adapters_files()
        self._base_files.close()
        if failed and not exiting.process_goes_on.is_set():  # a notebook needs its GPU back
            exiting.skip_exit_handlers(self)  # one of them is that shutdown
        elif not exiting.finishes_within(_SHUTDOWN_SECONDS, self._shut_down):
            exiting.skip_exit_handlers(self)
            log.warning("vLLM did not shut down within %d s. All results are written.", _SHUTDOWN_SECONDS)

    def _shut_down(self) -> None:
        if self.model.device.type == "cuda":
            torch.cuda.set_device(self.model.device)  # a new thread starts on the first GPU
        self._wake()  # or it would free again the memory that sleep has freed
        self.core.shutdown()
