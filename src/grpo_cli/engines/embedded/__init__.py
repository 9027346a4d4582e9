"""The `transformers` engine, which samples from the trainer's own model, so that there is no adapter to send."""
