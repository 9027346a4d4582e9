# @package _global_
# Each algorithm as it was published: a step trains on what its own policy sampled.
rollout: {staleness: 0}
