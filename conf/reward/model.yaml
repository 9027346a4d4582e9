# Needs reward.model.
fn: [model]
