"""`grpo train`."""

import logging
from contextlib import ExitStack
from typing import Any

from grpo_cli.algorithms import parts
from grpo_cli.config.schema import Config
from grpo_cli.engines.memory_plan import MemoryPlan
from grpo_cli.errors import UsageError
from grpo_cli.jobs import dry_run
from grpo_cli.jobs.preflight import Prepared, prepare
from grpo_cli.jobs.session import DryRun, Session, open_session
from grpo_cli.rollout.rules import Collector
from grpo_cli.rollout.scheduler import Rollouts
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.resuming import check_same_run, code_hashes
from grpo_cli.tasks.data.splits import Stream
from grpo_cli.training import checkpoints
from grpo_cli.training.learner import Learner
from grpo_cli.training.loop import Loop
from grpo_cli.training.recorder import Recorder

log = logging.getLogger(__name__)


def train(config: Config, dry: DryRun | None = None) -> dict[str, Any]:
    with open_session("train", config, dry) as session:
        folder, ranks = session.folder, session.ranks
        stored = ranks.on_main(lambda: folder.info() if folder.last_step() else {})
        # A resumed run keeps its training set, even if evaluation has been turned on or off since.
        held_out = stored.get("held_out", config.holds_out)
        prepared = prepare(config, session.grader, train=True, evaluate=config.eval.every > 0, held_out=held_out)
        parts.objective(config.algo)
        parts.group_advantage(config.algo)
        if config.algo.critic.init and not stored:
            checkpoints.critic_file(config.algo.critic.init)
        facts = {"data_fingerprint": prepared.fingerprint, "held_out": held_out, "code": code_hashes(config)}

        if not dry:
            session.lock_folder()
        step = ranks.on_main(lambda: _resume_point(folder, config, facts))
        if dry:
            plan = session.plan_memory(prepared, dry)
            return dry_run.plan("train", config, prepared, plan) | {"resumes_from": step or None}
        if step >= config.train.steps and stored.get("status") == "finished":
            log.info("%s already has %d steps. Raise train.steps to extend it.", folder.path, step)
            return _result(folder)
        if step > config.train.steps:
            raise UsageError(f"{folder.path} is unfinished at step {step}. Set train.steps to {step} or more.")
        plan = session.plan_memory(prepared)
        with session.running(**facts):
            ranks.on_main(lambda: folder.roll_back(step))
            _run(session, prepared, plan, step)
        if ranks.is_main and config.logger.report:
            _write_report(folder)
        return _result(folder) if ranks.is_main else {}


def _resume_point(folder: RunFolder, config: Config, facts: dict[str, Any]) -> int:
    """An unfinished run without a checkpoint has nothing to lose, so it starts again under any settings."""
    folder.check_free_for("train")
    if step := folder.last_step():
        check_same_run(folder, config, facts)
    elif folder.info().get("status") == "finished":
        raise UsageError(f"{folder.path} is a finished run whose checkpoints are gone. Choose another run.dir.")
    return step


def _run(session: Session, prepared: Prepared, plan: MemoryPlan, step: int) -> None:
    config, folder, ranks = session.config, session.folder, session.ranks
    passes, generator = session.load_model(prepared, plan)
    learner, progress = Learner(config, passes), checkpoints.Progress()
    if step:
        log.info("Resuming from step %d.", step)
        progress = checkpoints.restore(folder.checkpoint(step), learner)
    elif config.algo.has_critic and config.algo.critic.init:
        checkpoints.load_critic(config.algo.critic.init, passes.policy)
    collector = Collector(config, Stream(prepared.train, config.seed), generator, progress.collector)
    already_evaluated = ranks.on_main(folder.eval_file(step).exists)
    with ExitStack() as stack:
        recorder = stack.enter_context(Recorder(folder, config, learner)) if ranks.is_main else None
        Loop(config, Rollouts(collector, config), learner, recorder, prepared.eval).run(progress, already_evaluated)


def _write_report(folder: RunFolder) -> None:
    try:
        from grpo_cli.reporting.report import write_report

        write_report([folder], folder.path / "report.html")
    except ModuleNotFoundError as error:
        log.warning("There is no report, since %s is not installed. `grpo report` writes it later.", error.name)


def _result(folder: RunFolder) -> dict[str, Any]:
    step, evaluations = folder.last_step(), folder.evaluations()
    result = {
        "status": "finished",
        "run_dir": str(folder.path),
        "steps": step,
        "checkpoint": str(folder.checkpoint(step)),
    }
    return result | {
        name: evaluations[at] for name, at in (("eval_before", 0), ("eval_after", step)) if at in evaluations
    }
