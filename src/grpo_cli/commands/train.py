"""`grpo train`: starts a run, forks one, or resumes the one that its folder holds."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from grpo_cli.commands import dry_run
from grpo_cli.commands.build import (
    build_evaluator,
    build_feed,
    build_objective,
    build_trainer,
    critic_head_rate,
)
from grpo_cli.commands.parts import check_length, check_parts, reads_rows, refuse
from grpo_cli.commands.planning import plan_command
from grpo_cli.commands.preflight import Prepared
from grpo_cli.commands.request import DryRun
from grpo_cli.commands.session import Session, open_session, write_report_of
from grpo_cli.commands.teacher import FoundTeacher, find_teacher
from grpo_cli.config.checks import warn_of_too_few_steps
from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.root import Config
from grpo_cli.data.problems import columns_hash
from grpo_cli.environments.protocol import is_users_code
from grpo_cli.errors import Interrupted, RunError, UsageError
from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.memory.plan import MemoryPlan
from grpo_cli.messages import counted, first_line
from grpo_cli.model.facts import ModelFacts, weights_hash
from grpo_cli.model.model import Role
from grpo_cli.records import Metrics
from grpo_cli.reporting.dashboards import Dashboard, TensorBoardLog, WandbLog
from grpo_cli.reporting.health import Circumstances, Health
from grpo_cli.reporting.recorder import OnStep, Recorder
from grpo_cli.runs import checkpoints, history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.forking import UNFINISHED, Fork, Parent, is_fork_of
from grpo_cli.runs.history import roll_back
from grpo_cli.runs.identity import base_record, code_record, data_record
from grpo_cli.runs.integrity import ADAPTER, CRITIC, REFERENCE, mark_in_use
from grpo_cli.runs.resuming import ResumePoint, resume_point
from grpo_cli.system.plugin_settings import Plugin
from grpo_cli.system.signals import stop_before_errors
from grpo_cli.training.loop import Loop, Progress
from grpo_cli.training.settings import TrainSettings
from grpo_cli.training.trainer import Trainer

log = logging.getLogger(__name__)
_REPORT_SECONDS = 120


def train(
    config: Config, dry: DryRun | None = None, source: Path | None = None, on_step: OnStep | None = None
) -> dict[str, Any]:
    """`source` is a checkpoint to fork. A dry run is the real start-up, stopped before the weights load."""
    with ExitStack() as outermost, open_session("train", config, dry) as session:
        folder, ranks = session.folder, session.ranks
        parent = ranks.on_main(lambda: _parent(folder, source, config))
        run, step = ranks.on_main(lambda: (parent.folder, parent.step) if parent else (folder, folder.last_step()))
        stored = ranks.on_main(lambda: run.info() if step else {})
        if step and _is_gone(config.model.adapter):  # the checkpoint has all that the run took from that adapter
            session.config = replace(config, model=replace(config.model, adapter=str(run.checkpoint(step))))
        prepared = session.prepare(run if stored else None, parent)
        check_parts(config, prepared, stored, parent)
        teacher = find_teacher(config, prepared, stored, ranks, session.cleanup, is_dry=bool(dry))
        reread = [name for name, task in prepared.tasks.items() if task.is_reread]
        facts = ranks.on_main(lambda: _identity(config, prepared, teacher)) if stored or not dry else {}
        fork = Fork(parent, config, facts) if parent else None
        inherited = ranks.on_main(fork.record) if fork else {"forked_from": stored.get("forked_from")}
        config = _with_steps_of_epochs(config, prepared, inherited["forked_from"])
        schedule = _with_its_warm_up(config, stored)
        session.config = replace(session.config, train=schedule)
        session.has_reference = _has_reference(config, run.checkpoint(step) if step else None)
        check_length(config, stored, parent)
        session.lock_folder(dry)
        start = ranks.on_main(lambda: resume_point(folder, config, facts, reread))
        begin = parent.step if parent else start.step
        if dry:
            plan = plan_command("train", session.config, prepared, ranks, dry, teacher)
            return dry_run.plan("train", config, prepared, plan) | {"resumes_from": begin or None}

        outermost.enter_context(_telling_a_stop_its_progress(folder, begin))
        if start.is_finished:
            _say_how_to_extend(folder, config, start.step)
        else:
            plan = plan_command("train", session.config, prepared, ranks, teacher=teacher)
            _warn_of_a_new_decay(config, stored, begin)
            ranks.on_main(lambda: roll_back(folder, start.step))
            stored = (inherited if fork else stored) | ({"reread_at": begin} if reread else {})
            facts = facts | inherited | {"planned_steps": config.train.steps, "reread_at": stored.get("reread_at")}
            facts["warm_up"] = {"ratio": config.train.warmup_ratio, "steps": schedule.warmup_steps}
            with session.running(config, **facts):
                ranks.on_main(lambda: _keep_origins(config, prepared, folder, fork))
                _run(session, prepared, plan, teacher, begin, stored, on_step)
        return _conclusion(folder, config, replace(start, step=begin)) if ranks.is_main else {}


def _parent(folder: RunFolder, source: Path | None, config: Config) -> Parent | None:
    """What to fork, unless the folder holds that fork already, which then resumes."""
    if source is None or is_fork_of(folder, source):
        return None
    parent = Parent.named(source)
    if folder.last_step():
        raise UsageError(f"{folder.path} holds a run, which is no fork of {source}. Choose another run.dir.")
    parent.check(config)
    return parent


def _is_gone(adapter: str | None) -> bool:
    return bool(adapter and os.path.isabs(adapter) and not os.path.exists(adapter))


def _has_reference(config: Config, checkpoint: Path | None) -> bool:
    """Whether the run holds a reference adapter. A checkpoint's is kept even without a KL term, for later forks."""
    if checkpoint and (checkpoint / REFERENCE).exists():
        return True
    if not (checkpoint and _is_gone(config.model.adapter)):
        return config.has_reference_adapter
    if config.algo.kl.beta or "reference_logprobs" in build_objective(config.algo).reads:
        raise UsageError(f"The reference is the adapter that the run began with. Restore {config.model.adapter}")
    return False


def _with_its_warm_up(config: Config, stored: dict[str, Any]) -> TrainSettings:
    """A share is of the length that the run first had, or one that is extended would warm up again."""
    train, first = config.train, stored.get("warm_up") or {}
    steps = train.warmup_in(train.steps - config.algo.pretrain_steps)
    is_settled = train.warmup_ratio is not None and first.get("ratio") == train.warmup_ratio
    return replace(train, warmup_ratio=None, warmup_steps=first["steps"] if is_settled else steps)


def _identity(config: Config, prepared: Prepared, teacher: FoundTeacher | None) -> dict[str, Any]:
    """What run.json keeps of the data, the user's code, the base and the teacher."""
    trained, algo = config.trained_tasks, config.algo
    data = {name: data_record(prepared.tasks[name], task.data) for name, task in trained.items()}
    whole = {"data_fingerprint": prepared.fingerprint, "held_out": any(each["held_out"] for each in data.values())}
    rewards = [target for task in trained.values() for target in task.reward.fn if target not in BUILT_IN]
    plugins = [
        part.target for part in (algo.advantage, algo.objective, config.rollout.selector) if isinstance(part, Plugin)
    ]
    tools = [each for task in trained.values() for each in (*(task.tools or ()), task.env) if each]
    rows = [problem for name in trained for problem in prepared.tasks[name].train] if reads_rows(config) else []
    return {
        "rows_hash": columns_hash(rows, {name for problem in rows for name in problem.columns}),
        **(whole | {"tasks": data} if config.tasks else data[None]),
        **code_record([*rewards, *plugins, *filter(is_users_code, tools)], [prepared.tasks[name] for name in trained]),
        **({"teacher": teacher.record()} if teacher else {}),
        "base_model": base_record(prepared.facts),
        "reward_models": {name: weights_hash(name) for name in config.reward_models},
    }


def _keep_origins(config: Config, prepared: Prepared, folder: RunFolder, fork: Fork | None) -> None:
    """Records what the adapter is trained on, and keeps other runs from pruning the checkpoints that this one reads."""
    folder.keep_trained_questions(prepared.trained_questions)
    for checkpoint in filter(None, [config.model.adapter, config.algo.teacher]):
        mark_in_use(Path(checkpoint))
    if fork:
        fork.write(folder)


def _say_how_to_extend(folder: RunFolder, config: Config, step: int) -> None:
    if step < config.train.steps:
        log.info("%s stopped at step %d for lack of gain. Raise eval.patience to go on.", folder.path, step)
    else:
        key = "train.epochs" if config.train.epochs else "train.steps"
        log.info("%s already has %d steps. Raise %s to extend it.", folder.path, step, key)


def _progress(folder: RunFolder, resumed_from: int) -> dict[str, Any]:
    """`new_steps` tells a script whether to start the job again: one that saves no step would repeat for ever."""
    step = folder.last_step()
    return {"run_dir": str(folder.path), "steps": step, "new_steps": max(step - resumed_from, 0)}


@contextmanager
def _telling_a_stop_its_progress(folder: RunFolder, resumed_from: int) -> Iterator[None]:
    """It must end after all else, since whatever is closed on the way out may raise the stop anew, or fail by it."""
    try:
        with stop_before_errors():
            yield
    except Interrupted as stop:
        stop.progress = _progress(folder, resumed_from)
        raise


def _run(
    session: Session,
    prepared: Prepared,
    plan: MemoryPlan,
    teacher: FoundTeacher | None,
    step: int,
    stored: dict[str, Any],
    on_step: OnStep | None,
) -> None:
    """Loads the weights, builds the loop's parts as they were after `step`, and runs it. `stored` is run.json."""
    config, folder, ranks = session.config, session.folder, session.ranks
    if ranks.is_main:
        folder.metrics_file.touch()
    batcher, scheduler = session.start_model(prepared, plan)
    scheduler.watch.needs_verdicts = config.algo.nll > 0 and not stored.get("accepts_doubts")
    head_rate = critic_head_rate(config, batcher, stored)
    trainer = build_trainer(
        config, batcher, teacher.load(ranks, plan.micro_batch_tokens) if teacher else None, head_rate
    )
    ranks.on_main(
        lambda: folder.update_info(forward="packed" if batcher.model.layout else "plain", critic_head_lr=head_rate)
    )
    if ranks.is_main and not folder.info()["base_model"]["weights"]:  # they have only now been downloaded
        folder.update_info(base_model=base_record(prepared.facts))
    progress, forked_at = Progress(), (stored.get("forked_from") or {}).get("step")
    if config.algo.has_critic and config.algo.critic.init and not (folder.checkpoint(step) / CRITIC).exists():
        batcher.model.load_weights("critic", checkpoints.read_critic(config.algo.critic.init, prepared.adapter_shapes))
    if step:
        log.info("%s step %d.", "Forked at" if step == forked_at else "Resuming from", step)
        # A fork may add either. Without a KL term, the reference has never moved.
        may_lack: list[Role] = (
            ["critic", "reference"] if step == forked_at else [] if config.algo.kl.beta else ["reference"]
        )
        progress = checkpoints.restore(folder.checkpoint(step), trainer, may_lack)
        if step <= (stored.get("reread_at") or 0):
            progress = _without_unfinished_groups(progress)

    def evaluates_at(step: int) -> bool:
        return config.eval.every > 0 and (step % config.eval.every == 0 or step in (forked_at, config.train.steps))

    def gives_up_at(step: int) -> bool:
        return ranks.on_main(lambda: history.is_out_of_patience(folder, step, config.eval, config.algo.pretrain_steps))

    feed, evaluate = build_feed(config, scheduler, progress), build_evaluator(config, prepared, scheduler).evaluate
    is_evaluated = ranks.on_main(lambda: history.is_evaluated(folder, step))
    with (
        _recorder(session, evaluates_at, trainer, prepared.facts, on_step) if ranks.is_main else nullcontext() as record
    ):
        loop = Loop(scheduler, feed, trainer, evaluate, record, config.train.steps, evaluates_at, gives_up_at)
        loop.run(progress, is_evaluated)
        is_idle = ranks.on_main(lambda: history.is_an_idle_fork(folder))
        if config.train.needs_update and (is_idle or not trainer.actor.optimiser.has_had_a_gradient):
            cause = "no group had rewards that vary. `grpo rollout` shows some"
            if config.train.steps <= config.algo.pretrain_steps:
                cause = "it has ended within algo.critic.pretrain_steps. Raise train.steps"
            way_out = "If that is meant, set train.needs_update=false."
            refuse(RunError(f"The run has not updated the policy once, since {cause}.\n{way_out}"), stored)


def _without_unfinished_groups(progress: Progress) -> Progress:
    """They were begun on problems that are now read otherwise, and would be graded against others."""
    kept = {name: state for name, state in progress.collector.items() if name not in UNFINISHED}
    return replace(progress, collector=kept)


def _recorder(
    session: Session, evaluates_at: Callable[[int], bool], trainer: Trainer, facts: ModelFacts, on_step: OnStep | None
) -> Recorder:
    config, folder = session.config, session.folder
    health = Health(Circumstances(config.algo.has_critic, config.algo.has_teacher), history.metrics(folder))
    dashboard = Dashboard()
    if config.logger.backend == "tensorboard":
        dashboard = TensorBoardLog(folder)
    elif config.logger.backend == "wandb":
        dashboard = WandbLog(config.logger.wandb, resolved_settings(config), folder)
    kept = config.logger.sample_groups
    listeners = [*([_refreshing_report(folder)] if config.logger.report else []), *filter(None, [on_step])]
    return Recorder(
        folder, config.train, evaluates_at, trainer, health, dashboard, session.scorers, facts, kept, listeners
    )


def _refreshing_report(folder: RunFolder) -> OnStep:
    """Writes the page of a live run every few minutes, and less often if that would take over 1% of its time."""
    due = time.monotonic() + _REPORT_SECONDS

    def refresh(metrics: Metrics) -> None:
        nonlocal due
        if (began := time.monotonic()) >= due:
            try:
                write_report_of(folder)
            except Exception as error:  # no page is worth a run
                log.warning("The report could not be written: %s", first_line(error))
            due = began + max(_REPORT_SECONDS, 100 * (time.monotonic() - began))

    return refresh


def _has_its_report(folder: RunFolder) -> bool:
    """A signal may have stopped the report of the last steps from being written."""
    adapter = folder.checkpoint(folder.last_step()) / ADAPTER
    is_recent = folder.report_file.is_file() and folder.report_file.stat().st_mtime >= adapter.stat().st_mtime
    page = folder.report_file.read_bytes() if is_recent else b""
    return page.rstrip().endswith(b"</html>") and not _is_live(page)


def _is_live(page: bytes) -> bool:
    return b'<meta http-equiv="refresh"' in page


def _conclusion(folder: RunFolder, config: Config, start: ResumePoint) -> dict[str, Any]:
    """Writes the report, and gives the command's result."""
    if folder.last_step() < config.train.steps:
        history.warn_if_nothing_was_gained(folder)
    if config.logger.report and not (start.is_finished and _has_its_report(folder)):
        write_report_of(folder)
    if collapse := history.collapse(folder):
        log.warning("The run ends worse than it has been. %s", collapse)
    step, evaluations = folder.last_step(), history.evaluations(folder)
    result = {
        "status": "finished",
        **_progress(folder, start.step),
        "stopped_early": step < config.train.steps,
        "checkpoint": str(folder.checkpoint(step)),
        "forward": folder.info().get("forward"),
        "collapse": collapse,
    }
    first = min([*evaluations, history.forked_at(folder)])  # a fork's earlier ones may not compare
    return result | {
        name: evaluations[at] for name, at in (("eval_before", first), ("eval_after", step)) if at in evaluations
    }


def _with_steps_of_epochs(config: Config, prepared: Prepared, origin: dict[str, Any] | None) -> Config:
    """The config with the `train.steps` that its epochs come to, now that the data is known. Rewards see them too.

    Of a fork's `origin`, the prompts that its parent drew from the same data count.
    """
    if config.train.epochs is None:
        return config
    tasks = {name: task for name, task in prepared.tasks.items() if task.train}
    weights = {name: Fraction(str(task.weight)) for name, task in tasks.items()}
    # In a mix the weights decide the order, so each task takes its own number of prompts to come round.
    one_round = {name: len(task.train) * sum(weights.values()) / weights[name] for name, task in tasks.items()}
    done, drawn = (origin["step"], origin["prompts"]) if origin else (0, 0)
    own_steps = math.ceil(
        (Fraction(str(config.train.epochs)) * max(one_round.values()) - drawn) / config.rollout.prompts
    )
    steps, drawn = done + own_steps, drawn + own_steps * config.rollout.prompts
    log.info("train.epochs=%g comes to %s.", config.train.epochs, counted(steps, "step"))
    if len(tasks) > 1:
        visits = (f"{name} {float(drawn / own):.3g}" for name, own in one_round.items())
        log.info("At their weights, the tasks get these epochs: %s.", ", ".join(visits))
    warn_of_too_few_steps(config, steps)
    for task in prepared.tasks.values():
        task.scorer.limits = replace(task.scorer.limits, last_step=steps)
    return replace(config, train=replace(config.train, steps=steps))


def _warn_of_a_new_decay(config: Config, run: dict[str, Any], step: int) -> None:
    """A decay is spread over the run's length, so another length moves the rate."""
    if config.train.schedule != "constant" and run.get("planned_steps", config.train.steps) != config.train.steps:
        log.warning(
            "The %s decay was planned for %d steps, and now spans %d, so the learning rate jumps at step %d. "
            "The result will differ from that of a new run of this length.",
            config.train.schedule,
            run["planned_steps"],
            config.train.steps,
            step + 1,
        )
