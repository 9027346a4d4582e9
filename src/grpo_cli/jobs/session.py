"""What train, rollout and eval share: the ranks, the grader, the run folder and the loaded model."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from grpo_cli.config.compose import to_yaml
from grpo_cli.config.root import Config
from grpo_cli.engines.cards import Card, card_of, named_card
from grpo_cli.engines.checks import check_adapter_reaches, check_installed
from grpo_cli.engines.memory_plan import MemoryPlan
from grpo_cli.errors import RunError, UsageError
from grpo_cli.jobs import assembly
from grpo_cli.jobs.engine_choice import check_servers, engine_for, evaluates
from grpo_cli.jobs.failures import ending_together
from grpo_cli.jobs.memory import Demand, describe, plan_for, reward_models_bytes
from grpo_cli.jobs.preflight import Prepared
from grpo_cli.jobs.rewards import failure_watch, grader_for
from grpo_cli.jobs.teacher import FoundTeacher
from grpo_cli.model import targets
from grpo_cli.model.base_files import fault_in_weights
from grpo_cli.model.loading import why_plain
from grpo_cli.model.quantisation import quantised_bits
from grpo_cli.reporting.console import sampling_bar
from grpo_cli.rewards.grader import Grader
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.system.ranks import Ranks, join_ranks
from grpo_cli.training.micro_batches import MicroBatcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DryRun:
    """The machine that a dry run plans for, where it is not this one."""

    card: str | None = None
    ranks: int = 1


@dataclass
class Session:
    """One command's run on one rank. `cleanup` closes whatever it opens."""

    command: str
    config: Config
    ranks: Ranks
    grader: Grader
    folder: RunFolder
    cleanup: ExitStack

    def lock_folder(self, dry: DryRun | None = None) -> None:
        """Takes the folder for this command. A dry run only finds out whether it could."""
        if dry:
            self.ranks.on_main(lambda: self.folder.check_writable_by(self.command))
            return
        self.ranks.on_main(lambda: self.cleanup.enter_context(self.folder.locked()))
        self.ranks.on_main(lambda: self.folder.check_free_for(self.command))

    @contextmanager
    def running(self, **facts: Any) -> Iterator[None]:
        """Keeps the folder's status true on rank 0, and ends all ranks together if one of them fails."""
        folder, ranks = self.folder, self.ranks
        status = folder.running(self.command, to_yaml(self.config), **facts) if ranks.is_main else nullcontext()
        with status, ending_together(folder, ranks):
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                    raise RunError(
                        "Out of memory. Lower train.micro_batch_tokens or sampler.max_rows, or set "
                        "train.activation_checkpointing=true or sampler.vllm.sleep=true. A run can resume with these."
                    ) from None
                raise
        ranks.gather(None)  # no rank leaves, and makes torchrun end rank 0, before all is written

    def plan_memory(
        self, prepared: Prepared, dry: DryRun | None = None, teacher: FoundTeacher | None = None
    ) -> MemoryPlan:
        """The memory plan. All ranks must split an update alike, so it is made for the fullest of their cards."""
        config, count = self.config, max(self.ranks.size, dry.ranks if dry else 1)
        if dry and dry.card:
            card: Card | None = named_card(dry.card, count)
        else:
            cards = self.ranks.gather(card_of(self.ranks.device))
            card = min(filter(None, cards), key=lambda card: card.free, default=None)
            check_installed(engine_for(config, prepared.facts, card, self.command), on_gpu=card is not None)
        if card:
            others = {"the teacher": teacher.bytes_on_card(card.has_bfloat16) if teacher else 0}
            others["the reward model"] = reward_models_bytes(config, card, are_loaded=not (dry and dry.card))
            if names := " and ".join(name for name, taken in others.items() if taken):
                card = replace(card, name=f"{card.name}, beside {names}", free=max(card.free - sum(others.values()), 0))
        self._check_model(prepared, count, dry)
        self._check_servers(prepared)
        if self.command != "eval" and count > config.rollout.prompts:
            log.warning("Only %d of %d ranks will sample. Raise rollout.prompts.", config.rollout.prompts, count)
        tasks = prepared.by_name.values()
        weights = [len(each.task.eval) if self.command == "eval" else each.task.weight for each in tasks]
        demand = Demand(
            mean_prompt=fmean([fmean(each.prompt_lengths) for each in tasks], weights),
            longest_prompt=max(each.longest_prompt for each in tasks),
            eval_problems=sum(len(each.task.eval) for each in tasks),
        )
        return plan_for(self.command, config, prepared.facts, demand, card, count)

    def _check_model(self, prepared: Prepared, ranks: int, dry: DryRun | None) -> None:
        """Refuses now what starting the ranks or loading the model would."""
        config, gpus = self.config, torch.cuda.device_count()
        if dry and not dry.card and 0 < gpus < dry.ranks:
            raise UsageError(f"There are more ranks than GPUs: use at most {gpus} on this node.")
        is_sharded = self.command == "train" and config.train.fsdp and ranks > 1
        if is_sharded and (reason := why_plain(config.model, prepared.facts)):
            raise UsageError(f"train.fsdp needs the fast path, but {reason}. Set train.fsdp=false.")
        is_quantised = quantised_bits(config.model, prepared.facts.config)
        if is_sharded and is_quantised:
            raise UsageError("train.fsdp cannot shard a quantised base. Set train.fsdp=false, or use the full base.")
        if config.sampler.engine == "vllm_server" and is_quantised:
            log.warning(
                "A server with the full base samples from a slightly different model than the quantised one that is "
                "trained. That is corrected only in part. Use sampler=transformers to avoid it."
            )
        if dry and (fault := fault_in_weights(prepared.facts)):
            log.warning("%s A dry run needs no weights, but the run itself would be refused.", fault)

    def _check_servers(self, prepared: Prepared) -> None:
        config = self.config
        if config.sampler.engine != "vllm_server":
            return
        limits = [config.rollout.max_new_tokens] if self.command != "eval" else []
        response = max(limits + [config.eval_max_new_tokens] * evaluates(config, self.command))
        tasks = prepared.by_name.values()
        # What an environment adds to a prompt, or answers, is only bounded, and few episodes come near the bound.
        known = max(max(each.prompt_lengths) if each.trial.opening else each.longest_prompt for each in tasks)
        possible = max(each.longest_prompt for each in tasks) + config.observed_tokens
        sequence, episode = (min(prompt + response, prepared.facts.context) for prompt in (known, possible))
        key = "rollout.max_new_tokens" if response == config.rollout.max_new_tokens else "eval.max_new_tokens"
        self.ranks.on_main(lambda: check_servers(config, sequence, episode, key))

    def load_model(
        self, prepared: Prepared, plan: MemoryPlan, resumed: Path | None = None
    ) -> tuple[MicroBatcher, Scheduler]:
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
        model = assembly.build_model(config, prepared.facts, ranks, self.command == "train", resumed)
        if self.command == "train":
            log.info("%s", targets.describe(model.weights("policy"), prepared.facts.config))
        engine = assembly.build_engine(config, prepared.facts, plan, model, ranks, self.folder.path)
        self.cleanup.push(lambda kind, error, traceback: engine.close(failed=error is not None))
        first = next(iter(prepared.by_name.values()))
        check_adapter_reaches(
            engine, model, first.task.chat.ids(first.as_opened(first.sources[0].problems[0])), config.longest_response
        )
        self._check_servers(prepared)  # again, for one that was still starting
        ranks.gather(None)  # no rank replaces the test adapter while another still samples from it
        on_progress = self.cleanup.enter_context(sampling_bar(ranks.is_main))
        watch, tokens = failure_watch(config), plan.micro_batch_tokens
        scheduler = Scheduler(engine, self.grader, prepared.tasks, watch, ranks.with_own_channel(), on_progress)
        return MicroBatcher(model, ranks, tokens, plan.footprint.plain_tokens(tokens)), scheduler


@contextmanager
def open_session(command: str, config: Config, dry: DryRun | None = None) -> Iterator[Session]:
    if dry and dry.card:
        named_card(dry.card)  # a wrong name is refused before the data loads
    with join_ranks(on_cpu=bool(dry and dry.card)) as ranks, grader_for(config) as grader, ExitStack() as cleanup:
        path = ranks.on_main(lambda: choose_run_dir(config.run.dir, command))
        yield Session(command, config, ranks, grader, RunFolder(path), cleanup)
