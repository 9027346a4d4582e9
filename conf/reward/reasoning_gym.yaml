# For data=reasoning_gym:TASK.
fn: [reasoning_gym]
