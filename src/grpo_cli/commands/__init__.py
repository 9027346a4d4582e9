"""What each command does: it builds the parts that the other folders have, from the whole config, and runs them."""
