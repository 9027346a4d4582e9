"""On-policy distillation (Agarwal et al., 2024): a teacher judges each token that the student has sampled."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_cli.records import Metrics, TokenSequence
from grpo_cli.training.examples import Example


@dataclass(frozen=True)
class Teacher:
    logprobs: Callable[[list[TokenSequence]], list[Tensor]]  # at each sequence's targets, on every rank

    def assess(self, examples: list[Example]) -> tuple[list[Example], Metrics]:
        """Gives each token the teacher's log-prob minus the student's as its advantage.

        Its mean is minus the KL divergence of the student from the teacher, which training so lowers. The student's
        log-probs are those that it sampled with, and cost no pass.
        """
        if not examples:
            return [], {"teacher/kl": None, "teacher/tokens": 0}
        sequences = [each.sequence for each in examples]
        assessed = [
            replace(each, advantages=(logprobs - each.sampler_logprobs).double())
            for each, logprobs in zip(examples, self.logprobs(sequences), strict=True)
        ]
        prompts = sum(len(prompt) for _, prompt in {(each.group, each.prompt_ids) for each in sequences})
        return assessed, {
            "teacher/kl": -float(torch.cat([each.advantages for each in assessed]).mean()),
            "teacher/tokens": prompts + sum(len(each.ids) for each in sequences),
        }
