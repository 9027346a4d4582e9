# @package _global_
# Its prompts already ask for a last line that starts with "Answer:".
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train
# Its solutions are longer than the default allows.
rollout: {max_new_tokens: 4096}
