"""The two ways from sequences to log-probs, plain and packed, and the check that chooses between them."""
