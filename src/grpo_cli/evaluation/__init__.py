"""Accuracy, pass@k, majority vote, and their intervals."""
