# Needs reward.pattern.
fn: [regex]
