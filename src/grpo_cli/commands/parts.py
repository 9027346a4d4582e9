"""Tries the parts of a training run, the user's own among them, while no weights are loaded yet."""

import logging
from typing import Any

from grpo_cli.commands.build import build_group_advantage, build_objective, build_selector
from grpo_cli.commands.preflight import Prepared
from grpo_cli.config.root import Config
from grpo_cli.errors import RunError, UsageError
from grpo_cli.reporting.dashboards import TensorBoardLog
from grpo_cli.runs import checkpoints
from grpo_cli.runs.forking import Parent
from grpo_cli.runs.identity import check_same_base
from grpo_cli.tasks.users_selector import UsersSelector
from grpo_cli.training.user_code import UsersAdvantage

log = logging.getLogger(__name__)


def check_parts(config: Config, prepared: Prepared, stored: dict[str, Any], parent: Parent | None) -> None:
    """`stored` is the run.json of the run that goes on, or of a new fork's parent."""
    algo = config.algo
    if config.logger.backend == "tensorboard":
        TensorBoardLog.check_installed()
    try:
        _call_users_parts(config, prepared)
    except RunError as error:
        raise UsageError(str(error)) from None
    doubts = [prepared.tasks[name].scorer.correctness.why_no_accuracy for name in config.trained_tasks]
    if algo.nll and all(doubts):
        message = f"algo.nll trains on correct responses, and none is known to be. {doubts[0]} Or set algo.nll=0."
        refuse(UsageError(message), stored)
    if algo.critic.init and (not stored or (parent and not parent.has_critic)):
        checkpoints.read_critic(algo.critic.init, prepared.adapter_shapes)
    if parent:
        check_same_base(
            stored, prepared.facts, is_named=bool({"model.name", "model.revision"} & {*parent.changes(config)})
        )
        checkpoints.check_fits(parent.checkpoint, prepared.adapter_shapes)
    if algo.collector == "windowed" and any(prepared.tasks[name].scorer.may_compare for name in config.trained_tasks):
        log.warning(
            "algo.collector=windowed scores each response in the step that ends it, often alone. "
            "A reward that compares the responses of a group needs another collector."
        )


def _call_users_parts(config: Config, prepared: Prepared) -> None:
    """An objective is tried as it is built."""
    build_objective(config.algo)
    trained = [task for task in prepared.tasks.values() if task.train]
    if isinstance(advantage := build_group_advantage(config.algo), UsersAdvantage):
        for task in trained:
            advantage.try_on(task.train[0], task.scorer.combination.weights, config.rollout.group_size)
    if isinstance(selector := build_selector(config, trained, {}), UsersSelector):
        selector.try_out({task.name: bool(task.scorer.correctness.order) for task in trained})


def reads_rows(config: Config) -> bool:
    """Whether a user's advantage or selector gets whole rows, any column of which may then shape training."""
    advantage = build_group_advantage(config.algo)
    return bool(config.rollout.selector) or (
        isinstance(advantage, UsersAdvantage) and "columns" in advantage.function.named
    )


def check_length(config: Config, stored: dict[str, Any], parent: Parent | None) -> None:
    """Refuses a run that would end before its policy trains."""
    algo, train = config.algo, config.train
    if parent and train.steps <= parent.step:
        way_out = "Raise train.epochs" if train.epochs else f"Set train.steps above {parent.step}"
        raise UsageError(f"The fork would take no step: its parent's {parent.step} count in its length. {way_out}.")
    if (parent or not stored) and train.needs_update and train.steps <= algo.pretrain_steps:
        raise UsageError(
            f"The policy would never train: the run's {train.steps} steps end within algo.critic.pretrain_steps="
            f"{algo.pretrain_steps}.\nRaise train.steps, or lower that. To train only a critic, set "
            "train.needs_update=false."
        )


def refuse(error: RunError, stored: dict[str, Any]) -> None:
    """Raises the error, unless the stored run was allowed to begin like that."""
    if not stored.get("accepts_doubts"):
        raise error
    log.warning("%s", error)
