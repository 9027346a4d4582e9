# GSPO: one ratio, and one clip, per response.
defaults: [grpo, _self_]
objective: sequence_clipped
clip: {low: 3.0e-4, high: 4.0e-4}
