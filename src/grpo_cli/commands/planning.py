"""Plans a command for this machine, before any weights load: its engine, and its memory."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from grpo_cli.commands.preflight import Prepared, evaluates
from grpo_cli.commands.request import DryRun
from grpo_cli.commands.teacher import FoundTeacher
from grpo_cli.config.root import Config
from grpo_cli.engines.checks import check_installed
from grpo_cli.engines.vllm_params import HIGHEST_TEMPERATURE, REFUSE_FLOAT16, server_address
from grpo_cli.errors import UsageError
from grpo_cli.graders.classifier import footprint
from grpo_cli.memory.cards import CUDA_CONTEXT, Card, card_of, named_card
from grpo_cli.memory.footprint import Footprint, Shape
from grpo_cli.memory.plan import EngineName, MemoryPlan, Workload, _need, plan_memory
from grpo_cli.messages import warn_once
from grpo_cli.model.adapters import largest_rank
from grpo_cli.model.facts import ModelFacts, check_tensors, fault_in_weights
from grpo_cli.model.loading import base_dtype, why_plain
from grpo_cli.model.quantisation import quantised_bits
from grpo_cli.rollout.rules import MAX_ROUND
from grpo_cli.system import files
from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demand:
    """What the data asks of the memory. Lengths are in tokens."""

    mean_prompt: float
    longest_prompt: int
    eval_problems: int = 0


def plan_command(
    command: str,
    config: Config,
    prepared: Prepared,
    ranks: Ranks,
    dry: DryRun | None = None,
    teacher: FoundTeacher | None = None,
) -> MemoryPlan:
    """The memory plan. All ranks must split an update alike, so it is made for the fullest of their cards."""
    count = max(ranks.size, dry.ranks if dry else 1)
    if dry and dry.card:
        card: Card | None = named_card(dry.card, count)
    else:
        cards = ranks.gather(card_of(ranks.device))
        card = min(filter(None, cards), key=lambda card: card.free, default=None)
        check_installed(engine_for(config, prepared.facts, card, command), on_gpu=card is not None)
    if card:
        others = {"the teacher": teacher.bytes_on_card(card.has_bfloat16) if teacher else 0}
        others["the reward model"] = reward_models_bytes(config, card, are_loaded=not (dry and dry.card))
        if names := " and ".join(name for name, taken in others.items() if taken):
            card = replace(card, name=f"{card.name}, beside {names}", free=max(card.free - sum(others.values()), 0))
    check_servers(command, config, prepared, ranks)
    _check_model(command, config, prepared, count, dry)
    if command != "eval" and count > config.rollout.prompts:
        log.warning("Only %d of %d ranks will sample. Raise rollout.prompts.", config.rollout.prompts, count)
    tasks = prepared.tasks.values()
    weights = [len(each.eval) if command == "eval" else each.weight for each in tasks]
    demand = Demand(
        mean_prompt=fmean([fmean(each.prompt_lengths) for each in tasks], weights),
        longest_prompt=max(each.longest_prompt for each in tasks),
        eval_problems=sum(len(each.eval) for each in tasks),
    )
    return plan_for(command, config, prepared.facts, demand, card, count)


def _check_model(command: str, config: Config, prepared: Prepared, ranks: int, dry: DryRun | None) -> None:
    """Refuses now what starting the ranks or loading the model would."""
    gpus = torch.cuda.device_count()
    if dry and not dry.card and 0 < gpus < dry.ranks:
        raise UsageError(f"There are more ranks than GPUs: use at most {gpus} on this node.")
    is_sharded = command == "train" and config.train.fsdp and ranks > 1
    if is_sharded and (reason := why_plain(config.model, prepared.facts)):
        raise UsageError(f"train.fsdp needs the fast path, but {reason}. Set train.fsdp=false.")
    is_quantised = quantised_bits(config.model, prepared.facts.config)
    if is_sharded and is_quantised:
        raise UsageError("train.fsdp cannot shard a quantised base. Set train.fsdp=false, or use the full base.")
    if config.sampler.engine == "vllm_server" and is_quantised:
        log.warning(
            "A server with the full base samples from a slightly different model than the quantised one that is "
            "trained. That is corrected only in part. Use sampler=transformers to avoid it."
        )
    if dry and (fault := fault_in_weights(prepared.facts)):
        if not dry.card:
            raise UsageError(fault)
        log.warning("%s A plan for another machine needs no weights, but the run itself would be refused.", fault)
    elif dry:
        check_tensors(prepared.facts)


def plan_for(
    command: str, config: Config, facts: ModelFacts, demand: Demand, card: Card | None, ranks: int = 1
) -> MemoryPlan:
    trains, algo = command == "train", config.algo
    footprint = Footprint(
        Shape.of(facts.config, facts.trust_remote_code),
        base_dtype(config.model, has_bfloat16=bool(card and card.has_bfloat16)),
        largest_rank(config.model),
        trained_adapters=(2 if algo.has_critic else 1) if trains else 0,
        frozen_adapters=1 if config.has_reference_adapter or not trains else 0,
        checkpointing=config.train.activation_checkpointing,
        packed=not why_plain(config.model, facts),
        shards=ranks if trains and config.train.fsdp else 1,
        bits=quantised_bits(config.model, facts.config),
    )
    settings = replace(config.sampler, engine=engine_for(config, facts, card, command))
    workload = _workload(command, config, facts, demand, ranks)
    plan = plan_memory(card, footprint, workload, settings, config.train.micro_batch_tokens)
    if card and not plan.fits:
        log.warning("This may run out of memory. %s %s", _need(plan), _advice(config, plan))
    return plan


def reward_models_bytes(config: Config, card: Card, are_loaded: bool) -> int:
    """What they will still take from the card. Each has a process of its own, which starts before the plan."""
    longest = _longest_prompt_allowed(config) + config.longest_response + config.usual_observed_tokens
    sizes = (
        footprint(name, config.model.trust_remote_code, card.has_bfloat16, longest) for name in config.reward_models
    )
    return sum(one_pass if are_loaded else one_pass + weights + CUDA_CONTEXT for weights, one_pass in sizes)


def _longest_prompt_allowed(config: Config) -> int:
    return max(task.data.max_prompt_tokens for task in config.mix.values())


def _workload(command: str, config: Config, facts: ModelFacts, demand: Demand, ranks: int) -> Workload:
    def per_rank(prompts: int, samples: int) -> int:
        return math.ceil(prompts / ranks) * samples

    rollout, algo = config.rollout, config.algo
    is_pooled = command == "train" and config.has_pool
    samples = max(task.eval.samples or 1 for task in config.mix.values())
    evaluated = per_rank(demand.eval_problems, samples)
    if command == "eval":
        rows, most_rows, group_size, limit = evaluated, evaluated, samples, config.eval_max_new_tokens
    else:
        grows = command == "train" and algo.collector == "dynamic" and algo.rounds.adaptive
        rows, group_size, limit = (
            per_rank(rollout.prompts, rollout.group_size),
            rollout.group_size,
            config.max_new_tokens,
        )
        most_rows = max(per_rank(MAX_ROUND * rollout.prompts, group_size) if grows else rows, evaluated)
        if is_pooled:  # one step's rows would save few passes where most responses come near the limit
            most_rows = max(most_rows, 2 * rows)
    prompt_limit = max(_longest_prompt_allowed(config), demand.longest_prompt)  # an evaluation takes any that fits
    return Workload(
        rows=rows,
        most_rows=max(most_rows, 4),  # the start-up check samples four
        group_size=group_size,
        mean_prompt=demand.mean_prompt,
        longest_prompt=demand.longest_prompt,
        response_limit=limit + config.usual_observed_tokens,
        sequence_limit=min(prompt_limit + config.longest_response + config.observed_tokens + 1, facts.context),
        is_pooled=is_pooled,
    )


def _advice(config: Config, plan: MemoryPlan) -> str:
    if plan.sampler > plan.sampler_in_update + plan.activations:
        if plan.engine == "transformers":
            return "Lower sampler.max_rows or rollout.max_new_tokens."
        return "Lower sampler.vllm.kv_cache_gib or rollout.max_new_tokens, or use sampler=vllm_server on another GPU."
    if plan.sampler_in_update == plan.sampler > 0:
        return "Set sampler.vllm.sleep=true."
    if not config.train.activation_checkpointing:
        return "Set train.activation_checkpointing=true."
    return "Lower train.micro_batch_tokens or rollout.max_new_tokens."


def engine_for(config: Config, facts: ModelFacts, card: Card | None, command: str = "train") -> EngineName:
    """The engine that will sample. `auto` is vLLM on a GPU, unless vLLM cannot do this run."""
    engine = config.sampler.engine
    if engine == "transformers" or (engine == "auto" and card is None):
        return "transformers"
    reason = _why_not_vllm(config, facts, card, command)
    if engine != "auto":
        if reason:
            raise UsageError(f"{reason}\nUse sampler=transformers.")
        return engine
    if reason and not config.model.quantization:
        warn_once(log, f"{reason} So sampler=transformers is used.", logging.INFO)
    return "transformers" if reason else "vllm"


def _why_not_vllm(config: Config, facts: ModelFacts, card: Card | None, command: str) -> str | None:
    temperatures = {"rollout.temperature": config.rollout.temperature}  # at which every command checks the engine
    if evaluates(config, command):
        temperatures["eval.temperature"] = max(map(config.eval_temperature, config.mix))
    for key, temperature in temperatures.items():
        if temperature > HIGHEST_TEMPERATURE:
            return f"vLLM takes no temperature above {HIGHEST_TEMPERATURE:g}, and {key} is {temperature:g}."
    if config.sampler.engine == "vllm_server":
        return None
    if quantised_bits(config.model, facts.config):
        return (
            "vLLM cannot hold a base that bitsandbytes has quantised. "
            "The full base with sampler.vllm.share_base=true would take one copy."
        )
    kinds = {facts.config.model_type, facts.config.get_text_config().model_type}
    if card and not card.has_bfloat16 and kinds & set(REFUSE_FLOAT16):
        return f"vLLM does not run {facts.config.model_type} in float16, and the GPU ({card.name}) has no bfloat16."
    return None


def check_servers(command: str, config: Config, prepared: Prepared, ranks: Ranks) -> None:
    """Refuses a server that could not hold the run's sequences."""
    if config.sampler.engine != "vllm_server":
        return
    limits = [config.max_new_tokens] if command != "eval" else []
    response = max(limits + [config.eval_max_new_tokens] * evaluates(config, command))
    tasks = prepared.tasks.values()
    # What an environment adds to a prompt, or answers, is only bounded, and few episodes come near the bound.
    known = max(max(each.prompt_lengths) if each.trial.opening else each.longest_prompt for each in tasks)
    possible = max(each.longest_prompt for each in tasks) + config.observed_tokens
    sequence, episode = (min(prompt + response, prepared.facts.context) for prompt in (known, possible))
    key = "rollout.max_new_tokens" if response == config.max_new_tokens else "eval.max_new_tokens"
    ranks.on_main(lambda: _check_limits_of_servers(config, sequence, episode, key))


def _check_limits_of_servers(config: Config, longest_sequence: int, longest_episode: int, length_key: str) -> None:
    """A server that does not answer passes, since it may be starting."""
    from grpo_cli.engines.vllm_client import longest_sequence_of

    settings = config.sampler.server
    if settings.adapter_dir:
        files.check_writable(Path(settings.adapter_dir), "sampler.server.adapter_dir")
    for url in map(server_address, settings.urls):
        if not (limit := longest_sequence_of(url, settings)):
            continue
        takes = f"The vLLM server {url} takes {limit} tokens at most"
        if limit < longest_sequence:
            raise UsageError(
                f"{takes}, and a prompt with its response may need {longest_sequence}.\n"
                f"Raise its --max-model-len, or lower {length_key} or data.max_prompt_tokens."
            )
        if limit < longest_episode:
            way_out = f"--max-model-len {longest_episode} holds any, and rollout.max_observation_tokens bounds them"
            warn_once(log, f"{takes}. An episode that grows longer stops the run: {way_out}.")
