"""One frozen base with its adapters: packing, log-probs and values."""
