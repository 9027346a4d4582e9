"""`grpo train`: starts a run, or resumes the one that its folder holds."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.root import Config
from grpo_cli.config.schema import Plugin
from grpo_cli.engines.memory_plan import MemoryPlan
from grpo_cli.environments.terms import is_users_code
from grpo_cli.errors import Interrupted, UsageError
from grpo_cli.jobs import assembly, dry_run, first_release, length
from grpo_cli.jobs.base_model import base_record
from grpo_cli.jobs.preflight import Prepared, prepare
from grpo_cli.jobs.session import DryRun, Session, open_session
from grpo_cli.jobs.teacher import FoundTeacher, find_teacher
from grpo_cli.model.facts import ModelFacts
from grpo_cli.reporting.dashboard import Dashboard
from grpo_cli.reporting.health import Circumstances, Health
from grpo_cli.reporting.tensorboard_log import TensorBoardLog
from grpo_cli.reporting.wandb_log import WandbLog
from grpo_cli.rewards.builtin import BUILT_IN
from grpo_cli.rewards.grader import Grader
from grpo_cli.runs import history
from grpo_cli.runs.checksums import ADAPTER, check_checkpoint, damage_in
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.resuming import check_same_run
from grpo_cli.runs.rolling_back import roll_back
from grpo_cli.system.files import file_hash
from grpo_cli.system.plugins import source_file
from grpo_cli.system.signals import stop_before_errors
from grpo_cli.training import checkpoints
from grpo_cli.training.loop import Loop
from grpo_cli.training.recorder import Recorder
from grpo_cli.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(config: Config, dry: DryRun | None = None) -> dict[str, Any]:
    with ExitStack() as outermost, open_session("train", config, dry) as session:
        folder, ranks = session.folder, session.ranks
        stored = ranks.on_main(lambda: folder.info() if folder.last_step() else {})
        prepared = prepare(config, session.grader, "train", stored, ranks)
        config = session.config = length.with_steps_of_epochs(config, prepared, session.grader)
        _check_parts(config, prepared, session.grader, is_new=not stored)
        facts = _data_facts(config, prepared, stored) | _code_facts(config, prepared, session.grader)
        teacher = find_teacher(config, prepared, stored, ranks, session.cleanup, is_dry=bool(dry))
        session.lock_folder(dry)
        if stored or not dry:
            if teacher:
                facts["teacher"] = ranks.on_main(teacher.record)
            facts["base_model"] = ranks.on_main(lambda: base_record(prepared.facts))
        step = ranks.on_main(lambda: _resume_point(folder, config, facts))
        gave_up = ranks.on_main(lambda: length.is_out_of_patience(config, folder, step))
        is_finished = (step >= config.train.steps or gave_up) and stored.get("status") == "finished"
        length_key = "train.epochs" if config.train.epochs else "train.steps"
        if step > config.train.steps and not is_finished:
            way_out = "Raise train.epochs" if config.train.epochs else f"Set train.steps to {step} or more"
            raise UsageError(f"{folder.path} is unfinished at step {step}. {way_out}.")
        if step and (not is_finished or damage_in(folder.checkpoint(step), with_state=False)):
            ranks.on_main(lambda: check_checkpoint(folder, step, with_state=True))
        if dry:
            plan = session.plan_memory(prepared, dry, teacher)
            return dry_run.plan("train", config, prepared, plan) | {"resumes_from": step or None}
        outermost.enter_context(_telling_a_stop_its_progress(folder, step))
        if is_finished and step < config.train.steps:
            log.info("%s stopped at step %d for lack of gain. Raise eval.patience to go on.", folder.path, step)
        elif is_finished:
            log.info("%s already has %d steps. Raise %s to extend it.", folder.path, step, length_key)
        else:
            plan = session.plan_memory(prepared, teacher=teacher)
            if step and "base_model" not in stored:
                first_release.explain_corrections()
            length.warn_of_a_new_decay(config, stored, step)
            ranks.on_main(lambda: roll_back(folder, step))
            with session.running(**facts, planned_steps=config.train.steps):
                _run(session, prepared, plan, step, teacher)
        if ranks.is_main and folder.last_step() < config.train.steps:
            history.warn_if_nothing_was_gained(folder)
        if ranks.is_main and config.logger.report and not (is_finished and _has_its_report(folder)):
            _write_report(folder)
        return _result(folder, config, step) if ranks.is_main else {}


def _progress(folder: RunFolder, resumed_from: int) -> dict[str, Any]:
    """`new_steps` tells a script whether to start the job again: one that saves no step would repeat for ever."""
    step = folder.last_step()
    return {"run_dir": str(folder.path), "steps": step, "new_steps": step - resumed_from}


@contextmanager
def _telling_a_stop_its_progress(folder: RunFolder, resumed_from: int) -> Iterator[None]:
    """It must end after all else, since whatever is closed on the way out may raise the stop anew, or fail by it."""
    try:
        with stop_before_errors():
            yield
    except Interrupted as stop:
        stop.progress = _progress(folder, resumed_from)
        raise


def _check_parts(config: Config, prepared: Prepared, grader: Grader, is_new: bool) -> None:
    """Refuses a user's objective, advantage or critic that cannot be loaded, while no weights are loaded yet."""
    algo = config.algo
    if config.logger.backend == "tensorboard":
        TensorBoardLog.check_installed()
    assembly.build_objective(algo)
    assembly.build_group_advantage(algo)
    if algo.critic.init and is_new:
        checkpoints.read_critic(algo.critic.init, prepared.adapter_shapes)
    traits = [each for name in config.trained_tasks for each in grader.scorers[name].pool.traits]
    if algo.collector == "windowed" and any(each.may_compare for each in traits):
        log.warning(
            "algo.collector=windowed scores each response in the step that ends it, often alone. "
            "A reward that compares the responses of a group needs another collector."
        )


def _data_facts(config: Config, prepared: Prepared, stored: dict[str, Any]) -> dict[str, Any]:
    """What run.json keeps of the training data: of all of it, and in a mix of each task."""
    trained = {name: prepared.by_name[name] for name in config.trained_tasks}
    facts = {"data_fingerprint": prepared.fingerprint, "held_out": any(each.held_out for each in trained.values())}
    facts["reading"] = stored.get("reading", 1) if stored else first_release.READING
    tasks = {name: {"data_fingerprint": each.fingerprint, "held_out": each.held_out} for name, each in trained.items()}
    return facts | {"tasks": tasks} if config.tasks else facts


def _code_facts(config: Config, prepared: Prepared, grader: Grader) -> dict[str, Any]:
    """Hashes of the files with the user's rewards, advantage, objective and tools, and of those that they import."""
    rewards = [target for task in config.trained_tasks.values() for target in task.reward.fn if target not in BUILT_IN]
    plugins = [part.target for part in (config.algo.advantage, config.algo.objective) if isinstance(part, Plugin)]
    tools = [each for task in config.trained_tasks.values() for each in (*(task.tools or ()), task.env) if each]
    named = [file for file in map(source_file, [*rewards, *plugins, *filter(is_users_code, tools)]) if file]
    imported = {
        file: digest for name in config.trained_tasks for file, digest in grader.scorers[name].pool.source_files.items()
    }
    for name in config.trained_tasks:
        if environment := prepared.tasks[name].environment:
            imported |= environment.world.description.source_files
    return {
        "code": [{"file": str(file), "sha256": file_hash(file)} for file in named],
        "imported_code": [
            {"file": file, "sha256": imported[file]} for file in sorted(imported.keys() - map(str, named))
        ],
    }


def _resume_point(folder: RunFolder, config: Config, facts: dict[str, Any]) -> int:
    """The step to go on from. A run without a checkpoint has nothing to lose, so it starts again under any settings."""
    folder.check_free_for("train")
    if step := folder.last_step():
        check_same_run(folder, resolved_settings(config), facts)
    elif (status := folder.info().get("status")) == "finished" or (status == "interrupted" and history.metrics(folder)):
        raise UsageError(
            f"{folder.path} is a run whose checkpoints are gone. Put one back into {folder.path / 'checkpoints'}, "
            "or choose another run.dir."
        )
    return step


def _run(session: Session, prepared: Prepared, plan: MemoryPlan, step: int, found: FoundTeacher | None) -> None:
    config, folder, ranks = session.config, session.folder, session.ranks
    if ranks.is_main:
        folder.metrics_file.touch()
    batcher, scheduler = session.load_model(prepared, plan, folder.checkpoint(step) if step else None)
    ranks.on_main(lambda: folder.update_info(forward="packed" if batcher.model.layout else "plain"))
    if ranks.is_main and not folder.info()["base_model"]["weights"]:  # they have only now been downloaded
        folder.update_info(base_model=base_record(prepared.facts))
    teacher = found.load(ranks, plan.micro_batch_tokens) if found else None
    trainer, progress = assembly.build_trainer(config, batcher, teacher), checkpoints.Progress()
    if step:
        log.info("Resuming from step %d.", step)
        progress = checkpoints.restore(folder.checkpoint(step), trainer)
    elif config.algo.has_critic and config.algo.critic.init:
        batcher.model.load_weights("critic", checkpoints.read_critic(config.algo.critic.init, prepared.adapter_shapes))

    feed = assembly.build_feed(config, scheduler, progress)
    already_evaluated = ranks.on_main(
        lambda: bool(history.summary_at(folder, step) and history.verdicts_at(folder, step))
    )

    def gives_up_at(step: int) -> bool:
        return ranks.on_main(lambda: length.is_out_of_patience(config, folder, step))

    with ExitStack() as stack:
        recorder = stack.enter_context(_recorder(config, folder, trainer, prepared.facts)) if ranks.is_main else None
        evaluator = assembly.build_evaluator(config, scheduler)
        loop = Loop(feed, trainer, evaluator, recorder, config.train.steps, config.eval.every, gives_up_at)
        loop.run(progress, already_evaluated)


def _recorder(config: Config, folder: RunFolder, trainer: Trainer, facts: ModelFacts) -> Recorder:
    circumstances = Circumstances(config.algo.has_critic, config.algo.has_teacher)
    health = Health(circumstances, history.metrics(folder))
    dashboard = Dashboard()
    if config.logger.backend == "tensorboard":
        dashboard = TensorBoardLog(folder)
    elif config.logger.backend == "wandb":
        dashboard = WandbLog(config.logger.wandb, resolved_settings(config), folder)
    tokenizer = facts.tokenizer if facts.has_adapters_tokenizer else None
    return Recorder(folder, config.train, trainer, health, dashboard, tokenizer)


def _has_its_report(folder: RunFolder) -> bool:
    """A signal may have stopped the report of the last steps from being written."""
    adapter = folder.checkpoint(folder.last_step()) / ADAPTER
    is_recent = folder.report_file.is_file() and folder.report_file.stat().st_mtime >= adapter.stat().st_mtime
    return is_recent and folder.report_file.read_bytes().rstrip().endswith(b"</html>")


def _write_report(folder: RunFolder) -> None:
    try:
        from grpo_cli.reporting.report import write_report

        write_report([folder], folder.report_file)
    except ModuleNotFoundError as error:
        log.warning("There is no report, since %s is not installed. `grpo report` writes it later.", error.name)


def _result(folder: RunFolder, config: Config, resumed_from: int) -> dict[str, Any]:
    step, evaluations = folder.last_step(), history.evaluations(folder)
    result = {
        "status": "finished",
        **_progress(folder, resumed_from),
        "stopped_early": step < config.train.steps,
        "checkpoint": str(folder.checkpoint(step)),
        "forward": folder.info().get("forward"),
    }
    return result | {
        name: evaluations[at] for name, at in (("eval_before", 0), ("eval_after", step)) if at in evaluations
    }
