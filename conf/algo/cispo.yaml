# CISPO: clips the importance weight, so every token keeps a gradient.
defaults: [grpo, _self_]
objective: clipped_weight
reduction: token_mean
clip: {low: 1.0, high: 4.0}
