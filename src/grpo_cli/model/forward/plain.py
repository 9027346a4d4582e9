"""The model's own forward pass, which is right for any causal model, and which the packed pass is checked against."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_cli.model.families import position_switch
from grpo_cli.model.memory import to_device
from grpo_cli.model.network import Network
from grpo_cli.records import TokenSequence


@dataclass(frozen=True)
class PlainForward:
    """Each result has a row for every target of the sequences, end to end. `tokens` is those targets' ids."""

    network: Network
    temperature: float

    def states(self, sequences: list[TokenSequence]) -> Tensor:
        """The hidden state that predicts each target."""
        return self._run(self.network.decoder, sequences)

    def logprobs(self, sequences: list[TokenSequence], tokens: Tensor, entropy_gradient: bool) -> tuple[Tensor, Tensor]:
        log_p = self._log_distributions(sequences)
        with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
            entropy = -(log_p.exp() * log_p).sum(-1)
        return log_p.gather(1, tokens[:, None])[:, 0], entropy

    def fixed_logprobs(self, sequences: list[TokenSequence], tokens: Tensor) -> Tensor:
        return self._log_distributions(sequences).gather(1, tokens[:, None])[:, 0]

    def _log_distributions(self, sequences: list[TokenSequence]) -> Tensor:
        return (self._run(self.network.model, sequences).float() / self.temperature).log_softmax(-1)

    def _run(self, module: Any, sequences: list[TokenSequence]) -> Tensor:
        """The module's output at the places that predict the targets.

        Rows are padded on the right, which no earlier token of a causal model can see, so there is no mask. Rows that
        would get different position encodings by themselves do not share a pass.
        """
        switch = position_switch(self.network.model.config)
        runs = itertools.groupby(
            sequences, key=lambda each: switch and len(each.prompt_ids) + len(each.ids) > switch + 1
        )
        return torch.cat([self._run_padded(module, list(run)) for _, run in runs])

    def _run_padded(self, module: Any, sequences: list[TokenSequence]) -> Tensor:
        device = self.network.device
        rows = [[*sequence.prompt_ids, *sequence.ids[:-1]] for sequence in sequences]
        width = max(map(len, rows))
        ids = to_device([token for row in rows for token in row + [0] * (width - len(row))], device)
        # Counted from the end, since the model may leave out the logits of earlier places.
        places = [[len(each.prompt_ids) - 1 + target - width for target in each.targets] for each in sequences]
        may_skip_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        options = {"logits_to_keep": -min(own[0] for own in places)} if may_skip_logits else {}
        with self.network.autocast():
            outputs = module(input_ids=ids.view(len(rows), width), use_cache=False, **options)[0]
        kept = outputs.shape[1]
        chosen = [(row + 1) * kept + place for row, own in enumerate(places) for place in own]
        return outputs.flatten(0, 1).index_select(0, to_device(chosen, device))
