"""The run folder, the console, wandb and the report."""
