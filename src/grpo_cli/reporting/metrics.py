"""A rollout's figures for metrics.jsonl. Names are TRL's where the meaning is the same."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import pstdev

from grpo_cli.evaluation.summary import mean
from grpo_cli.records import Metrics, Rollout

GAP = "sampling/sampling_logp_difference/mean"
GAP_WARNING, GAP_LIMIT = 0.1, 0.5  # the noise of bfloat16 is about 0.03


class Stopwatch:
    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.phases: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.phases[f"time/{phase}"] = time.perf_counter() - start

    def metrics(self) -> Metrics:
        return {"step_time": time.perf_counter() - self.started} | self.phases


def sampled_tokens(rollout: Rollout) -> int:
    return sum(len(response.ids) - response.start for group in rollout.sampled for response in group.completions)


def rollout_metrics(rollout: Rollout) -> Metrics:
    """Over all that was sampled: the groups that a collector keeps are a biased sample."""
    responses = [response for group in rollout.sampled for response in group.completions]
    finished = [response for response in responses if response.finished]
    compared = [group for group in rollout.sampled if len(group.scored) > 1]
    rewards = [response.reward for response in finished if response.reward is not None]
    judged = any(response.score.correct is not None for response in finished)
    metrics: Metrics = {
        "reward": mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        "accuracy": mean(bool(response.score.correct) for response in finished) if judged else None,
        "completions/mean_length": mean(len(response.ids) for response in finished),
        "completions/clipped_ratio": mean(response.finish == "length" for response in finished),
        "completions/carried": len(responses) - len(finished),
        "frac_reward_zero_std": mean(group.tied for group in compared),
        "groups/sampled": len(rollout.sampled),
        "groups/kept": len(rollout.kept),
        "groups/mixed": sum(group.outcome == "mixed" for group in rollout.sampled),
        "sampling/rounds": rollout.rounds,
    }
    for status in ("wrong", "no_answer", "unscored", "timed_out", "failed"):
        metrics[f"grading/{status}"] = sum(response.score.status == status for response in finished)
    series = defaultdict(list)
    for response in finished:
        for name, value in response.score.parts.items():
            series[f"rewards/{name}/mean"].append(value)
        for name, value in response.score.logged.items():
            if isinstance(value, float):
                series[f"logged/{name}"].append(value)
    for name, values in series.items():
        if name.startswith("rewards/") and (present := [value for value in values if value is not None]):
            metrics[name.removesuffix("mean") + "std"] = pstdev(present)
    return metrics | {name: mean(values) for name, values in series.items()}
