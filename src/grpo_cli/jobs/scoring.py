"""`grpo rollout` and `grpo eval`: sample and score, with no update."""

from collections.abc import Callable
from typing import Any

from grpo_cli.config.schema import Config
from grpo_cli.data.splits import Stream
from grpo_cli.evaluation.evaluate import evaluate
from grpo_cli.evaluation.summary import mean, outcome_shares, summarise
from grpo_cli.jobs import dry_run
from grpo_cli.jobs.preflight import Prepared, prepare
from grpo_cli.jobs.session import Session, open_session
from grpo_cli.records import Group
from grpo_cli.sampling.generator import Generator
from grpo_cli.training.collectors import Collector
from grpo_cli.training.estimate import group_advantages

Scored = tuple[dict[str, Any], list[Group]]


def rollout(config: Config, dry: bool = False, held_out: bool | None = None) -> dict[str, Any]:
    """The groups that a training run would draw first."""
    with open_session("rollout", config) as session:
        held_out = config.eval.every > 0 and config.data.eval is None if held_out is None else held_out
        prepared = prepare(config, session.grader, train=True, evaluate=False, held_out=held_out)

        def sample(generator: Generator) -> Scored:
            groups = Collector(config, Stream(prepared.train, config.seed), generator).plain(step=1).sampled
            groups.sort(key=lambda group: group.problem.row)
            for response, advantage in group_advantages(groups, config.algo):
                response.advantage = advantage
            rates = [mean(response.score.correct for response in group.completions) for group in groups]
            return summarise(groups, config) | {"shares": outcome_shares(groups), "pass_rates": rates}, groups

        return _run(session, prepared, sample, dry)


def eval_model(config: Config, dry: bool = False, held_out: bool | None = None) -> dict[str, Any]:
    """`held_out` is False for a run that trained on every problem, so that the overlap is reported."""
    with open_session("eval", config) as session:
        splits = config.data.eval is None and held_out is not False
        prepared = prepare(config, session.grader, train=False, evaluate=True, held_out=splits)
        return _run(session, prepared, lambda generator: evaluate(generator, prepared.eval, config), dry)


def _run(session: Session, prepared: Prepared, work: Callable[[Generator], Scored], dry: bool) -> dict[str, Any]:
    config, folder, is_main = session.config, session.folder, session.ranks.is_main
    if dry:
        return dry_run.plan(session.command, config, prepared, session.ranks.device)
    session.lock_folder()
    with session.running(data_fingerprint=prepared.fingerprint):
        _, generator = session.load_model(prepared)
        generator.sampler.publish(0)
        summary, groups = work(generator)
        if is_main:
            folder.write_result(summary, groups)
    return {"status": "finished", "run_dir": str(folder.path)} | summary
