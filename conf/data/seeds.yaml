# Rows with nothing but a seed, for an environment whose reset states the task.
train: generated:seeds
holdout: 0.02
