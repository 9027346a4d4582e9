"""Finds the teacher that `algo.teacher` names, checks that it suits the student, and loads it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from grpo_cli.commands.preflight import Prepared
from grpo_cli.config.root import Config
from grpo_cli.engines.vllm_params import server_address
from grpo_cli.errors import UsageError
from grpo_cli.memory.footprint import Footprint, Shape
from grpo_cli.model.adapters import adapter_shapes, base_of
from grpo_cli.model.facts import ModelFacts, file_of
from grpo_cli.model.loading import ModelOptions, base_dtype, load_model, why_plain
from grpo_cli.model.quantisation import quantised_bits
from grpo_cli.model.settings import LoraSettings, ModelSettings, adapter_inside
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.identity import base_record, check_origin, facts_for
from grpo_cli.runs.integrity import ADAPTER
from grpo_cli.system.files import file_hash
from grpo_cli.system.ranks import Ranks
from grpo_cli.training.credit import Teacher
from grpo_cli.training.micro_batches import MicroBatcher

_COMPARED_IDS = 64  # of the ordinary tokens, and as many of the added ones, where a server is asked
_SAME_TOKENIZER = "A teacher judges the student's token ids, so choose one of the same family."


class FoundTeacher(Protocol):
    """A teacher that has passed its checks, and takes no memory yet."""

    def record(self) -> dict[str, Any]:
        """What run.json keeps, so that a run never resumes under another teacher."""

    def bytes_on_card(self, has_bfloat16: bool) -> int:
        """The memory that it takes from the trainer's GPU."""

    def load(self, ranks: Ranks, micro_batch_tokens: int) -> Teacher: ...


def find_teacher(
    config: Config, prepared: Prepared, run: dict[str, Any], ranks: Ranks, cleanup: ExitStack, is_dry: bool
) -> FoundTeacher | None:
    """`run` is the run.json that is taken up. A dry run asks no server, and so finds no teacher on one."""
    if not (config.algo.has_teacher and config.algo.teacher):
        return None
    longest = max(each.longest_prompt for each in prepared.tasks.values()) + config.max_new_tokens
    if config.observed_tokens:
        longest = min(longest + config.observed_tokens, prepared.facts.context)
    if not config.algo.teacher_is_served:
        return _in_process(config, prepared.facts, longest, run.get("teacher", {}))
    if is_dry:
        server_address(config.algo.teacher, "algo.teacher")
        return None
    from grpo_cli.engines.vllm_client import ServedTeacher

    server = ServedTeacher(config.algo.teacher, config.sampler.server, ranks)
    cleanup.callback(server.close)
    _check_context(server.context, longest + 1, "Raise the server's --max-model-len")
    tokenizer = prepared.facts.tokenizer
    spread = list(range(0, tokenizer.vocab_size, max(tokenizer.vocab_size // _COMPARED_IDS, 1)))
    for ids in spread, sorted(tokenizer.added_tokens_decoder)[:_COMPARED_IDS]:
        if ids and server.decode(ids) != tokenizer.decode(ids):
            raise UsageError(f"The teacher at {server.url} has another tokenizer. {_SAME_TOKENIZER}")
    return _OnServer(Teacher(server.logprobs), Path(server.source).name)


@dataclass(frozen=True)
class _OnServer:
    teacher: Teacher
    name: str

    def record(self) -> dict[str, Any]:
        return {"served": self.name}

    def bytes_on_card(self, has_bfloat16: bool) -> int:
        return 0

    def load(self, ranks: Ranks, micro_batch_tokens: int) -> Teacher:
        return self.teacher


@dataclass(frozen=True)
class _InProcess:
    settings: ModelSettings
    facts: ModelFacts

    def record(self) -> dict[str, Any]:
        weights = self.settings.adapter and file_of(self.settings.adapter, ADAPTER)
        return base_record(self.facts) | {"adapter": file_hash(weights)[:16] if weights else None}

    def bytes_on_card(self, has_bfloat16: bool) -> int:
        footprint = self._footprint(has_bfloat16)
        return footprint.weights + footprint.adapters

    def load(self, ranks: Ranks, micro_batch_tokens: int) -> Teacher:
        """Its temperature is 1, as a server's is for a prompt."""
        model = load_model(self.settings, self.facts, ModelOptions(seed=0, temperature=1.0), ranks)
        plain_tokens = self._footprint(has_bfloat16=True).plain_tokens(micro_batch_tokens)
        return Teacher(partial(MicroBatcher(model, ranks, micro_batch_tokens, plain_tokens).logprobs, "policy"))

    def _footprint(self, has_bfloat16: bool) -> Footprint:
        return Footprint(
            Shape.of(self.facts.config, self.facts.trust_remote_code),
            base_dtype(self.settings, has_bfloat16),
            self.settings.lora.rank,
            trained_adapters=0,
            frozen_adapters=1,
            packed=not why_plain(self.settings, self.facts),
            bits=quantised_bits(self.settings, self.facts.config),
        )


def _in_process(config: Config, student: ModelFacts, longest: int, stored: dict[str, Any]) -> _InProcess:
    name = str(config.algo.teacher)
    if RunFolder(Path(name)).info_file.is_file():
        raise UsageError(f"algo.teacher={name} is a run's folder. Name one of its adapters: {name}/checkpoints/step-N")
    if "/" not in name:
        raise UsageError(f"algo.teacher={name}: there is no such folder, and an id on the hub reads OWNER/NAME.")
    # A teacher without an adapter gets an empty one of rank 1, which changes nothing.
    settings = replace(
        config.model, name=name, revision=None, adapter=None, quantization=None, lora=LoraSettings(rank=1)
    )
    try:
        if inside := adapter_inside(name):
            raise UsageError(f"It holds an adapter, which would be passed over. For both, set algo.teacher={inside}")
        if base := base_of(name):
            settings = replace(settings, **base, adapter=name)
        facts = facts_for(settings, {"base_model": stored})
        check_origin(settings.adapter, facts)
        adapter_shapes(settings, facts)
    except UsageError as error:
        raise UsageError(
            f"algo.teacher={name} cannot be loaded. Below, the model means the teacher:\n{error}"
        ) from None
    own = facts.tokenizer.get_vocab()
    if unlike := [token for token, number in student.tokenizer.get_vocab().items() if own.get(token) != number]:
        raise UsageError(
            f"algo.teacher={name} has another tokenizer: {len(unlike)} tokens differ, such as {min(unlike)!r}. "
            + _SAME_TOKENIZER
        )
    widths = [each.config.get_text_config().vocab_size for each in (facts, student)]
    if widths[0] < widths[1]:
        raise UsageError(
            f"algo.teacher={name} has {widths[0]} token ids, and the student {widths[1]}. {_SAME_TOKENIZER}"
        )
    _check_context(facts.context, longest, "Choose another algo.teacher")
    return _InProcess(settings, facts)


def _check_context(context: int, needed: int, advice: str) -> None:
    if context < needed:
        raise UsageError(
            f"The teacher reads {context} tokens at most, and a prompt with its response may need {needed}. "
            f"{advice}, or lower rollout.max_new_tokens."
        )
