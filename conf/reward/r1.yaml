# A right answer, and a little for the think/answer format.
fn: [math, think_format]
weights: [1.0, 0.2]
