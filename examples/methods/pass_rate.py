"""Draws a problem in proportion to 1 minus its pass rate so far (Kimi k1.5; Kimi Team, 2025, arXiv:2501.12599).

    grpo train rollout.selector._target_=examples/methods/pass_rate.py:PassRate

A problem that was never tried counts as unsolved. `floor` lets a solved one come back now and then.
"""

import itertools


class PassRate:
    def __init__(self, problems, floor=0.02):
        self.floor, self.passed, self.tried = floor, [0] * len(problems), [0] * len(problems)
        self.cumulative = None  # of the weights, until the next results come

    def choose(self, rng):
        if self.cumulative is None:
            rates = (passed / max(tried, 1) for passed, tried in zip(self.passed, self.tried, strict=True))
            self.cumulative = list(itertools.accumulate(max(1 - rate, self.floor) for rate in rates))
        return rng.choices(range(len(self.tried)), cum_weights=self.cumulative)[0]

    def observe(self, index, rewards, correct):
        self.passed[index] += correct.count(True)
        self.tried[index] += len(correct)
        self.cumulative = None

    def state_dict(self):
        return {"passed": self.passed, "tried": self.tried}

    def load_state_dict(self, state):
        self.passed, self.tried, self.cumulative = state["passed"], state["tried"], None
