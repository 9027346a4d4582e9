# Needs reward.judge_url, reward.judge_model and reward.rubric.
fn: [judge]
timeout: 60
