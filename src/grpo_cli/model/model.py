"""One frozen base model, with the policy, the reference and the critic as adapters on it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from grpo_cli.model.devices import to_device
from grpo_cli.model.forward import Network, PackedForward, PlainForward
from grpo_cli.model.kernels import attention
from grpo_cli.model.kernels.attention import SdpaLayout
from grpo_cli.model.kernels.elementwise import set_compiled
from grpo_cli.model.kernels.linear import set_fused
from grpo_cli.model.kernels.recurrent import set_packed
from grpo_cli.model.packing import target_ids
from grpo_cli.model.quantisation import first_rows
from grpo_cli.model.targets import renamed_for
from grpo_cli.records import TokenSequence

Role = Literal["policy", "reference", "critic"]
ADAPTER_NAMES: dict[Role, str] = {"policy": "default", "reference": "grpo_reference", "critic": "grpo_critic"}


class Model:
    """Holds the adapters, switches between them, and gives their log-probs and values on the chosen forward pass."""

    def __init__(self, peft_model: Any, device: torch.device, temperature: float) -> None:
        self.peft_model, self.device, self.temperature = peft_model, device, temperature
        self.base = peft_model.get_base_model()
        self.network = Network.of(self.base, device)
        self.decoder, self.head, self.dtype = self.network.decoder, self.network.head, self.network.dtype
        self._plain = PlainForward(self.network, temperature)
        self.forward: PlainForward | PackedForward = self._plain
        self.sharded = self.compiles = False
        self.value_head: nn.Linear | None = None
        if self.has("critic"):
            self.value_head = nn.utils.skip_init(nn.Linear, self.head.in_features, 1, device=device)
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        self._plain_attention = self.base.config._attn_implementation
        layers = [m for m in peft_model.modules() if ADAPTER_NAMES["policy"] in getattr(m, "lora_B", ())]
        self._probe_scales = [(layer.lora_B[ADAPTER_NAMES["policy"]].weight, _probe_scale(layer)) for layer in layers]

    def has(self, role: Role) -> bool:
        return ADAPTER_NAMES[role] in self.peft_model.peft_config

    def weights(self, role: Role) -> dict[str, nn.Parameter]:
        """An adapter's parameters, under the names that PEFT saves them by."""
        marker = f".{ADAPTER_NAMES[role]}."
        named = {name.replace(marker, "."): p for name, p in self.peft_model.named_parameters() if marker in name}
        if role == "critic" and self.value_head is not None:
            named |= dict(self.value_head.named_parameters("value_head"))
        return named

    @torch.no_grad()
    def load_weights(self, role: Role, tensors: dict[str, Any]) -> None:
        own = self.weights(role)
        tensors = renamed_for(own, tensors)
        if {name: p.shape for name, p in own.items()} != {name: t.shape for name, t in tensors.items()}:
            raise ValueError(f"its layers or its rank differ from this {role}'s")
        for name, parameter in own.items():
            parameter.copy_(tensors[name])

    @property
    def layout(self) -> type[SdpaLayout] | None:
        """The packed pass's attention kernel, or None on the plain path."""
        return self.forward.layout if isinstance(self.forward, PackedForward) else None

    def use_layout(self, layout: type[SdpaLayout] | None, compiles: bool = False) -> None:
        """Switches to the packed pass with this attention kernel, or with None to the plain one."""
        self.forward = PackedForward(self.network, self.temperature, layout, compiles) if layout else self._plain
        self.base.set_attn_implementation(attention.IMPLEMENTATION if layout else self._plain_attention)
        set_packed(self.network.recurrent_layers, layout is not None)
        set_fused(self.base, layout is not None, compiles)
        if compiles != self.compiles:
            self.compiles = compiles  # first, so that a failure halfway can be undone
            set_compiled(self.base, compiles)

    @contextmanager
    def acting_as(self, role: Role) -> Iterator[None]:
        """Makes a role's adapter the active one. A reference without an adapter is the bare base.

        Finish the backward pass inside the block: activation checkpointing reads the active adapter again.
        """
        if role == "policy":
            yield
        elif not self.has(role):
            with self.peft_model.disable_adapter():
                yield
        else:
            self.peft_model.set_adapter(ADAPTER_NAMES[role])
            try:
                yield
            finally:
                self.peft_model.set_adapter(ADAPTER_NAMES["policy"])

    @contextmanager
    def perturbed(self, strength: float, seed: int = 0) -> Iterator[None]:
        """Adds noise to the adapter that moves each layer's output by about this share, for the start-up checks."""
        generator = torch.Generator().manual_seed(seed)
        saved = [weight.detach().clone() for weight, _ in self._probe_scales]
        for weight, scale in self._probe_scales:
            weight.data.add_(torch.randn(weight.shape, generator=generator).to(self.device), alpha=strength * scale)
        try:
            yield
        finally:
            for (weight, _), original in zip(self._probe_scales, saved, strict=True):
                weight.data.copy_(original)

    def logprobs(self, sequences: list[TokenSequence], entropy_gradient: bool = False) -> tuple[Tensor, Tensor]:
        """The log-prob and the entropy at each target of the sequences, end to end."""
        return self.forward.logprobs(sequences, self.target_ids(sequences), entropy_gradient)

    @torch.no_grad()
    def fixed_logprobs(self, sequences: list[TokenSequence]) -> Tensor:
        """The log-probs alone, without a gradient: those of the old policy, or of the reference."""
        return self.forward.fixed_logprobs(sequences, self.target_ids(sequences))

    def values(self, sequences: list[TokenSequence]) -> Tensor:
        """The value of the prefix before each target of the sequences. Call it as the critic."""
        assert self.value_head is not None
        return self.value_head(self.forward.states(sequences).float())[:, 0]

    def target_ids(self, sequences: list[TokenSequence]) -> Tensor:
        return to_device(target_ids(sequences), self.device)


def _probe_scale(layer: Any) -> float:
    """The std of B at which a fresh adapter's output is as large as its layer's."""
    name = ADAPTER_NAMES["policy"]
    weight_std = float(first_rows(layer.base_layer, 64).std())
    return weight_std * math.sqrt(3 * layer.in_features / layer.r[name]) / layer.scaling[name]
