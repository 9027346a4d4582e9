# PPO: per-token advantages from a critic. It can collapse on long responses, for which vc_ppo was made.
collector: plain
advantage: gae
whiten: true
objective: clipped
reduction: token_mean
kl: {placement: reward}
