# Every default, once. docs/settings.md says what each key means.
seed: 0
run:
  dir: null
algo:
  name: null
  collector: plain
  advantage: standardised
  objective: clipped
  reduction: sequence_mean
  default_updates: 4
  std: population
  whiten: false
  rescale: false
  entropy: 0.0
  nll: 0.0
  clip: {low: 0.2, high: 0.2}
  gate: {tau_positive: 1.0, tau_negative: 1.05}
  kl: {beta: 0.0, estimator: k3, placement: loss, refresh_every: 0}
  overlong: {factor: 0.0, start: 0.8, mask: false}
  rounds: {max: 4, adaptive: true, min_useful: 0.6}
  budget: {tokens: null, share: 0.5}
  window: null
  gae: {gamma: 1.0, lam: 0.95, critic_lam: null, length_alpha: null}
  critic: {lr: null, clip: 0.2, max_grad_norm: 1.0, pretrain_steps: 0, init: null}
  mismatch: {cap: 2.0, reuse_logprobs: false}
model:
  name: null
  adapter: null
  dtype: auto
  fast_path: true
  lora: {rank: 32, alpha: 32}
data:
  train: null
  eval: null
  prompt_column: null
  answer_column: null
  raw_answer: false
  system_prompt: null
  instruction: null
  chat_template: true
  last_assistant: null
  encoding: null
  duplicates: drop
  max_prompt_tokens: 1024
  holdout: 0.1
  seed: 0
reward:
  fn: [math]
  weights: null
  correct: first
  format: lenient
  pattern: null
  require_stop: false
  timeout: 10.0
  workers: 2
  max_failure_rate: 0.25
sampler:
  engine: auto
  max_rows: null
  vllm: {sleep: null, kv_cache_gib: null, max_num_seqs: null, enforce_eager: false}
  server:
    urls: ["http://127.0.0.1:8000"]
    api_key_env: VLLM_API_KEY
    adapter_dir: null
    timeout: 600.0
    retries: 10
    concurrency: 64
    overlap: false
rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 512
  temperature: 1.0
train:
  steps: 200
  updates: null
  lr: 1.0e-5
  warmup_steps: 5
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: null
  activation_checkpointing: false
  fsdp: false
  save_every: 10
  keep_checkpoints: 3
eval:
  every: 50
  samples: 1
  limit: null
  temperature: null
  top_p: 1.0
  top_k: 0
  max_new_tokens: null
logger:
  backend: local
  report: true
  wandb: {project: null, entity: null, name: null, mode: null, samples_every: 10}
