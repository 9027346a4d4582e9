"""Shows a run to people: metrics, warnings, the console, wandb and the report."""
