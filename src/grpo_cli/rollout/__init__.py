"""Makes a step's batch: the turn loop, the rules that say which groups a batch needs, and the scheduler."""
