# A few minutes on two CPU cores. Much of the gain is learning to answer briefly.
defaults:
  - algo: grpo
  - model: smollm2-135m
  - data: arithmetic
  - reward: math
reward: {require_stop: true}
rollout: {prompts: 8, group_size: 8, max_new_tokens: 16}
train: {steps: 12, lr: 2.0e-4, warmup_steps: 2, save_every: 4}
eval: {every: 12}
# A critic's usual 50 steps of pretraining would leave none for the policy.
at_most: {algo.critic.pretrain_steps: 3}
