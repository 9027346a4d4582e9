"""The GPU that a memory plan is made for: this rank's own, or one named on a machine that has none."""

import re
from dataclasses import dataclass

import torch

from grpo_cli.errors import UsageError
from grpo_cli.memory.footprint import GIB
from grpo_cli.messages import nearest

# GiB that CUDA can allocate, which is less than the nominal size.
CARD_GIB = {
    "t4": 14.5,
    "l4": 22.0,
    "a10g": 22.0,
    "rtx3090": 23.5,
    "rtx4090": 23.5,
    "rtx5090": 31.3,
    "a100-40": 39.4,
    "l40s": 44.3,
    "a6000": 47.4,
    "a100-80": 79.1,
    "h100": 79.1,
    "h200": 139.7,
}
_WITHOUT_BFLOAT16 = ("t4",)
_USABLE_SHARE = 0.97  # of a nominal size
CUDA_CONTEXT = _NCCL = GIB // 2


@dataclass(frozen=True)
class Card:
    name: str
    free: int  # bytes, before any weights are loaded
    has_bfloat16: bool = True

    @property
    def margin(self) -> int:
        """What a plan leaves unused, for fragmentation and for the kernels that CUDA loads later."""
        return max(GIB, self.free // 20)


def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return Card(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0], torch.cuda.is_bf16_supported(False))


def named_card(name: str, ranks: int = 1) -> Card:
    """A card by its name, or by its size in GB."""
    known = {_plain(card): card for card in CARD_GIB}
    card = known.get(plain := _plain(name)) or known.get(f"rtx{plain}")
    if card:
        gib = CARD_GIB[card]
    elif (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:g|gb|gib)?", name.strip().lower())) and 2 <= float(size[1]) < 1000:
        card, gib = f"{size[1]} GB", float(size[1]) * _USABLE_SHARE
    else:
        sizes = [card for card in CARD_GIB if card.startswith(f"{plain}-")]
        suggestion = f"Did you mean {' or '.join(sizes)}?" if sizes else nearest(name.lower(), CARD_GIB)
        raise UsageError(
            f"--card {name} is no card that grpo knows. {suggestion}\n"
            f"Give its size in GB, as in --card 24, or one of: {', '.join(CARD_GIB)}."
        )
    reserved = CUDA_CONTEXT + _NCCL if ranks > 1 else CUDA_CONTEXT
    return Card(card, int(gib * GIB) - reserved, card not in _WITHOUT_BFLOAT16)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|gb?$|[\s_-]", "", name.lower())
