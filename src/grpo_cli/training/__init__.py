"""The training loop, the stages from a batch to updates, the actor, the critic and checkpoints."""
