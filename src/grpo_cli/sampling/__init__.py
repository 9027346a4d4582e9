"""The Sampler protocol, its engines, and sampling with scoring."""
