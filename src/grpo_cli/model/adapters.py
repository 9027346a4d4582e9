"""Reads and writes adapters in PEFT's format, and refuses one that cannot be trained or does not fit its base."""

import copy
import errno
import json
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.facts import ModelFacts, check_needs_no_code, file_of
from grpo_cli.model.families import without_weights
from grpo_cli.model.model import ADAPTER_NAMES, Model, Role
from grpo_cli.model.settings import ALL_LINEAR, LoraSettings, ModelSettings, base_named_by
from grpo_cli.model.targets import chosen_layers, layers_of, linear_layers, needs_full_names, renamed_for

# PEFT's options that are known to leave an adapter mere LoRA matrices, on the base as it is. vLLM serves no more.
_PLAIN_OPTIONS = """
task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode r lora_alpha lora_dropout
target_modules exclude_modules layers_to_transform layers_pattern rank_pattern alpha_pattern use_rslora fan_in_fan_out
init_lora_weights eva_config qalora_group_size megatron_core runtime_config ensure_weight_tying
"""
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal", "nora"
MERGE_INSTEAD = "Merge it into its base with PEFT's merge_and_unload, and name the result with model.name."
Shapes = dict[str, tuple[int, ...]]
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def lora_config(model: ModelSettings) -> Any:
    """PEFT's config for the policy: a new one, or that of the adapter to start from."""
    if model.adapter is None:
        rank, alpha = model.lora.rank, model.lora.alpha
        return LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=ALL_LINEAR)
    try:
        config = PeftConfig.from_pretrained(model.adapter)
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{model.adapter}/adapter_config.json cannot be read: {first_line(error)}") from None
    if not isinstance(config, LoraConfig) or config.peft_type != "LORA":
        raise UsageError(f"model.adapter={model.adapter} is no LoRA adapter. {MERGE_INSTEAD}")
    used = [
        name for name, value in vars(config).items() if value and value != "none" and name not in _PLAIN_OPTIONS.split()
    ]
    if config.init_lora_weights not in _PLAIN_STARTS:
        used.append(f"{config.init_lora_weights}, which changes the base")
    if used:
        raise UsageError(
            f"model.adapter={model.adapter} uses {', '.join(used)}, and only plain LoRA can be trained and sampled.\n"
            + MERGE_INSTEAD
        )
    config.lora_dropout, config.inference_mode, config.init_lora_weights = 0.0, False, True
    return config


def with_adapter(base: Any, config: Any, settings: ModelSettings) -> Any:
    """The base with a fresh adapter of this config, as a PEFT model.

    It is on the layers of the adapter to start from, or else of `model.lora.targets`.
    """
    targets, layers = settings.lora.targets, None
    if settings.adapter and needs_full_names(base):
        layers = layers_of(renamed_for(linear_layers(base), read_adapter(settings.adapter)[0]))
    elif not settings.adapter and (targets != ALL_LINEAR or needs_full_names(base)):
        layers = chosen_layers(base, targets)
    if layers is not None:
        config.target_modules = set(layers)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(base, config)
    if layers is not None and needs_full_names(base):  # PEFT has shortened them, to names that it would misread
        model.peft_config[ADAPTER_NAMES["policy"]].target_modules = set(layers)
    return model


def add_like_the_policys(model: Any, role: Role) -> None:
    """Adds a fresh adapter to each of the policy's layers. PEFT's own way chooses them anew, in a mixture wrongly."""
    name, own = ADAPTER_NAMES[role], ADAPTER_NAMES["policy"]
    config = model.peft_config[name] = copy.copy(model.peft_config[own])
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        layer.update_layer(name, layer.r[own], lora_alpha=layer.lora_alpha[own], config=config)
        for matrix in layer.lora_A[name], layer.lora_B[name]:
            matrix.float()


def base_of(source: str) -> dict[str, Any] | None:
    """The settings of the model that an adapter belongs on, or None if the folder or hub id holds no adapter."""
    if not (file := file_of(source, "adapter_config.json")):
        return None
    try:
        stored = json.loads(file.read_bytes())
        name = source if file_of(source, "config.json") else base_named_by(file, stored)
        if not name:
            raise ValueError("it names no base_model_name_or_path")
        revision = None if name == source or Path(name).is_dir() else stored.get("revision")
        return {"name": name, "revision": revision, "lora": LoraSettings(rank=stored["r"], alpha=stored["lora_alpha"])}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is no LoRA adapter's: {first_line(error)}") from None


def largest_rank(model: ModelSettings) -> int:
    """The rank that vLLM must have room for. An adapter may give some layers their own."""
    return max([model.lora.rank, *lora_config(model).rank_pattern.values()])


def read_adapter(adapter: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The LoRA matrices, and the copies of the base's embeddings or output layer that PEFT saves beside them."""
    file = Path(adapter, "adapter_model.safetensors")
    if Path(adapter).is_dir() and not file.exists() and not file.with_suffix(".bin").exists():
        raise UsageError(f"{file} is missing.")
    try:
        tensors = load_peft_weights(adapter, device="cpu")
    except Exception as error:
        raise UsageError(f"{file} cannot be read: {first_line(error)}") from None
    matrices = {name: tensor for name, tensor in tensors.items() if "lora_" in name}
    return matrices, {name: tensor for name, tensor in tensors.items() if name not in matrices}


def load_adapter(model: Model, adapter: str) -> None:
    matrices, copies = read_adapter(adapter)
    frozen = dict(model.peft_model.named_parameters(remove_duplicate=False))
    for name, saved in copies.items():
        # Within bfloat16's rounding, since either may have been held in it.
        if name not in frozen or not torch.allclose(saved.float(), frozen[name].float(), rtol=2**-7, atol=1e-7):
            raise UsageError(f"model.adapter={adapter} changes {name}, which is no LoRA matrix. {MERGE_INSTEAD}")
    model.load_weights("policy", matrices)


def write_adapter(folder: Path, model: Model, tensors: dict[str, Tensor]) -> None:
    """Writes the policy's adapter, with tensors that were kept from earlier."""
    _write(folder, model.peft_model.peft_config[ADAPTER_NAMES["policy"]].to_dict(), tensors)


def write_for_vllm(folder: Path, model: Any, tensors: dict[str, Tensor]) -> None:
    """Writes a PEFT model's adapter with one rank and one scale for all layers, which is all that vLLM reads."""
    config = model.peft_config[ADAPTER_NAMES["policy"]].to_dict()
    if config["rank_pattern"] or config["alpha_pattern"]:
        rank = max(len(tensor) for name, tensor in tensors.items() if "lora_A" in name)
        config |= {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}
        tensors = dict(tensors)
        for name in [name for name in tensors if "lora_A" in name]:
            other, missing = name.replace("lora_A", "lora_B"), rank - len(tensors[name])
            scale = model.get_submodule(name.partition(".lora_A")[0]).scaling[ADAPTER_NAMES["policy"]]
            tensors[name], tensors[other] = (
                F.pad(tensors[name], (0, 0, 0, missing)),
                F.pad(scale * tensors[other], (0, missing)),
            )
    _write(folder, config, tensors)


def _write(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | {"inference_mode": True}, indent=2, default=sorted))
    save_tensors(tensors, folder / "adapter_model.safetensors")


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With the mode that the umask gives, where safetensors would let only its owner read the file."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(mode)
    except SafetensorError as error:  # its only way to report a full disk
        raise OSError(errno.ENOSPC, first_line(error), str(path)) from None


def adapter_shapes(settings: ModelSettings, facts: ModelFacts) -> Shapes:
    """The shape of each of the policy's matrices, by the name that PEFT saves it under."""
    config = lora_config(settings)
    try:
        with torch.device("meta"):
            model = with_adapter(without_weights(facts.config, facts.trust_remote_code), config, settings)
    except UsageError:
        raise
    except Exception as error:
        check_needs_no_code(facts.name, error)
        whose = f"model.adapter={settings.adapter}" if settings.adapter else "A LoRA adapter"
        raise UsageError(f"{whose} cannot be put on {facts.name}: {first_line(error)}") from None
    every = {name.replace(".default.", "."): tuple(each.shape) for name, each in model.named_parameters()}
    shapes = {name: shape for name, shape in every.items() if "lora_" in name}
    if settings.adapter:
        _check_fit(settings.adapter, shapes, model.get_input_embeddings().weight.shape[0])
    return shapes


def _check_fit(adapter: str, expected: Shapes, vocabulary: int) -> None:
    matrices, copies = read_adapter(adapter)
    if any("lora_embedding" in name for name in expected):
        raise UsageError(f"model.adapter={adapter} adapts the embeddings, which cannot be trained. {MERGE_INSTEAD}")
    for name, tensor in copies.items():
        if len(tensor) != vocabulary and tensor.dim() == 2:
            raise UsageError(
                f"model.adapter={adapter} was trained with added tokens: its {name.removeprefix('base_model.model.')} "
                f"has {len(tensor)} rows, and the base's {vocabulary}. {MERGE_INSTEAD}"
            )
    if fault := shape_mismatch({name: tuple(tensor.shape) for name, tensor in matrices.items()}, expected):
        raise UsageError(f"The adapter {adapter} does not fit model.name: {fault}. Name the base that it was made for.")


def shape_mismatch(found: Shapes, expected: Shapes) -> str | None:
    """The first difference between saved tensors and the parameters that should take them."""
    found = renamed_for(expected, found)
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected:
            return f"it lacks {name}" if name in expected else f"the model has no place for {name}"
        if found[name] != expected[name]:
            return f"{name} is {list(found[name])}, and should be {list(expected[name])}"
    return None


def served_rank(rank: int) -> int:
    """The smallest rank that vLLM serves and that holds an adapter of this one."""
    return next(allowed for allowed in LORA_RANKS if allowed >= rank)
