"""Reads and writes adapters in PEFT's format."""

import errno
import json
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from grpo_cli.config.schema import Model
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.memory import to_host
from grpo_cli.model.policy import ADAPTER_NAMES, Policy

# vLLM cannot serve these, and they would make the policy's adapter more than its LoRA matrices.
_UNSUPPORTED = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "alora_invocation_tokens")


def lora_config(model: Model) -> Any:
    """PEFT's config for the policy: a new one on all linear layers, or that of the adapter to start from."""
    if model.adapter is None:
        rank, alpha = model.lora.rank, model.lora.alpha
        return LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
    config = PeftConfig.from_pretrained(model.adapter)
    used = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    if config.bias != "none":
        used.append("bias")
    if str(config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq")):
        used.append(f"{config.init_lora_weights}, which changes the base")
    if used:
        raise UsageError(
            f"model.adapter={model.adapter} uses {', '.join(used)}, and only plain LoRA can be trained and sampled.\n"
            "Merge it into its base with PEFT's merge_and_unload, and name the result with model.name."
        )
    config.lora_dropout, config.inference_mode, config.init_lora_weights = 0.0, False, True
    return config


def load_adapter(policy: Policy, adapter: str) -> None:
    try:
        policy.load_weights("policy", load_peft_weights(adapter, device="cpu"))
    except Exception as error:
        raise UsageError(f"The adapter {adapter} does not fit model.name: {first_line(error)}.") from None


def write_adapter(folder: Path, policy: Policy, tensors: dict[str, Tensor] | None = None) -> None:
    """Writes the policy's adapter: as it is now, or with tensors that were kept from earlier."""
    config = policy.model.peft_config[ADAPTER_NAMES["policy"]].to_dict() | {"inference_mode": True}
    tensors = tensors or to_host(policy.weights("policy"))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, default=sorted))
    save_tensors(tensors, folder / "adapter_model.safetensors")


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # its only way to report a full disk
        raise OSError(errno.ENOSPC, first_line(error), str(path)) from None
