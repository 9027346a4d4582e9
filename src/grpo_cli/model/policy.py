"""One frozen base model, with the policy, the reference and the critic as adapters on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from grpo_cli.model.forward.packing import pack
from grpo_cli.model.kernels import attention
from grpo_cli.model.kernels.attention import Layout, SdpaLayout, VarlenLayout
from grpo_cli.model.kernels.head import chunked_fixed_logprobs, chunked_logprobs
from grpo_cli.model.kernels.linear import set_fused
from grpo_cli.model.memory import to_device
from grpo_cli.records import Span

Role = Literal["policy", "reference", "critic"]
ADAPTER_NAMES: dict[Role, str] = {"policy": "default", "reference": "grpo_reference", "critic": "grpo_critic"}


class Policy:
    def __init__(self, model: Any, device: torch.device, temperature: float) -> None:
        self.model, self.device, self.temperature = model, device, temperature
        self.base = model.get_base_model()
        self.decoder, self.head = self.base.get_decoder(), self.base.get_output_embeddings()
        self.dtype: torch.dtype = self.head.weight.dtype
        self.layout: type[SdpaLayout | VarlenLayout] | None = None  # None is the plain path
        self.may_pad = True  # whether the plain path may run several responses in one pass
        self.sharded = False
        self.value_head: nn.Linear | None = None
        if self.has("critic"):
            self.value_head = nn.Linear(self.head.in_features, 1, device=device)
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        self._plain_attention = self.base.config._attn_implementation
        layers = [m for m in model.modules() if ADAPTER_NAMES["policy"] in getattr(m, "lora_B", ())]
        self._probe_scales = [(layer.lora_B[ADAPTER_NAMES["policy"]].weight, _probe_scale(layer)) for layer in layers]

    def has(self, role: Role) -> bool:
        return ADAPTER_NAMES[role] in self.model.peft_config

    def weights(self, role: Role) -> dict[str, nn.Parameter]:
        """An adapter's parameters, under the names that PEFT saves them by."""
        marker = f".{ADAPTER_NAMES[role]}."
        named = {name.replace(marker, "."): p for name, p in self.model.named_parameters() if marker in name}
        if role == "critic" and self.value_head is not None:
            named |= dict(self.value_head.named_parameters("value_head"))
        return named

    @torch.no_grad()
    def load_weights(self, role: Role, tensors: dict[str, Any]) -> None:
        own = self.weights(role)
        if {name: p.shape for name, p in own.items()} != {name: t.shape for name, t in tensors.items()}:
            raise ValueError(f"its layers or its rank differ from this {role}'s")
        for name, parameter in own.items():
            parameter.copy_(tensors[name])

    def use_layout(self, layout: type[SdpaLayout | VarlenLayout] | None) -> None:
        self.layout = layout
        self.base.set_attn_implementation(attention.IMPLEMENTATION if layout else self._plain_attention)
        set_fused(self.base, layout is not None)

    @contextmanager
    def acting_as(self, role: Role) -> Iterator[None]:
        """Finish the backward pass inside the block: activation checkpointing reads the active adapter again."""
        if role == "policy":
            yield
        elif not self.has(role):
            with self.model.disable_adapter():
                yield
        else:
            self.model.set_adapter(ADAPTER_NAMES[role])
            try:
                yield
            finally:
                self.model.set_adapter(ADAPTER_NAMES["policy"])

    @contextmanager
    def perturbed(self, strength: float, seed: int = 0) -> Iterator[None]:
        """A throwaway adapter that moves each layer's output by about this share, for the start-up checks."""
        generator = torch.Generator().manual_seed(seed)
        saved = [weight.detach().clone() for weight, _ in self._probe_scales]
        for weight, scale in self._probe_scales:
            weight.data.add_(torch.randn(weight.shape, generator=generator).to(self.device), alpha=strength * scale)
        try:
            yield
        finally:
            for (weight, _), original in zip(self._probe_scales, saved, strict=True):
                weight.data.copy_(original)

    def autocast(self) -> AbstractContextManager[Any]:
        """Without it PEFT does every LoRA product in float32. No cache: the adapters change between calls."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def logprobs(self, spans: Sequence[Span], entropy_gradient: bool = False) -> tuple[Tensor, Tensor]:
        """The log-prob and the entropy at each token of the spans, end to end."""
        targets = self._targets(spans)
        if self.layout:
            return chunked_logprobs(self._packed_states(spans), self.head, targets, self.temperature, entropy_gradient)
        log_p = self._plain_log_p(spans)
        with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
            entropy = -(log_p.exp() * log_p).sum(-1)
        return log_p.gather(1, targets[:, None])[:, 0], entropy

    @torch.no_grad()
    def fixed_logprobs(self, spans: Sequence[Span]) -> Tensor:
        """The log-probs alone, without a gradient: those of the old policy, or of the reference."""
        targets = self._targets(spans)
        if self.layout:
            return chunked_fixed_logprobs(self._packed_states(spans), self.head, targets, self.temperature)
        return self._plain_log_p(spans).gather(1, targets[:, None])[:, 0]

    def values(self, spans: Sequence[Span]) -> Tensor:
        """The value of the prefix before each token of the spans. Call it as the critic."""
        assert self.value_head is not None
        states = self._packed_states(spans) if self.layout else self._plain_pass(self.decoder, spans)
        return self.value_head(states.float())[:, 0]

    def hidden_states(self, ids: list[int], positions: list[int], layout: Layout) -> Tensor:
        """[tokens, hidden], on the fast path."""
        input_ids, position_ids = to_device(ids, self.device)[None], to_device(positions, self.device)[None]
        with self.autocast():
            output = self.decoder(input_ids=input_ids, position_ids=position_ids, use_cache=False, layout=layout)
        return output.last_hidden_state[0]

    def _packed_states(self, spans: Sequence[Span]) -> Tensor:
        assert self.layout is not None
        packed = pack(spans)
        states = self.hidden_states(packed.ids, packed.positions, self.layout(packed.blocks, self.device))
        return states.index_select(0, to_device(packed.predictors, self.device))

    def _targets(self, spans: Sequence[Span]) -> Tensor:
        return to_device([token for span in spans for token in span.ids[span.start :]], self.device)

    def _plain_log_p(self, spans: Sequence[Span]) -> Tensor:
        return (self._plain_pass(self.base, spans).float() / self.temperature).log_softmax(-1)

    def _plain_pass(self, module: Any, spans: Sequence[Span]) -> Tensor:
        """The model's own logits, or its decoder's states, at the places that predict the spans' tokens.

        Rows are padded on the right, which no earlier token of a causal model can see, so there is no mask.
        """
        if len(spans) > 1 and not self.may_pad:
            return torch.cat([self._plain_pass(module, [span]) for span in spans])
        rows = [span.prompt_ids + span.ids[:-1] for span in spans]
        width = max(map(len, rows))
        ids = to_device([token for row in rows for token in row + [0] * (width - len(row))], self.device)
        # Counted from the end, since the model may leave out the logits of earlier places.
        places = [range(len(row) - len(span) - width, len(row) - width) for row, span in zip(rows, spans, strict=True)]
        options = {"logits_to_keep": -min(own.start for own in places)} if module is self.base else {}
        with self.autocast():
            outputs = module(input_ids=ids.view(len(rows), width), use_cache=False, **options)[0]
        kept = outputs.shape[1]
        chosen = [(row + 1) * kept + place for row, own in enumerate(places) for place in own]
        return outputs.flatten(0, 1).index_select(0, to_device(chosen, self.device))


def _probe_scale(layer: Any) -> float:
    """The std of B at which a fresh adapter's output is as large as its layer's."""
    name = ADAPTER_NAMES["policy"]
    weight_std = float(layer.base_layer.weight[:64].float().std())
    return weight_std * math.sqrt(3 * layer.in_features / layer.r[name]) / layer.scaling[name]
