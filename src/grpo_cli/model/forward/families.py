"""What a model's architecture allows of the forward pass, where a short probe could not show it."""

from grpo_cli.model.facts import ModelFacts


def depends_on_batch_length(facts: ModelFacts) -> bool:
    """Whether the position encoding changes with the longest row of a batch, so that even padding is wrong."""
    rope = getattr(facts.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") in ("dynamic", "longrope")


def why_not_packed(facts: ModelFacts) -> str | None:
    """Why the packed pass would be wrong for this model, or None if nothing is known against it."""
    config = facts.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or [])
    if layer_types - {"full_attention"}:
        return f"it has {', '.join(sorted(layer_types - {'full_attention'}))} layers"
    if not layer_types and (getattr(config, "sliding_window", None) or facts.context) < facts.context:
        return "it has a sliding window"
    if getattr(config, "final_logit_softcapping", None) or getattr(config, "attn_logit_softcapping", None):
        return "its logits are soft-capped"
    if any(hasattr(config, name) for name in ("state_size", "mamba_d_state", "conv_kernel", "lru_width")):
        return "it has recurrent layers"
    if depends_on_batch_length(facts):
        return "its position encoding depends on the length of the batch"
    return None
