# DeepSeek-R1: no length normalisation, and a KL term toward a moving reference.
defaults: [grpo, _self_]
reduction: sequence_sum
kl: {beta: 0.001, refresh_every: 400}
