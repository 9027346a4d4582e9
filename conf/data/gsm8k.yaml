train: openai/gsm8k:main@train
eval: openai/gsm8k:main@test
instruction: 'Reason step by step, and put your final answer within \boxed{}.'
