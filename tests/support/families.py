"""A tiny random model of each family, with a window shorter than its text, and the stock pass to compare with."""

import json
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from support.tiny import NO_TEXT, STOPS, TURN_END, VOCABULARY, tokenizer

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "vocab_size": VOCABULARY,
    "eos_token_id": TURN_END,
    "bos_token_id": None,
    "pad_token_id": None,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
WINDOW = {"sliding_window": 4}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
CONV = {"layer_types": ["conv", "full_attention"], "head_dim": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
# Caps this low bend most scores and logits.
PACKED = {
    "qwen2": ALTERNATING | {"use_sliding_window": True, "head_dim": 16},
    "qwen3": ALTERNATING | {"use_sliding_window": True},
    "phi3": WINDOW | {"head_dim": 16},
    "mistral": WINDOW,
    "ministral": ALTERNATING,
    "olmo3": ALTERNATING,
    "gemma2": ALTERNATING
    | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 8.0, "query_pre_attn_scalar": 20}
    | {"tie_word_embeddings": True},
    "gemma3_text": ALTERNATING | {"tie_word_embeddings": True},
    "mixtral": WINDOW | LOCAL_EXPERTS,
    "qwen3_moe": EXPERTS | WINDOW | {"use_sliding_window": True, "mlp_only_layers": [0]},
    "gpt_oss": ALTERNATING | LOCAL_EXPERTS,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED_EXPERT,
    "qwen3_next": LINEAR | SHARED_EXPERT,
    "lfm2": CONV,
    "lfm2_moe": CONV | EXPERTS | {"num_dense_layers": 1},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 8}
# By a name of ours: the model's type, and its settings.
OTHERS = {
    "cohere2": ("cohere2", ALTERNATING | {"head_dim": 16, "logit_scale": 0.5}),
    "longrope": ("phi3", {"head_dim": 16, "original_max_position_embeddings": 8, "rope_parameters": LONGROPE}),
    "bamba": ("bamba", MAMBA | {"attn_layer_indices": [1], "head_dim": 16}),  # whose cache does not count positions
    "mamba": ("mamba", {}),
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
# Each with its language model's type, and its vision tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", TOWER),
    "mistral3": ("mistral", TOWER | {"model_type": "pixtral", "head_dim": 16}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER),
}


def family_model(models, name, **changes):
    """Its folder, among the session's models."""
    folder = models.root / "-".join(["family", name, *map(str, changes.values())])
    if folder.exists():
        return folder
    torch.manual_seed(0)
    if name in MULTIMODAL:
        kind, tower = MULTIMODAL[name]
        text = SIZES | PACKED[kind] | {"model_type": kind} | changes
        tied = text["tie_word_embeddings"]
        config = AutoConfig.for_model(name, text_config=text, vision_config=dict(tower), tie_word_embeddings=tied)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        kind, own = OTHERS.get(name) or (name, PACKED[name])
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | own | changes))
    words = tokenizer()
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(0, 0.1)[:, 0] = 0.8
        head = model.get_output_embeddings().weight
        head[:, 0] = 0.2
        head[[*words.encode("123 ."), *STOPS, NO_TEXT], 0] = 1
        for key, weight in model.named_parameters():
            if key.endswith(("sinks", "A_log")):  # so that sinks weigh, and a state fades slowly
                weight.normal_(0, 1) if key.endswith("sinks") else weight.normal_(-3, 1)
    model.generation_config = GenerationConfig(eos_token_id=STOPS)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if name in MULTIMODAL:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return folder


def stock(folder, adapter=None, **options):
    """The checkpoint in the class that it names, in transformers' plainest arithmetic."""
    import transformers

    [own_class] = json.loads((folder / "config.json").read_text())["architectures"]
    plainest = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = getattr(transformers, own_class).from_pretrained(
        folder, output_loading_info=True, **plainest | options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


def stock_logprobs(model, prompt, ids, temperature=1.0):
    """Of one whole sequence, with its entropies."""
    logits = model(input_ids=torch.tensor([[*prompt, *ids[:-1]]])).logits[0, len(prompt) - 1 :]
    log_p = (logits / temperature).log_softmax(-1)
    return log_p[range(len(ids)), list(ids)], -(log_p.exp() * log_p).sum(-1)


def by_parity():
    """The setting for a reward that leaves no group tied, whatever the model."""
    Path("parity.py").write_text(
        "def even(completion_ids, **_):\n    return [1 - ids[0] % 2 for ids in completion_ids]\n"
    )
    return "reward.fn=parity.py:even"
