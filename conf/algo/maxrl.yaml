# MaxRL (Tajwar et al., 2026): advantages relative to the group's mean, so that hard prompts weigh more.
defaults: [grpo, _self_]
advantage: relative
