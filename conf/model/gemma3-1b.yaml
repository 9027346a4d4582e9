# Gated: accept its licence on the hub, and run `hf auth login`.
name: google/gemma-3-1b-it
