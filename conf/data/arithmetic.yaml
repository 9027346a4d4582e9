# Sums and differences of numbers under 30. Needs no download.
train: generated:arithmetic
holdout: 0.15
