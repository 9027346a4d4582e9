# GPG: the plain policy gradient, rescaled for the groups that are tied.
collector: refill
advantage: centred
rescale: true
objective: log_prob
reduction: token_mean
default_updates: 1
