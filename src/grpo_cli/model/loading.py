"""Builds the Policy: loads the base, adds the adapters, shards it if asked, and proves the fast path."""

import copy
import warnings
from typing import Any

import torch
from peft import get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer

from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError, first_line
from grpo_cli.model.adapters import load_adapter, lora_config
from grpo_cli.model.facts import ModelInfo, base_dtype
from grpo_cli.model.forward.self_check import choose_path
from grpo_cli.model.kernels.linear import FusedLinear
from grpo_cli.model.policy import ADAPTER_NAMES, Policy, Role
from grpo_cli.seeds import derive_seed
from grpo_cli.system.ranks import Ranks


def load_policy(config: Config, info: ModelInfo, ranks: Ranks, training: bool = True) -> Policy:
    dtype = base_dtype(config, has_bfloat16=ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    try:
        base = AutoModelForCausalLM.from_pretrained(config.model.name, config=copy.deepcopy(info.config), dtype=dtype)
    except (OSError, ValueError) as error:
        raise UsageError(f"The weights of {config.model.name} could not be loaded: {first_line(error)}") from None
    policy = Policy(_add_adapters(base, config, training), ranks.device, config.rollout.temperature)
    policy.may_pad = not info.depends_on_batch_length
    if config.model.adapter:
        load_adapter(policy, config.model.adapter)
    if policy.has("reference"):
        policy.load_weights("reference", policy.weights("policy"))
    if training and config.train.activation_checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if training and config.train.fsdp and ranks.size > 1:
        _shard(policy, ranks)
    policy.model.to(ranks.device).train()
    for module in policy.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, FusedLinear) and not policy.sharded:
            module.store_transposed()
    choose_path(policy, info.tokenizer, "model.fast_path is off" if not config.model.fast_path else info.misfit, ranks)
    return policy


def _add_adapters(base: Any, config: Config, training: bool) -> Any:
    algo = config.algo
    roles: list[Role] = ["policy"]
    if training and config.has_reference_adapter:
        roles.append("reference")
    if training and algo.has_critic:
        roles.append("critic")
    lora = lora_config(config.model)
    lora._register_custom_module({nn.Linear: FusedLinear})
    model = None
    for role in roles:
        # PEFT draws from the global generator. On the CPU, so that every rank and device starts alike.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(derive_seed(config.seed, role))
            if model is None:
                model = get_peft_model(base, lora)
            else:
                model.add_adapter(ADAPTER_NAMES[role], copy.copy(model.peft_config[ADAPTER_NAMES["policy"]]))
    assert model is not None
    model.set_adapter(ADAPTER_NAMES["policy"])
    return model


def _shard(policy: Policy, ranks: Ranks) -> None:
    """Only the frozen decoder layers. The adapters stay whole on every rank, and their gradients are summed by hand."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    layers = [module for module in policy.decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        adapters = {parameter for name, parameter in layer.named_parameters() if "lora_" in name}
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=adapters)
    policy.sharded = True
