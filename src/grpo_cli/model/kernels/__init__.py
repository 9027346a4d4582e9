"""The attention, the linear layers and the output head of the packed forward pass."""
