"""A task owns its problems, its prompt, its environment and its rewards. A run trains on a weighted mix of tasks."""
