# RLOO: the baseline is the mean reward of the other responses.
defaults: [grpo, _self_]
advantage: leave_one_out
reduction: sequence_sum
