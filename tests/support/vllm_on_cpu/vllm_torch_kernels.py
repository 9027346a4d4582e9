"""Test-only vLLM plugin: plain-torch stand-ins for the C++ CPU kernels that the official (CUDA) wheel lacks.

Active only with VLLM_TARGET_DEVICE=cpu. Causal decoders with attention only. Scheduler, paged KV cache, prefix cache,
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
    assert causal and alibi_slopes is None
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for i, n in enumerate(seq_lens.tolist()):
        a, b = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-n // size)]
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        if sliding_window > 0:  # blocks before the window have been freed
            first = max(n - (b - a) + 1 - sliding_window, 0)
            k, v, n = k[:, :, first:], v[:, :, first:], n - first
        q, mask = query[a:b].transpose(0, 1)[None], None
        if b - a > 1:
            mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
            mask = mask.triu(n - (b - a) + 1 - sliding_window) if sliding_window > 0 else mask
        if softcap or s_aux is not None:
            out = capped_or_with_sinks(q, k, v, mask, scale, softcap, s_aux)
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[a:b] = out[0].transpose(0, 1)


def capped_or_with_sinks(q, k, v, mask, scale, softcap, sinks):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks[:, None, None])
    return (scores - total).exp() @ v


def experts(kernel, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
    """Each token through its chosen experts. Without this, an engine with adapters asks for Triton on a CPU too."""
    assert activation.value == "silu" and not options["apply_router_weight_on_input"]
    assert kernel.w1_bias is None and kernel.w2_bias is None
    total = torch.zeros_like(hidden_states)
    for expert in topk_ids.unique().tolist():
        rows, ranks = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden_states[rows], w1[expert]).chunk(2, -1)
        total.index_add_(0, rows, F.linear(F.silu(gate) * up, w2[expert]) * topk_weights[rows, ranks, None])
    output.copy_(total)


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
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attention
    TritonExperts.apply = experts
    for module in torch_ops, torch_ops.lora_ops:
        module.bgmv_shrink, module.bgmv_expand_slice = lora_shrink, lora_expand
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
