"""Engines sample tokens from the policy: in the trainer's own model, in vLLM beside it, or on vLLM servers."""
