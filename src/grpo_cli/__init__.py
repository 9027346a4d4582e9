"""Reinforcement learning for language models, from the command line.

Every module here is internal. The public surface is the commands, the settings, the run folder and the
signatures of users' own rewards, advantages and objectives: see docs/architecture.md.
"""
