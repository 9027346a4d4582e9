# @package _global_
# A standing pool keeps the engine full. It is for servers: elsewhere, time it first (docs/sampling.md).
rollout: {staleness: 1}
