# DPPO (Qi et al., 2026): a trust region on how far a token's probability has moved from the sampler's.
defaults: [grpo, _self_]
objective: shift_masked
mismatch: {reuse_logprobs: true}
