# @package _global_
data:
  train: DigitalLearningGmbH/MATH-lighteval:default@train
  eval: HuggingFaceH4/MATH-500@test
  instruction: 'Reason step by step, and put your final answer within \boxed{}.'
# Its solutions are longer than the default allows.
rollout: {max_new_tokens: 2048}
