"""Makes a step's batch. Read `episode`, `scheduler`, `rules` and `feeds`, and then `pool` and `lockstep`."""
