# SAPO: a smooth gate in place of the clip.
defaults: [grpo, _self_]
objective: soft_gate
