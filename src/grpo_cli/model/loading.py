"""Builds the Model: loads the base, adds the adapters, shards it if asked, and proves the fast path."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from grpo_cli.model.adapters import add_like_the_policys, load_adapter, lora_config, read_adapter, with_adapter
from grpo_cli.model.devices import reuse_host_memory
from grpo_cli.model.facts import ModelFacts, load_base
from grpo_cli.model.families import why_not_packed
from grpo_cli.model.kernels.linear import FusedLinear
from grpo_cli.model.model import ADAPTER_NAMES, Model, Role
from grpo_cli.model.quantisation import compute_alike, is_quantised, loading_options
from grpo_cli.model.self_check import choose_path, compile_if_right
from grpo_cli.model.settings import ModelSettings
from grpo_cli.seeds import derive_seed
from grpo_cli.system.ranks import Ranks


@dataclass(frozen=True)
class ModelOptions:
    """What the algorithm and the trainer ask of the model."""

    seed: int
    temperature: float
    roles: tuple[Role, ...] = ("policy",)  # the adapters to add
    activation_checkpointing: bool = False
    sharded: bool = False
    compiles: bool = False


def base_dtype(settings: ModelSettings, has_bfloat16: bool) -> torch.dtype:
    """The type of the frozen weights. `has_bfloat16` says whether the device is a GPU that computes in it."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def why_plain(settings: ModelSettings, facts: ModelFacts) -> str | None:
    """Why the model will take the plain path, as far as that is known before the start-up check."""
    if not settings.fast_path:
        return "model.fast_path is off"
    if settings.adapter and any("lm_head" in name for name in read_adapter(settings.adapter)[0]):
        return "the adapter is on the output layer too"
    return why_not_packed(facts.config)


def load_model(settings: ModelSettings, facts: ModelFacts, options: ModelOptions, ranks: Ranks) -> Model:
    """The policy on this rank's device, on the fastest forward pass that passes its check."""
    dtype = base_dtype(settings, has_bfloat16=ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    quantising = loading_options(settings, facts.config, dtype, ranks.device)
    base = load_base(facts, config=copy.deepcopy(facts.config), dtype=dtype, **quantising)
    compute_alike(base, dtype)
    model = Model(_add_adapters(base, settings, options, facts.revision), ranks.device, options.temperature)
    if settings.adapter:
        load_adapter(model, settings.adapter)
    if model.has("reference"):
        model.load_weights("reference", model.weights("policy"))
    if model.has("critic") and settings.adapter:
        model.load_weights("critic", model.weights("critic") | model.weights("policy"))
    if options.activation_checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if options.sharded and ranks.size > 1:
        _shard(model, ranks)
    model.peft_model.to(ranks.device).train()
    for module in model.peft_model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, FusedLinear) and not model.sharded:
            module.store_transposed()
    reuse_host_memory(ranks.device)
    choose_path(model, facts.tokenizer, why_plain(settings, facts), ranks)
    if options.compiles:
        compile_if_right(model, facts.tokenizer, ranks)
    return model


def _add_adapters(base: Any, settings: ModelSettings, options: ModelOptions, revision: str | None) -> Any:
    lora = lora_config(settings)
    lora.revision = revision
    if not is_quantised(base):
        lora._register_custom_module({nn.Linear: FusedLinear})
    model = None
    for role in options.roles:
        # PEFT draws from the global generator. On the CPU, so that every rank and device starts alike.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(derive_seed(options.seed, role))
            if model is None:
                model = with_adapter(base, lora, settings)
            else:
                add_like_the_policys(model, role)
    assert model is not None
    model.set_adapter(ADAPTER_NAMES["policy"])
    return model


def _shard(model: Model, ranks: Ranks) -> None:
    """Shards the frozen decoder layers. The adapters stay whole on every rank, and their gradients are summed."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    layers = [module for module in model.decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        adapters = {parameter for name, parameter in layer.named_parameters() if "lora_" in name}
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=adapters)
    model.sharded = True
