"""One copy of the frozen base for the trainer and for vLLM in its process.

vLLM joins matrices that read the same input, such as the query's, the key's and the value's, into one. Each of the
trainer's is then a run of rows in one of vLLM's. It is found by its content, so only what is equal bit for bit
is shared.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from grpo_cli.errors import RunError
from grpo_cli.model.model import Model

_LEAST_SHARED = 0.95  # of the language model's bytes. The memory plan counts on all of them.


def frozen_matrices(model: Model) -> dict[str, nn.Parameter]:
    """The language model's, with its output layer."""
    own = {*model.decoder.parameters(), model.head.weight}
    named = model.base.named_parameters()
    return {name: each for name, each in named if each in own and each.dim() > 1 and "lora_" not in name}


def move_to_host(model: Model) -> None:
    """Makes room on the device for vLLM's copy, until `share_with` is called."""
    for parameter in frozen_matrices(model).values():
        parameter.data = parameter.data.cpu()


def share_with(model: Model, engines: Iterable[tuple[str, Tensor]]) -> None:
    """Points the trainer's frozen matrices at the engine's, and stops the run unless nearly all have an equal there."""
    unclaimed = defaultdict(list)
    for name, tensor in engines:
        unclaimed[_layer_of(name)].append(tensor.detach())
    matrices, unshared = frozen_matrices(model), {}
    for name, parameter in matrices.items():
        if (equal := _claim(parameter.data, unclaimed[_layer_of(name)])) is None:
            unshared[name] = parameter
        else:
            parameter.data = equal
    missing = sum(each.nbytes for each in unshared.values()) / sum(each.nbytes for each in matrices.values())
    if missing > 1 - _LEAST_SHARED:
        raise RunError(
            f"The base cannot be shared: vLLM holds {missing:.0%} of it in another form, "
            f"such as {next(iter(unshared))}.\n"
            "Set sampler.vllm.share_base=false if two copies fit, or use sampler=transformers or sampler=vllm_server."
        )
    for parameter in unshared.values():
        parameter.data = parameter.data.to(model.device)


def _layer_of(name: str) -> str | None:
    found = re.search(r"\.(\d+)\.", name)
    return found[1] if found else None


def _claim(matrix: Tensor, unclaimed: list[Tensor]) -> Tensor | None:
    """Takes the leading rows of the tensor that begins with this matrix, and leaves its other rows in the list."""
    for place, tensor in enumerate(unclaimed):
        if tensor.dim() != matrix.dim() or tensor.dtype != matrix.dtype:
            continue
        rows = tensor[: len(matrix)]
        if rows.shape == matrix.shape and all(torch.equal(rows[part].cpu(), matrix[part]) for part in (0, slice(None))):
            unclaimed[place] = tensor[len(matrix) :]
            return rows
    return None
