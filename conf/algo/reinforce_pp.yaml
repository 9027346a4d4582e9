# REINFORCE++ with a baseline: centred in the group, whitened over the batch.
defaults: [grpo, _self_]
advantage: centred
whiten: true
reduction: token_mean
