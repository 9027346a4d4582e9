"""`grpo rollout` and `grpo eval`: sample and score, with no update."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from grpo_cli.commands import dry_run
from grpo_cli.commands.build import build_evaluator, build_group_baseline, build_prompts, training_sampling
from grpo_cli.commands.planning import DryRun, plan_command
from grpo_cli.commands.preflight import Prepared, prepare
from grpo_cli.commands.scorers import start_scorers
from grpo_cli.commands.session import Session, open_session
from grpo_cli.config.compose import compose
from grpo_cli.config.root import Config
from grpo_cli.data.settings import DataSettings
from grpo_cli.errors import UsageError
from grpo_cli.evaluation.evaluator import summarise
from grpo_cli.records import Group, by_task, mean
from grpo_cli.rewards.diagnosis import doubt_about_correctness, outcome_shares
from grpo_cli.rollout.rules import Plain
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.identity import check_same_base
from grpo_cli.runs.resuming import stored_level
from grpo_cli.runs.samples import sample_rows
from grpo_cli.system.concurrency import Background
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.selection import Selector
from grpo_cli.training.settings import AlgoSettings

log = logging.getLogger(__name__)

Found = tuple[dict[str, Any], list[dict[str, Any]]]  # the summary, and the sample rows


def rollout(config: Config, dry: DryRun | None = None, run: RunFolder | None = None) -> dict[str, Any]:
    """Samples whole responses to the prompts that a training run would draw first."""
    with open_session("rollout", config, dry) as session:
        prepared = _prepare(session, run)

        def sample(scheduler: Scheduler) -> Found:
            rule = Plain(build_prompts(config, Selector(prepared.tasks.values(), config.seed, {})))
            batch = scheduler.batch(rule, training_sampling(config), step=1)
            groups = sorted(batch.sampled, key=lambda group: (group.problem.task or "", group.problem.row))
            if doubt := doubt_about_correctness(groups):
                log.warning("%s", doubt)
            baseline = build_group_baseline(config)
            advantages = baseline.advantages(groups) if baseline else {}
            summary = summarise(groups, config.judged_tasks) | _prospects(groups, config.algo)
            for task, own in summary.get("tasks", {}).items():
                own |= _prospects(by_task(groups)[task], config.algo)
            return summary, sample_rows(groups, advantages)

        return _run(session, prepared, sample, dry)


def _prospects(groups: Sequence[Group], algo: AlgoSettings) -> dict[str, Any]:
    """What the groups say of training. `useful` is the share that would give a gradient, where not all do."""
    useful = mean(group.outcome == "mixed" if algo.collector == "dynamic" else not group.tied for group in groups)
    return {
        "shares": outcome_shares(groups) | {"useful": useful if algo.compares_responses else None},
        "pass_rates": [mean(episode.score.correct for episode in group.episodes) for group in groups],
    }


def eval_model(config: Config, dry: DryRun | None = None, run: RunFolder | None = None) -> dict[str, Any]:
    """Evaluates a model, an adapter or a run's checkpoint on every task."""
    with open_session("eval", config, dry) as session:
        prepared = _prepare(session, run)
        if run:
            prepared = _checked_against_training(run, session, prepared)

        def evaluate(scheduler: Scheduler) -> Found:
            summary, groups = build_evaluator(config, scheduler).evaluate()
            return summary, sample_rows(groups, {})

        return _run(session, prepared, evaluate, dry)


def _prepare(session: Session, run: RunFolder | None) -> Prepared:
    """With a run, its base is checked too."""
    config, prepared = session.config, session.prepare(run)
    if run:
        own = _run_config(run, config.model.adapter).model
        is_named = (config.model.name, config.model.revision) != (own.name, own.revision)
        session.ranks.on_main(lambda: check_same_base(run.info_if_readable(), prepared.facts, is_named))
    return prepared


def _run_config(run: RunFolder, adapter: str | None) -> Config:
    """The run's own settings, with this adapter. The one that it began from may be gone."""
    level = stored_level(run)
    level.values["model.adapter"] = adapter
    return compose(base=level)


def _checked_against_training(run: RunFolder, session: Session, prepared: Prepared) -> Prepared:
    """Where a test is not the run's own, counts how much of it the run was trained on."""
    config = session.config
    trained_with, info, is_own_test = _run_config(run, config.model.adapter), run.info_if_readable(), True
    for name, task in config.mix.items():
        stored = info if name is None else info.get("tasks", {}).get(name, {})
        data, before = task.data, trained_with.mix[name].data if name in trained_with.mix else DataSettings()
        own = prepared.tasks[name]
        same_problems = data.eval is None and (own.is_reread or own.fingerprint == stored.get("data_fingerprint"))
        if before.train and data.train != before.train and data.eval == before.eval and not same_problems:
            section = f"tasks.{name}.data" if name else "data"
            raise UsageError(
                f"{section}.train names training data. To evaluate the run on it, write {section}.eval={data.train}"
            )
        if data.eval is None and not same_problems and stored.get("data_fingerprint"):
            log.warning(
                "The problems of %s differ from the run's, so the run may have trained on those held out now.",
                data.train,
            )
        same_test = (data.eval, data.seed, data.holdout) == (before.eval, before.seed, before.holdout)
        is_own_test &= same_test and (data.eval is not None or stored.get("held_out", False))
    if is_own_test:
        return prepared
    try:
        with Background() as background:
            scorers, alone = start_scorers(trained_with, background), Ranks(session.ranks.device)
            trained = prepare("rollout", replace(trained_with, model=config.model), scorers, background, alone, run)
        return prepared.with_overlap(trained.train)
    except UsageError:
        log.warning("The run's training data cannot be read here, so its overlap with this test is unknown.")
        return prepared


def _run(
    session: Session, prepared: Prepared, work: Callable[[Scheduler], Found], dry: DryRun | None
) -> dict[str, Any]:
    config, folder, is_main = session.config, session.folder, session.ranks.is_main
    plan = plan_command(session.command, config, prepared, session.ranks, dry)
    session.lock_folder(dry)
    if dry:
        return dry_run.plan(session.command, config, prepared, plan)
    with session.running(data_fingerprint=prepared.fingerprint):
        scheduler = session.start_model(prepared, plan)[1]
        scheduler.sync_weights(version=0)
        summary, samples = work(scheduler)
        if is_main:
            folder.write_result(summary, samples)
    evaluated = {"model": config.model.name, "adapter": config.model.adapter}
    return {"status": "finished", "run_dir": str(folder.path)} | evaluated | summary if is_main else {}
