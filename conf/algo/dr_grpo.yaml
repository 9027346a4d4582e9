# Dr. GRPO: neither length nor std normalisation.
defaults: [grpo, _self_]
advantage: centred
reduction: constant
