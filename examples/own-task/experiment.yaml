# Your own data and rewards: the model learns to rewrite dates as YYYY-MM-DD, and to say nothing else.
algo: grpo
model: smollm2-135m
data:
  train: dates.csv
  prompt_template: 'May 4, 1999 -> 1999-05-04\n23 October 2015 -> 2015-10-23\n{written} ->'
  chat_template: false   # the model continues this text
reward:
  fn: [rewards.py:right_date, rewards.py:nothing_else]
  correct: right_date   # the one that the accuracy goes by
  weights: [1, 0.2]
rollout: {prompts: 8, group_size: 8, max_new_tokens: 14, stop: '\n'}
train: {steps: 10, updates: 2, lr: 2.0e-4, warmup_steps: 2}
