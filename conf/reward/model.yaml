# Needs reward.model.
fn: [model]
correct: null
