"""`grpo rollout` and `grpo eval`: sample and score, with no update."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from grpo_cli.commands import dry_run
from grpo_cli.commands.build import (
    build_evaluator,
    build_group_baseline,
    build_prompts,
    build_selector,
    training_sampling,
)
from grpo_cli.commands.planning import plan_command
from grpo_cli.commands.preflight import Prepared
from grpo_cli.commands.request import DryRun
from grpo_cli.commands.session import Session, open_session, write_report_of
from grpo_cli.config import tasks
from grpo_cli.config.keys import DEFAULTS
from grpo_cli.config.root import Config
from grpo_cli.errors import RunError, UsageError
from grpo_cli.evaluation.evaluator import summarise
from grpo_cli.messages import first_line
from grpo_cli.model.model import Model
from grpo_cli.records import Group, by_task, mean
from grpo_cli.reporting.console import show_evaluation
from grpo_cli.rewards.diagnosis import doubt_about_correctness, outcome_shares, warn_if_none_is_right
from grpo_cli.rollout.rules import Plain
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.runs.checkpoints import load_adapter_of
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.identity import check_same_base
from grpo_cli.runs.integrity import check_checkpoint
from grpo_cli.runs.resuming import stored_level, stored_split
from grpo_cli.runs.samples import sample_rows
from grpo_cli.system import files
from grpo_cli.training.settings import AlgoSettings

log = logging.getLogger(__name__)


def rollout(config: Config, dry: DryRun | None = None, run: RunFolder | None = None) -> dict[str, Any]:
    """Samples whole responses to the prompts that a training run would draw first."""
    with open_session("rollout", config, dry) as session:
        prepared = _prepare(session, run)

        def sample(model: Model, scheduler: Scheduler) -> dict[str, Any]:
            scheduler.sync_weights(version=0)
            rule = Plain(build_prompts(config, build_selector(config, prepared.tasks.values(), {})))
            batch = scheduler.batch(rule, training_sampling(config), step=1)
            groups = sorted(batch.sampled, key=lambda group: (group.problem.task or "", group.problem.row))
            if doubt := doubt_about_correctness(groups):
                log.warning("%s", doubt)
            baseline = build_group_baseline(config)
            advantages = baseline.advantages(groups) if baseline else {}
            summary = summarise(groups, session.scorers) | _prospects(groups, config.algo)
            for task, own in summary.get("tasks", {}).items():
                own |= _prospects(by_task(groups)[task], config.algo)
            return _kept(session, summary, sample_rows(groups, advantages))

        return _run(session, prepared, sample, dry)


def _prospects(groups: Sequence[Group], algo: AlgoSettings) -> dict[str, Any]:
    """What the groups say of training. `useful` is the share that would give a gradient, where not all do."""
    useful = mean(group.rewards_vary if algo.collector == "dynamic" else not group.tied for group in groups)
    return {
        "shares": outcome_shares(groups) | {"useful": useful if algo.compares_responses else None},
        "pass_rates": [mean(episode.score.correct for episode in group.episodes) for group in groups],
    }


def eval_model(
    config: Config, dry: DryRun | None = None, run: RunFolder | None = None, every_checkpoint: bool = False
) -> dict[str, Any]:
    """Evaluates a model, an adapter, or one or all of a run's checkpoints, on every task."""
    with open_session("eval", config, dry) as session:
        prepared, folder, ranks = _prepare(session, run), session.folder, session.ranks
        if run:
            _check_names_a_test(run, config, prepared)

        def evaluate(scheduler: Scheduler, version: int) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
            scheduler.sync_weights(version)
            summary, groups = build_evaluator(session.config, prepared, scheduler).evaluate()
            first = next((group for group in groups if group.prompt_ids), groups[0])
            shown = prepared.tasks[first.problem.task].chat.reader.decode_all(first.prompt_ids_of(first.episodes[0]))
            return summary | {"first_prompt": shown}, sample_rows(groups, {})

        def evaluate_one(model: Model, scheduler: Scheduler) -> dict[str, Any]:
            summary, samples = evaluate(scheduler, version=0)
            warn_if_none_is_right(summary)
            return _kept(session, summary, samples)

        def evaluate_all(model: Model, scheduler: Scheduler) -> dict[str, Any]:
            """The base and the engine load once, and the adapters take turns."""
            assert run
            summaries = []
            ranks.on_main(lambda: folder.update_info(evaluated_run=str(run.path)))
            for step in ranks.on_main(lambda: run.steps_in("checkpoints")):
                if any(ranks.gather(not _loads(run, step, model))):
                    continue
                summary, samples = evaluate(scheduler, version=step)
                summaries.append({"step": step, "adapter": str(run.checkpoint(step))} | summary)
                if ranks.is_main:
                    folder.write_evaluation(step, summary, samples)
                    show_evaluation(step, summary)
            if ranks.is_main:
                files.write_json(folder.path / "summary.json", {"checkpoints": summaries})
            return {"checkpoints": summaries}

        result = _run(session, prepared, evaluate_all if every_checkpoint else evaluate_one, dry)
        if "checkpoints" in result:
            report = write_report_of(folder) if config.logger.report else None
            result["report"] = report and str(report)
        return result


def _loads(run: RunFolder, step: int, model: Model) -> bool:
    """Makes a checkpoint the policy. A live run may have pruned it meanwhile, and the curve then does without it."""
    try:
        check_checkpoint(run, step, with_state=False)
        load_adapter_of("policy", run.checkpoint(step), model)
    except (RunError, OSError) as error:
        log.warning("Step %d is left out. %s", step, first_line(error))
        return False
    return True


def _kept(session: Session, summary: dict[str, Any], samples: Iterable[dict[str, Any]]) -> dict[str, Any]:
    if session.ranks.is_main:
        session.folder.write_result(summary, samples)
    return {"adapter": session.config.model.adapter} | summary


def _prepare(session: Session, run: RunFolder | None) -> Prepared:
    """With a run, its base is checked too."""
    config, prepared = session.config, session.prepare(run)
    if run:
        own = stored_level(run).values
        is_named = (config.model.name, config.model.revision) != (own["model.name"], own.get("model.revision"))
        session.ranks.on_main(lambda: check_same_base(run.info_if_readable(), prepared.facts, is_named))
    return prepared


def _check_names_a_test(run: RunFolder, config: Config, prepared: Prepared) -> None:
    """Refuses other training data, of which only a held-out tenth would be evaluated."""
    before = tasks.expanded(DEFAULTS | stored_level(run).values)
    for name, task in config.mix.items():
        section, data, own = f"tasks.{name}.data" if name else "data", task.data, prepared.tasks[name]
        train, stored = before.get(f"{section}.train"), stored_split(run, name, config)
        same_problems = data.eval is None and (own.is_reread or (stored and stored.is_of(own.fingerprint)))
        if train and data.train != train and data.eval == before.get(f"{section}.eval") and not same_problems:
            raise UsageError(
                f"{section}.train names training data. To evaluate the run on it, write {section}.eval={data.train}"
            )


def _run(
    session: Session, prepared: Prepared, work: Callable[[Model, Scheduler], dict[str, Any]], dry: DryRun | None
) -> dict[str, Any]:
    config, folder, is_main = session.config, session.folder, session.ranks.is_main
    plan = plan_command(session.command, config, prepared, session.ranks, dry)
    session.lock_folder(dry)
    if dry:
        return dry_run.plan(session.command, config, prepared, plan)
    with session.running(config, data_fingerprint=prepared.fingerprint):
        session.ranks.on_main(folder.clear_result)
        batcher, scheduler = session.start_model(prepared, plan)
        found = work(batcher.model, scheduler)
    return {"status": "finished", "run_dir": str(folder.path), "model": config.model.name} | found if is_main else {}
