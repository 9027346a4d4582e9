"""Starts the scorers of a run's tasks. It needs no torch, and so neither does `grpo eval --completions`."""

from grpo_cli.config.root import Config
from grpo_cli.errors import naming_task
from grpo_cli.records import TaskName
from grpo_cli.rewards.diagnosis import GradingWatch
from grpo_cli.rewards.loading import ScorerBuilder, check_reward_arguments
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.rewards.settings import labels_of
from grpo_cli.system.concurrency import Background


def start_scorers(config: Config, background: Background) -> dict[TaskName, Scorer]:
    """Their workers start together, and end with `background`."""
    check_reward_arguments(
        config.reward, {label for task in config.mix.values() for label in labels_of(task.reward.fn)}
    )
    builder = ScorerBuilder(config.sandbox, config.train.steps, config.model.trust_remote_code)
    scorers = {}
    for name, task in config.mix.items():
        correctness = task.correctness(name)
        with naming_task(name):
            scorers[name] = builder.build(task.reward, task.has_turns, correctness, config.length_limit(name))
    for workers in builder.workers:
        background.close_at_exit(workers.close)
    for opening in [background.submit(workers.open()) for workers in builder.workers]:
        opening.result()
    for scorer in scorers.values():
        blind = [label for label, traits in scorer.users_rewards.items() if not traits.needs_answer]
        scorer.correctness.learn_who_is_blind(blind)
    return scorers


def grading_watch(config: Config, scorers: dict[TaskName, Scorer]) -> GradingWatch:
    rates = {name: task.reward.max_failure_rate for name, task in config.mix.items()}
    return GradingWatch(rates, {name: scorer.correctness for name, scorer in scorers.items()})
