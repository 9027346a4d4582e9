"""`grpo import`: reads a recipe of verl or TRL, without running it, and writes the same experiment as our YAML."""
