# The environment's own rewards alone.
fn: []
