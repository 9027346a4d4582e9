# Its prompts already ask for a last line that starts with "Answer:".
train: BytedTsinghua-SIA/DAPO-Math-17k@train
