"""What train, rollout and eval share: the ranks, the scorers, the run folder and the loaded model."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from grpo_cli.commands.build import build_engine, build_model
from grpo_cli.commands.planning import check_servers
from grpo_cli.commands.preflight import Prepared, prepare
from grpo_cli.commands.request import DryRun
from grpo_cli.commands.scorers import grading_watch, start_scorers
from grpo_cli.config.compose import to_yaml
from grpo_cli.config.root import Config
from grpo_cli.engines.checks import check_adapter_reaches
from grpo_cli.errors import RunError
from grpo_cli.memory.cards import named_card
from grpo_cli.memory.plan import MemoryPlan, describe
from grpo_cli.messages import warn_once
from grpo_cli.model import targets
from grpo_cli.records import TaskName
from grpo_cli.reporting.console import sampling_bar
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.runs.forking import Parent
from grpo_cli.system import in_memory
from grpo_cli.system.concurrency import Background
from grpo_cli.system.ranks import Ranks, ending_together, join_ranks
from grpo_cli.training.micro_batches import MicroBatcher

log = logging.getLogger(__name__)
_TO_SAVE_MEMORY = {
    "auto": "With vLLM set sampler.vllm.sleep=true, and else lower sampler.max_rows. ",
    "vllm": "Or set sampler.vllm.sleep=true. ",
    "transformers": "Or lower sampler.max_rows. ",
    "vllm_server": "",
}


@dataclass
class Session:
    """One command's run on one rank. `cleanup` closes whatever it opens."""

    command: str
    config: Config
    ranks: Ranks
    background: Background
    scorers: dict[TaskName, Scorer]
    folder: RunFolder
    cleanup: ExitStack
    has_reference: bool | None = None  # where a checkpoint decides that, and not the config

    def prepare(self, run: RunFolder | None, parent: Parent | None = None) -> Prepared:
        """Loads the tasks, and adds to the config what they decide. `run` is the stored run that is taken up."""
        prepared = prepare(self.command, self.config, self.scorers, self.background, self.ranks, run, parent)
        self.config = prepared.with_eval_samples(self.config)
        return prepared

    def lock_folder(self, dry: DryRun | None = None) -> None:
        """Takes the folder for this command. A dry run only finds out whether it could."""
        if dry:
            self.ranks.on_main(lambda: self.folder.check_writable_by(self.command))
            return
        self.ranks.on_main(lambda: self.cleanup.enter_context(self.folder.locked()))
        self.ranks.on_main(lambda: self.folder.check_free_for(self.command))

    @contextmanager
    def running(self, config: Config, **facts: Any) -> Iterator[None]:
        """Stores the config, keeps the folder's status true on rank 0, and ends all ranks together if one fails."""
        folder, ranks = self.folder, self.ranks
        status = folder.running(self.command, to_yaml(config), **facts) if ranks.is_main else nullcontext()
        with (
            status,
            ending_together(folder.path, ranks, lambda error: folder.update_info(status="failed", error=error)),
        ):
            if ranks.is_main:
                sources = (each for task in config.mix.values() for each in (task.data.train, task.data.eval))
                in_memory.store_rows(sources, folder.path / "data")
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                    raise RunError(
                        "Out of memory. Lower train.micro_batch_tokens, or set train.activation_checkpointing=true. "
                        f"{_TO_SAVE_MEMORY[self.config.sampler.engine]}A run can resume with these."
                    ) from None
                raise
        ranks.gather(None)  # no rank leaves, and makes torchrun end rank 0, before all is written

    def start_model(self, prepared: Prepared, plan: MemoryPlan) -> tuple[MicroBatcher, Scheduler]:
        """Loads the policy, starts its engine, and proves that the engine samples from it."""
        config, ranks = self.config, self.ranks
        log.info(
            "Loading %s on %s, sampling with %s. Results go to %s",
            config.model.name,
            ranks.device.type,
            plan.engine,
            self.folder.path,
        )
        if plan.card:
            log.info("%s", describe(plan))
        elif self.command == "train" and config.has_pool and plan.engine == "transformers":
            log.info("pace=fast saves passes and not tokens. On a CPU, pace=exact is the faster.")
        model = build_model(config, prepared.facts, ranks, self.command == "train", self.has_reference)
        if self.command == "train":
            log.info("%s", targets.describe(model.weights("policy"), prepared.facts.config))
        engine = build_engine(config, prepared.facts, plan, model, ranks, self.folder.path)
        self.cleanup.push(lambda kind, error, traceback: engine.close(failed=error is not None))
        first = next(iter(prepared.tasks.values()))
        prompt = first.chat.ids(first.as_opened(first.sources[0].problems[0]))
        check_adapter_reaches(engine, model, prompt[: first.context - config.longest_response], config.longest_response)
        check_servers(self.command, config, prepared, ranks)  # again, for one that was still starting
        ranks.gather(None)  # no rank replaces the test adapter while another still samples from it
        on_progress = self.cleanup.enter_context(sampling_bar(ranks.is_main))
        watch, tokens = grading_watch(config, self.scorers), plan.micro_batch_tokens
        scheduler = Scheduler(engine, self.background, prepared.tasks, watch, ranks.with_own_channel(), on_progress)
        return MicroBatcher(model, ranks, tokens, plan.footprint.plain_tokens(tokens)), scheduler


@contextmanager
def open_session(command: str, config: Config, dry: DryRun | None = None) -> Iterator[Session]:
    if dry and dry.card:
        named_card(dry.card)  # a wrong name is refused before the data loads
    with join_ranks(on_cpu=bool(dry and dry.card)) as ranks, Background() as background, ExitStack() as cleanup:
        scorers = start_scorers(config, background)
        path = ranks.on_main(lambda: choose_run_dir(config.run.dir, command))
        yield Session(command, config, ranks, background, scorers, RunFolder(path), cleanup)


def write_report_of(folder: RunFolder) -> Path | None:
    """Writes a folder's own page, and returns where, unless a package for that is missing."""
    try:
        from grpo_cli.reporting.report import write_report

        write_report([folder], folder.report_file)
    except ModuleNotFoundError as error:
        warn_once(log, f"There is no report, since {error.name} is not installed. `grpo report` writes it later.")
        return None
    return folder.report_file
