"""Test-only vLLM plugin: plain-torch stand-ins for the C++ CPU kernels that the official (CUDA) wheel lacks.

Active only with VLLM_TARGET_DEVICE=cpu. Dense causal decoders only. Scheduler, paged KV cache, prefix cache,
the handling of adapters, sampler and server remain vLLM's own code.
"""

import os

import torch
import torch.nn.functional as F


def slot_mapping(query_start_loc, positions, block_table, out, block_size):
    counts = query_start_loc.diff().long()
    req = torch.repeat_interleave(torch.arange(len(counts)), counts)
    pos = positions[: len(req)]
    out[: len(req)] = block_table[req, pos // block_size].long() * block_size + pos % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]  # caches: [blocks, kv_heads, block_size, head_dim]
    rows = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // size, slots[rows] % size
    key_cache[block, :, offset] = key[rows]
    value_cache[block, :, offset] = value[rows]


def attention(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    **_,
):
    assert causal and alibi_slopes is None and s_aux is None and not softcap and sliding_window == -1
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for i, n in enumerate(seq_lens.tolist()):
        a, b = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-n // size)]
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        mask = None if b - a == 1 else torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        out = F.scaled_dot_product_attention(query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True)
        output[a:b] = out[0].transpose(0, 1)


def lora_product(inputs, weights, slots):
    """Each row times the matrix in its adapter's slot, or 0 without one. vLLM's own copies it for every row."""
    result = inputs.new_zeros(len(inputs), weights.shape[-2])
    for slot, weight in enumerate(weights):
        result += F.linear(inputs, weight.flatten(0, -2).to(inputs.dtype)) * (slots == slot)[:, None]
    return result


def lora_shrink(inputs, weights, output, slots, scaling=1.0):
    output[:, : weights.shape[-2]] = scaling * lora_product(inputs.to(output.dtype), weights, slots)


def lora_expand(inputs, weights, output, slots, offset, size, add_inputs=True):
    assert add_inputs
    output[:, offset : offset + size] += lora_product(inputs.to(output.dtype), weights, slots)


def register():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _custom_ops as ops
    from vllm.lora.ops import torch_ops
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attention
    for module in torch_ops, torch_ops.lora_ops:
        module.bgmv_shrink, module.bgmv_expand_slice = lora_shrink, lora_expand
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
