# PPO: per-token advantages from a critic.
collector: plain
advantage: gae
whiten: true
objective: clipped
reduction: token_mean
kl: {placement: reward}
