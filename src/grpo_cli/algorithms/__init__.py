"""Pure tensor maths: advantages, objectives, reductions, KL. No model and no I/O."""
