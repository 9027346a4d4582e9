# @package _global_
# A standing pool keeps the engine full. docs/performance.md has the measurements behind this mix.
rollout: {staleness: 1}
