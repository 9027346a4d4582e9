seed: 0
algo:
  name: t_ppo
  collector: windowed
  advantage: gae
  objective: clipped
  reduction: token_mean
  default_updates: 4
  whiten: true
  rescale: false
  entropy: 0.0
  nll: 0.0
  window: null
  clip:
    low: 0.2
    high: 0.28
  kl:
    beta: 0.01
    estimator: k3
    placement: loss
    refresh_every: 9
  overlong:
    factor: 0.0
    mask: false
  gae:
    gamma: 1.0
    lam: 0.95
    critic_lam: 1.0
    length_alpha: null
  critic:
    lr: null
    clip: null
    max_grad_norm: 1.0
    pretrain_steps: 0
    init: null
  mismatch:
    cap: 2.0
    reuse_logprobs: false
model:
  name: /ROOT/qwen2
  adapter: null
  dtype: auto
  fast_path: true
  lora:
    rank: 1
    alpha: 4
data:
  train: /ROOT/task.jsonl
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
  fn:
  - /ROOT/rewards.py:starts_with_one
  weights: null
  correct: first
  format: lenient
  pattern: null
  require_stop: false
  timeout: 10.0
  workers: 1
  max_failure_rate: 0.25
sampler:
  engine: auto
  max_rows: 64
  vllm:
    sleep: null
    kv_cache_gib: null
    max_num_seqs: 256
    enforce_eager: false
  server:
    urls:
    - http://127.0.0.1:8000
    api_key_env: VLLM_API_KEY
    adapter_dir: null
    timeout: 600.0
    retries: 10
    concurrency: 64
    overlap: false
rollout:
  prompts: 2
  group_size: 3
  max_new_tokens: 6
  temperature: 1.0
train:
  steps: 2
  updates: 2
  lr: 0.005
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: null
  activation_checkpointing: false
  fsdp: false
  save_every: 10
  keep_checkpoints: 3
eval:
  every: 2
  samples: 1
  limit: null
  temperature: null
  top_p: 1.0
  top_k: 0
  max_new_tokens: null
logger:
  backend: local
  report: false
  wandb:
    project: null
    entity: null
    name: null
    mode: null
    samples_every: 10
