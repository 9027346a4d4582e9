"""Accuracy, pass@k, majority vote, intervals and paired comparison."""
