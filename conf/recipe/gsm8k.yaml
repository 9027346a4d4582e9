# DAPO on GSM8K with Qwen2.5-0.5B-Instruct, for one GPU.
defaults:
  - algo: dapo
  - model: qwen-0.5b
  - data: gsm8k
rollout: {prompts: 64}
train: {lr: 3.0e-5}
eval: {every: 20}
