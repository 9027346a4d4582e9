# On-policy distillation (Agarwal et al., 2024): a teacher judges every sampled token. It needs algo.teacher.
defaults: [grpo, _self_]
advantage: teacher
reduction: token_mean
