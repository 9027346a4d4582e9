"""One frozen base model, with the policy, the reference and the critic as LoRA adapters on it."""
