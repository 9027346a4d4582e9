"""All of an algorithm's maths: advantages, objectives, reductions, KL and the losses. No model and no I/O.

docs/grpo.md explains the words, and docs/algorithms.md how the parts combine. Each part is a small class that declares
its own settings. The modules use tensors' methods and never import torch, so that a config can be checked without it.
"""
