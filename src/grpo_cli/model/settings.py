"""The settings under `model`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval

from grpo_cli.settings import (
    HOUSEKEEPING,
    MAY_CHANGE,
    PATH_OR_HUB_ID,
    Names,
    PositiveInt,
    Section,
)

ALL_LINEAR = "all-linear"


class LoraSettings(Section):
    rank: Annotated[int, Interval(ge=1, le=512)] = 32
    """The rank of the adapter's matrices. A higher one can learn more, and takes more memory."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by alpha / rank."""
    targets: str | Names = ALL_LINEAR
    """The layers that get an adapter: a list such as `[q_proj,v_proj]`, or a regular expression. `all-linear` is all
    but the output layer, routers and a vision tower."""


class ModelSettings(Section):
    name: Annotated[str, PATH_OR_HUB_ID]
    """The base model, as its id on the Hugging Face hub or as a folder. Its weights stay frozen."""
    revision: Annotated[str | None, MAY_CHANGE] = None
    """A branch, tag or commit of that model on the hub. Null is the latest; a stored run keeps the one it began
    with."""
    trust_remote_code: Annotated[bool, HOUSEKEEPING] = False
    """Run the Python files that come with the model, and with a teacher. Pin `model.revision` with it."""
    adapter: Annotated[str | None, PATH_OR_HUB_ID] = None
    """A PEFT LoRA adapter to start from or to evaluate. It brings its rank and, unless you name one, its base model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The number type of the base's weights. `auto` is bfloat16 on a GPU that has it, and else float32. Adapters and
    log-probs are always float32."""
    quantization: Literal["nf4"] | None = None
    """`nf4` holds the base's linear layers in 4 bits. It saves memory, not time, and needs the `nf4` extra."""
    fast_path: Annotated[bool, HOUSEKEEPING] = True
    """Runs responses end to end without padding, behind one copy of their prompt, if a check at start-up shows that
    this gives the model's own results."""
    compile: Annotated[bool, HOUSEKEEPING] = False
    """Uses `torch.compile` between the matrix products of an update. `grpo doctor --full` times what that gains."""
    lora: LoraSettings


def adapter_inside(folder: str) -> Path | None:
    """An adapter in a subfolder of a model's, as verl's merger leaves it in `lora_adapter`."""
    found = (file.parent for file in sorted(Path(folder).glob("*/adapter_config.json")))
    return next((each for each in found if re.search("(?i)lora|adapter|^default$", each.name)), None)


def base_named_by(adapter_config: Path, stored: dict[str, Any]) -> str | None:
    """The base that an adapter's config names, or else the model whose folder it lies in."""
    around = (folder for folder in adapter_config.parents[:2] if (folder / "config.json").is_file())
    return stored.get("base_model_name_or_path") or next(map(str, around), None)
