"""Builds the parts of a run from its config: the model, the engine, the batch rule, the trainer and the evaluator."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpo_cli.algorithms.advantages import GroupAdvantage
from grpo_cli.algorithms.loss import PolicyLoss
from grpo_cli.algorithms.objectives import Objective
from grpo_cli.commands.preflight import Prepared
from grpo_cli.config.root import Config
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Decoding, Engine, Repetition
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.evaluation.evaluator import Evaluator
from grpo_cli.memory.plan import MemoryPlan
from grpo_cli.model.facts import ModelFacts
from grpo_cli.model.loading import ModelOptions, load_model
from grpo_cli.model.model import Model, Role
from grpo_cli.records import TaskName
from grpo_cli.rewards.loading import weights_by_label
from grpo_cli.rollout.episode import Sampling
from grpo_cli.rollout.feeds import BatchFeed, Feed, PoolFeed
from grpo_cli.rollout.pool import Pool
from grpo_cli.rollout.rules import BatchRule, Dynamic, InRounds, Plain, Prompts, Refill, TokenBudget, Windowed
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.settings import build_part
from grpo_cli.system.plugin_settings import Plugin
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.selection import Selector
from grpo_cli.tasks.settings import EvalSampling
from grpo_cli.tasks.task import Task
from grpo_cli.tasks.users_selector import UsersSelector
from grpo_cli.training.actor import Actor
from grpo_cli.training.credit import GroupBaseline, Teacher
from grpo_cli.training.critic import Critic, value_head_rate
from grpo_cli.training.loop import Progress
from grpo_cli.training.micro_batches import MicroBatcher
from grpo_cli.training.optimiser import Optimiser
from grpo_cli.training.settings import GROUP_ADVANTAGES, OBJECTIVES, AlgoSettings, TrainSettings
from grpo_cli.training.trainer import Trainer
from grpo_cli.training.user_code import UsersAdvantage, UsersFunction, UsersObjective


def build_model(
    config: Config, facts: ModelFacts, ranks: Ranks, training: bool = True, has_reference: bool | None = None
) -> Model:
    """Loads the base with the adapters that the algorithm needs. Sampling alone needs only the policy's."""
    if not training:
        return load_model(config.model, facts, ModelOptions(config.seed, config.rollout.temperature), ranks)
    roles: list[Role] = ["policy"]
    if config.has_reference_adapter if has_reference is None else has_reference:
        roles.append("reference")
    if config.algo.has_critic:
        roles.append("critic")
    train = config.train
    options = ModelOptions(
        config.seed,
        config.rollout.temperature,
        tuple(roles),
        train.activation_checkpointing,
        train.fsdp,
        config.model.compile,
    )
    return load_model(config.model, facts, options, ranks)


def build_engine(config: Config, facts: ModelFacts, plan: MemoryPlan, model: Model, ranks: Ranks, run: Path) -> Engine:
    match plan.engine:
        case "vllm":
            return VllmEngine(config.sampler.vllm, facts, plan, model, ranks)
        case "vllm_server":
            from grpo_cli.engines.vllm_server import ServerEngine  # the only one that needs an HTTP client

            rank, group_size = plan.footprint.lora_rank, config.rollout.group_size
            return ServerEngine(config.sampler.server, facts, rank, model, ranks, run, group_size)
        case "transformers":
            return EmbeddedEngine.as_planned(model, facts.stop_ids, plan)


def training_sampling(config: Config) -> Sampling:
    return Sampling(
        Decoding(config.rollout.temperature),
        config.rollout.max_new_tokens,
        config.algo.overlong,
        stop=config.stop_strings,
        repetition=Repetition(config.rollout.max_repeats) if config.rollout.max_repeats else None,
        own_limits=_own_limits(config),
    )


def _own_limits(config: Config) -> dict[TaskName, int]:
    return {name: task.max_new_tokens for name, task in config.mix.items() if task.max_new_tokens}


def build_selector(config: Config, tasks: Iterable[Task], saved: dict[str, Any]) -> Selector:
    if plugin := config.rollout.selector:
        return UsersSelector(tasks, config.seed, saved, plugin, config.rollout.group_size)
    return Selector(tasks, config.seed, saved)


def build_prompts(config: Config, selector: Selector) -> Prompts:
    return Prompts(selector, config.seed, config.rollout.prompts, config.rollout.group_size)


def build_rule(config: Config, selector: Selector, saved: dict[str, Any]) -> BatchRule:
    """The rule that `algo.collector` names, in the state that a checkpoint has saved."""
    algo, prompts = config.algo, build_prompts(config, selector)
    match algo.collector:
        case "plain":
            return Plain(prompts)
        case "dynamic":
            return Dynamic(prompts, algo.rounds, saved)
        case "refill":
            return Refill(prompts, algo.rounds)
        case "budget":
            return TokenBudget(prompts, algo.budget, algo.rounds.max, config.updates, algo.overlong, saved)
        case "windowed":
            return Windowed(prompts, _window(config), saved)


def _window(config: Config) -> int:
    """T-PPO's, or 0 for another collector."""
    if config.algo.collector != "windowed":
        return 0
    return config.algo.window or math.ceil(config.max_new_tokens / 3)


def build_feed(config: Config, scheduler: Scheduler, progress: Progress) -> Feed:
    """Where the batches come from: a standing pool if tokens may be stale, in the state that a checkpoint has saved."""
    saved, sampling, last_step = progress.collector, training_sampling(config), config.train.steps
    selector = build_selector(config, scheduler.tasks.values(), saved)
    rule = build_rule(config, selector, saved)
    if config.rollout.staleness and isinstance(rule, InRounds):
        return PoolFeed(scheduler, Pool(rule, config.rollout.staleness, progress.step + 1), sampling, last_step, saved)
    # T-PPO's windows keep an engine full by themselves, and only servers gain by sampling them ahead.
    ahead = min(config.rollout.staleness, 1) if scheduler.engine.has_own_devices else 0
    return BatchFeed(scheduler, selector, rule, sampling, last_step, ahead)


def build_objective(algo: AlgoSettings) -> Objective:
    if isinstance(algo.objective, Plugin):
        return UsersObjective.tried(UsersFunction(algo.objective.target, algo.objective.settings))
    return build_part(OBJECTIVES[algo.objective], algo)


def build_group_advantage(algo: AlgoSettings) -> GroupAdvantage | None:
    """None where a critic or a teacher gives the advantages."""
    if isinstance(algo.advantage, Plugin):
        function = UsersFunction(algo.advantage.target, algo.advantage.settings, UsersAdvantage.OFFERED)
        return UsersAdvantage(function=function)
    return build_part(GROUP_ADVANTAGES[algo.advantage], algo) if algo.compares_responses else None


def build_group_baseline(config: Config) -> GroupBaseline | None:
    algo, advantage = config.algo, build_group_advantage(config.algo)
    weights = {name: weights_by_label(task.reward, task.has_turns) for name, task in config.mix.items()}
    return (
        GroupBaseline(advantage, algo.rescale, weights if algo.per_reward else None, algo.overlong.factor)
        if advantage
        else None
    )


def build_trainer(
    config: Config, batcher: MicroBatcher, teacher: Teacher | None = None, head_rate: float | None = None
) -> Trainer:
    algo, train = config.algo, config.train
    loss = PolicyLoss(build_objective(algo), algo.kl, algo.mismatch, algo.entropy)
    optimiser = Optimiser(
        batcher.model, "policy", batcher.ranks, train, train.lr, train.max_grad_norm, idle_steps=algo.pretrain_steps
    )
    actor = Actor(batcher, loss, optimiser)
    baseline: GroupBaseline | Critic | Teacher
    if of_groups := build_group_baseline(config):
        baseline = of_groups
    elif algo.has_teacher:
        assert teacher
        baseline = teacher
    else:
        baseline = _critic(algo, train, batcher, head_rate)
    return Trainer(
        algo, actor, baseline, config.updates, config.rollout.max_new_tokens, config.seed, _window(config), train.passes
    )


def critic_head_rate(config: Config, batcher: MicroBatcher, run: dict[str, Any]) -> float | None:
    """The value head's own rate, if it has one. `auto` is settled when a run begins, and kept in its run.json."""
    critic = config.algo.critic
    if critic.head_lr != "auto":
        return critic.head_lr
    if critic.lr or not config.algo.has_critic:
        return None
    return run["critic_head_lr"] if "critic_head_lr" in run else max(config.train.lr, value_head_rate(batcher))


def _critic(algo: AlgoSettings, train: TrainSettings, batcher: MicroBatcher, head_rate: float | None) -> Critic:
    rate = algo.critic.lr or train.lr
    optimiser = Optimiser(batcher.model, "critic", batcher.ranks, train, rate, algo.critic.max_grad_norm, head_rate)
    return Critic(batcher, algo.gae, optimiser, algo.critic.clip, algo.pretrain_steps, algo.critic.trusted_at)


def build_evaluator(config: Config, prepared: Prepared, scheduler: Scheduler) -> Evaluator:
    limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
    limits = {name: config.eval_length_limit(name) for name in config.mix}
    ways: dict[TaskName, EvalSampling] = {None: config.eval} | {name: task.eval for name, task in config.mix.items()}
    decodings = {name: Decoding(config.eval_temperature(name), own.top_p, own.top_k) for name, own in ways.items()}
    sampling = {
        name: Sampling(own, limit, stop=config.stop_strings, own_limits=limits) for name, own in decodings.items()
    }
    facts = {
        name: {"trained_on": prepared.overlap[name], "left_out": task.left_out_of_the_test}
        for name, task in prepared.tasks.items()
    }
    has_own_ways = any(own != build_part(EvalSampling, config.eval) for name, own in ways.items() if name)
    samples = {name: own.samples or 1 for name, own in ways.items()}
    return Evaluator(scheduler, sampling, samples, config.seed, facts, has_own_ways)
