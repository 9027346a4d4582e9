# Needs reward.judge_url, reward.judge_model and reward.rubric. A judge's score is a grade, not a verdict.
fn: [judge]
correct: null
timeout: 60
