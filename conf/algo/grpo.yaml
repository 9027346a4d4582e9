# GRPO: group-standardised rewards under a clipped ratio.
collector: plain
advantage: standardised
objective: clipped
reduction: sequence_mean
