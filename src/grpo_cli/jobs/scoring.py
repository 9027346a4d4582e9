"""`grpo rollout` and `grpo eval`: sample and score, with no update."""

import logging
from collections.abc import Callable
from typing import Any

from grpo_cli.config.compose import compose
from grpo_cli.config.schema import Algo, Config
from grpo_cli.errors import UsageError
from grpo_cli.evaluation.evaluate import evaluate
from grpo_cli.evaluation.summary import mean, outcome_shares, summarise
from grpo_cli.jobs import dry_run
from grpo_cli.jobs.preflight import Prepared, count_overlap, prepare
from grpo_cli.jobs.session import DryRun, Session, open_session
from grpo_cli.records import Group
from grpo_cli.rewards.grader import Grader
from grpo_cli.rollout.rules import Collector
from grpo_cli.rollout.turn_loop import Generator
from grpo_cli.runs.folder import RunFolder
from grpo_cli.tasks.data.splits import Stream
from grpo_cli.training.estimate import group_advantages

log = logging.getLogger(__name__)

Scored = tuple[dict[str, Any], list[Group]]


def rollout(config: Config, dry: DryRun | None = None, run: RunFolder | None = None) -> dict[str, Any]:
    """Whole responses to the prompts that a training run would draw first."""
    with open_session("rollout", config, dry) as session:
        held_out = run.info()["held_out"] if run else config.holds_out
        prepared = prepare(config, session.grader, train=True, evaluate=False, held_out=held_out)

        def sample(generator: Generator) -> Scored:
            groups = Collector(config, Stream(prepared.train, config.seed), generator).plain(step=1).sampled
            groups.sort(key=lambda group: group.problem.row)
            for response, advantage in group_advantages(groups, config.algo):
                response.advantage = advantage
            rates = [mean(response.score.correct for response in group.completions) for group in groups]
            shares = outcome_shares(groups) | {"useful": _useful_share(groups, config.algo)}
            return summarise(groups, config) | {"shares": shares, "pass_rates": rates}, groups

        return _run(session, prepared, sample, dry)


def _useful_share(groups: list[Group], algo: Algo) -> float | None:
    """Of the groups that would give this algorithm a gradient. With a critic, that does not depend on groups."""
    if algo.has_critic:
        return None
    return mean(group.outcome == "mixed" if algo.collector == "dynamic" else not group.tied for group in groups)


def eval_model(config: Config, dry: DryRun | None = None, run: RunFolder | None = None) -> dict[str, Any]:
    with open_session("eval", config, dry) as session:
        prepared = prepare(config, session.grader, train=False, evaluate=True, held_out=True)
        if run:
            _check_against_training(run, config, prepared, session.grader)
        return _run(session, prepared, lambda generator: evaluate(generator, prepared.eval, config), dry)


def _check_against_training(run: RunFolder, config: Config, prepared: Prepared, grader: Grader) -> None:
    """Where the test is not the run's own, counts how much of it the run was trained on."""
    stored, info, data = run.settings(), run.info(), config.data
    same_problems = data.eval is None and prepared.fingerprint == info["data_fingerprint"]
    if data.train != stored["data.train"] and data.eval == stored["data.eval"] and not same_problems:
        raise UsageError(f"data.train names training data. To evaluate the run on it, write data.eval={data.train}")
    same_test = all(getattr(data, key) == stored[f"data.{key}"] for key in ("eval", "seed", "holdout"))
    if not same_test or (data.eval is None and not info["held_out"]):
        try:
            trained = prepare(
                compose(files=[run.config_file]), grader, train=True, evaluate=False, held_out=info["held_out"]
            )
        except UsageError:
            log.warning("The run's training data cannot be read here, so its overlap with this test is unknown.")
        else:
            prepared.overlap = count_overlap(trained.train, prepared.eval)


def _run(
    session: Session, prepared: Prepared, work: Callable[[Generator], Scored], dry: DryRun | None
) -> dict[str, Any]:
    config, folder, is_main = session.config, session.folder, session.ranks.is_main
    plan = session.plan_memory(prepared, dry)
    if dry:
        return dry_run.plan(session.command, config, prepared, plan)
    session.lock_folder()
    with session.running(data_fingerprint=prepared.fingerprint):
        _, generator = session.load_model(prepared, plan)
        generator.sampler.publish(0)
        summary, groups = work(generator)
        if is_main:
            folder.write_result(summary, groups)
    evaluated = {"model": config.model.name, "adapter": config.model.adapter}
    return {"status": "finished", "run_dir": str(folder.path)} | evaluated | summary if is_main else {}
