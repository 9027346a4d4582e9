# DAPO: clip-higher, dynamic sampling, token-level loss, overlong shaping.
defaults: [grpo, _self_]
collector: dynamic
reduction: token_mean
clip: {high: 0.28}
overlong: {factor: 0.5}
