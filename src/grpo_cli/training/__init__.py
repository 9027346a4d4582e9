"""Collectors, the estimate, the update, checkpoints and the loop."""
