# DAPO on GSM8K with Qwen2.5-0.5B-Instruct, for one GPU. The rates of its 400 updates sum to about those of verl's LoRA
# recipe, and like that recipe it has a small KL term.
defaults:
  - algo: dapo
  - model: qwen-0.5b
  - data: gsm8k
algo: {kl: {beta: 0.001}}
rollout: {prompts: 64}
train: {steps: 100, lr: 1.0e-5}
eval: {every: 20}
