"""A baseline in which longer responses weigh more (OPO; Hao et al., 2025, arXiv:2505.23585).

    grpo train algo.advantage._target_=examples/methods/length_weighted.py:length_weighted train.updates=1

It has the least variance if a response's squared gradient grows as its length does.
"""


def length_weighted(rewards, lengths):
    """Each reward, minus the group's mean reward weighted by length."""
    shifted = rewards - rewards[0]  # so that equal rewards give exactly 0
    return shifted - (lengths * shifted).sum() / lengths.sum()
