"""What the longer checks share: the random model, a policy on it, its memory plan and work of a real step's shape."""

import math
import random
from functools import cached_property
from pathlib import Path

import torch

from grpo_cli.commands.build import build_model
from grpo_cli.commands.planning import Demand, plan_for
from grpo_cli.config.compose import compose
from grpo_cli.config.root import Config
from grpo_cli.doctor.device import best_seconds
from grpo_cli.doctor.random_model import FULL, TINY, write_model
from grpo_cli.engines.protocol import Decoding, Request
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.memory.cards import card_of
from grpo_cli.memory.plan import MemoryPlan
from grpo_cli.model.facts import ModelFacts, read_model_facts
from grpo_cli.model.model import Model
from grpo_cli.records import TokenSequence
from grpo_cli.system.ranks import Ranks, choose_device
from grpo_cli.training.micro_batches import MicroBatcher

GROUP_SIZE = 8


class Fixture:
    """On a GPU its sizes are those of `algo=dapo model=qwen-0.5b` on GSM8K. Each part is made when first used."""

    def __init__(self, scratch: Path, tiny: bool, nproc: int = 1) -> None:
        self.scratch, self.nproc, self.device = scratch, nproc, choose_device()
        self.ranks, self.card = Ranks(self.device), card_of(self.device)  # before anything of ours is on it
        self.is_tiny = tiny or self.card is None
        self.size = TINY if self.is_tiny else FULL
        self.prompts, self.prompt_tokens, self.response_limit = (4, 12, 32) if self.is_tiny else (32, 104, 512)
        # In an update. A card without bfloat16 multiplies some thirty times slower, and must end in time too.
        self.update_groups = 8 if self.card is None or self.card.has_bfloat16 else 2

    @cached_property
    def settings(self) -> list[str]:
        """Those that name the model."""
        folder = self.scratch / "model"
        if not (folder / "tokenizer.json").exists():  # which is written last
            write_model(folder, self.size, self.device)
        return [f"model.name={folder}"]

    def config(self, *settings: str) -> Config:
        sizes = [f"rollout.prompts={self.prompts}", f"rollout.max_new_tokens={self.response_limit}"]
        return compose(["algo=dapo", *self.settings, *sizes, *settings])

    @cached_property
    def facts(self) -> ModelFacts:
        return read_model_facts(self.config().model)

    @cached_property
    def model(self) -> Model:
        return build_model(self.config(), self.facts, self.ranks)

    def plan(self, *settings: str) -> MemoryPlan:
        demand = Demand(self.prompt_tokens, 2 * self.prompt_tokens)
        return plan_for("train", self.config(*settings), self.facts, demand, self.card)

    @cached_property
    def vllm_plan(self) -> MemoryPlan:
        """With sleep on, so that one engine serves all checks. It sleeps only when a check asks it to."""
        awake = self.plan("sampler=vllm")
        cache_gib = awake.cache / 2**30 if self.card else 0.1
        sizes = f"sampler.vllm.kv_cache_gib={cache_gib}", f"sampler.vllm.max_num_seqs={awake.rows}"
        return self.plan("sampler=vllm", "sampler.vllm.sleep=true", *sizes)

    @cached_property
    def vllm(self) -> VllmEngine:
        return VllmEngine(self.config().sampler.vllm, self.facts, self.vllm_plan, self.model, self.ranks)

    def close(self) -> None:
        if "vllm" in vars(self):
            self.vllm.close(failed=True)  # which removes its files, and leaves the rest to the process's end

    @cached_property
    def limits(self) -> tuple[float, float]:
        """FLOP/s of a large product in the trainer's type, and bytes a second of a large copy, read and written."""
        dtype = torch.bfloat16 if self.card and self.card.has_bfloat16 else torch.float32
        side = 8192 if self.card else 1024
        matrix = torch.randn(side, side, device=self.device, dtype=dtype)
        source, target = torch.zeros(2, 1 << (29 if self.card else 26), device=self.device, dtype=torch.uint8)
        product = best_seconds(lambda: matrix @ matrix, self.device, repeats=5)
        copy = best_seconds(lambda: target.copy_(source), self.device, repeats=5)
        return 2 * side**3 / product, 2 * len(source) / copy

    def requests(self, max_tokens: int, seed: int = 0, rows: int | None = None) -> list[Request]:
        """A step's prompts, or as many as fill these rows. Another seed gives others, which no cache holds."""
        draw, count = random.Random(seed), math.ceil(rows / GROUP_SIZE) if rows else self.prompts
        prompts = [draw.choices(range(256), k=self.prompt_tokens) for _ in range(count)]
        return [
            Request(tuple(prompt), GROUP_SIZE, seed + 100 * n, max_tokens, Decoding(1.0))
            for n, prompt in enumerate(prompts)
        ]

    def ragged_groups(self, groups: int, longest: int) -> list[TokenSequence]:
        draw = random.Random(0)

        def tokens(low: int, high: int) -> list[int]:
            return draw.choices(range(self.size.vocab_size), k=draw.randint(max(low, 1), high))

        prompts = [tokens(longest // 8, longest // 3) for _ in range(groups)]
        return [
            TokenSequence.of(group, prompt, tokens(longest // 4, longest))
            for group, prompt in enumerate(prompts)
            for _ in range(GROUP_SIZE)
        ]

    def update(self, sequences: list[TokenSequence], plan: MemoryPlan) -> None:
        """An update's forward and backward passes, on the policy's present path."""
        tokens = plan.micro_batch_tokens
        for batch in MicroBatcher(self.model, self.ranks, tokens, plan.footprint.plain_tokens(tokens)).own_batches(
            sequences
        ):
            self.model.logprobs([sequences[index] for index in batch])[0].sum().backward()
        self.model.peft_model.zero_grad()
