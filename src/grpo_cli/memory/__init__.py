"""Plans a GPU's memory before any weights load: what a model takes, what a card has, and how they share it."""
