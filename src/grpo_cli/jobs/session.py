"""What train, rollout and eval share: the ranks, the grader, the run folder and the loaded model."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from grpo_cli.config.compose import to_yaml
from grpo_cli.config.schema import Config
from grpo_cli.errors import RunError
from grpo_cli.jobs.preflight import Prepared
from grpo_cli.policy.loading import load_policy
from grpo_cli.policy.model_info import footprint
from grpo_cli.ranks import Ranks, join_ranks
from grpo_cli.rewards.grader import Grader
from grpo_cli.sampling.engines import check_adapter_reaches, engine_name, open_sampler
from grpo_cli.sampling.generator import Generator
from grpo_cli.tracking.console import sampling_bar
from grpo_cli.tracking.run_folder import RunFolder, choose_run_dir
from grpo_cli.training.passes import Passes

log = logging.getLogger(__name__)


@dataclass
class Session:
    command: str
    config: Config
    ranks: Ranks
    grader: Grader
    folder: RunFolder
    cleanup: ExitStack

    def lock_folder(self) -> None:
        self.ranks.on_main(lambda: self.cleanup.enter_context(self.folder.locked()))
        self.ranks.on_main(lambda: self.folder.check_free_for(self.command))

    @contextmanager
    def running(self, **facts: Any) -> Iterator[None]:
        """Rank 0 keeps the folder's status."""
        folder, ranks = self.folder, self.ranks
        main = ranks.is_main
        with folder.running(self.command, to_yaml(self.config), **facts) if main else folder.running_beside(ranks.rank):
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

    def load_model(self, prepared: Prepared) -> tuple[Passes, Generator]:
        config, ranks, info = self.config, self.ranks, prepared.info
        engine = engine_name(config, ranks.device)
        log.info(
            "Loading %s on %s, sampling with %s. Results go to %s",
            config.model.name,
            ranks.device.type,
            engine,
            self.folder.path,
        )
        sizes = footprint(info, config, ranks.device)
        policy = load_policy(config, info, ranks, training=self.command == "train")
        sampler = self.cleanup.enter_context(
            closing(open_sampler(config, info, sizes, policy, ranks, self.folder.path))
        )
        prompt = prepared.prompter.ids(prepared.sources[0].problems[0])
        check_adapter_reaches(sampler, policy, prompt, config.longest_response)
        ranks.gather(None)  # no rank replaces the test adapter while another still samples from it
        on_progress = self.cleanup.enter_context(sampling_bar(ranks.is_main))
        generator = Generator(sampler, self.grader, prepared.prompter, ranks.with_own_channel(), on_progress)
        return Passes(policy, ranks, sizes.micro_batch_tokens), generator


@contextmanager
def open_session(command: str, config: Config) -> Iterator[Session]:
    with join_ranks() as ranks, Grader(config) as grader, ExitStack() as cleanup:
        path = ranks.on_main(lambda: choose_run_dir(config.run.dir, command))
        yield Session(command, config, ranks, grader, RunFolder(path), cleanup)
