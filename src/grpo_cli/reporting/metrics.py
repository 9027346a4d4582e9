"""A batch's figures for metrics.jsonl. Names are TRL's where the meaning is the same."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import pstdev

from grpo_cli.evaluation.episodes import episode_metrics
from grpo_cli.records import Batch, Episode, Group, Metrics, by_task, mean

GAP = "sampling/sampling_logp_difference/mean"  # between the sampler's log-probs and the trainer's


class Stopwatch:
    """Times the phases of a step."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.phases: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.phases[phase] = self.phases.get(phase, 0.0) + time.perf_counter() - start

    def split(self, phase: str, part: str, seconds: float) -> None:
        """Books some of a phase's time under another name."""
        self.phases[part] = min(seconds, self.phases[phase])
        self.phases[phase] -= self.phases[part]

    def metrics(self) -> Metrics:
        phases = {f"time/{phase}": seconds for phase, seconds in self.phases.items()}
        return {"step_time": time.perf_counter() - self.started, **phases}


def sampled_tokens(batch: Batch) -> int:
    """The tokens that were sampled for this step, in the groups that it discarded too."""
    return sum(len(turn.ids) for group in batch.sampled for episode in group.episodes for turn in episode.fresh_turns)


def batch_metrics(batch: Batch) -> Metrics:
    """The figures of the whole batch, and under `tasks/NAME/` those of each task in it."""
    metrics = _group_metrics(batch.sampled, batch.kept) | {"sampling/rounds": batch.rounds} | batch.metrics
    kept = by_task(batch.kept)
    for task, sampled in by_task(batch.sampled).items():
        if task is not None:
            own = _group_metrics(sampled, kept.get(task, []))
            metrics |= {f"tasks/{task}/{name}": value for name, value in own.items()}
    return metrics


def _group_metrics(sampled: Sequence[Group], kept: Sequence[Group]) -> Metrics:
    """Over all that was sampled, since the groups that a rule keeps are a biased sample."""
    episodes = [episode for group in sampled for episode in group.episodes]
    finished = [episode for episode in episodes if episode.finished]
    rewards = [episode.reward for episode in finished if episode.reward is not None]
    metrics: Metrics = {
        "reward": mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        "accuracy": _accuracy(sampled),
        "completions/mean_length": mean(episode.length for episode in finished),
        "completions/clipped_ratio": mean(episode.finish == "length" for episode in finished),
        "completions/looped": sum(episode.looped for episode in finished),
        "completions/carried": len(episodes) - len(finished),
        "frac_reward_zero_std": mean(group.tied for group in sampled if len(group.scored) > 1),
        "groups/sampled": len(sampled),
        "groups/kept": len(kept),
        "groups/mixed": sum(group.outcome == "mixed" for group in sampled),
        "grading/retried": sum(episode.score.retried is not None for episode in finished),
        "grading/stalled": sum(episode.score.stalled is not None for episode in finished),
    }
    for status in ("wrong", "no_answer", "unscored", "timed_out", "failed"):
        metrics[f"grading/{status}"] = sum(episode.score.status == status for episode in finished)
    return metrics | _reward_metrics(finished) | episode_metrics(finished)


def _accuracy(groups: Sequence[Group]) -> float | None:
    """The share correct, over the tasks that judged any episode. In those, an episode without a verdict is wrong."""
    verdicts: list[bool] = []
    for own in by_task(groups).values():
        found = [episode.score.correct for group in own for episode in group.episodes if episode.finished]
        if any(verdict is not None for verdict in found):
            verdicts += map(bool, found)
    return mean(verdicts)


def _reward_metrics(episodes: list[Episode]) -> Metrics:
    """Each reward's own mean and spread, and the means of the numbers that the rewards logged."""
    parts: dict[str, list[float | None]] = defaultdict(list)
    logged: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for label, value in episode.score.parts.items():
            parts[label].append(value)
        for name, value in episode.score.logged.items():
            if isinstance(value, float):
                logged[name].append(value)
    metrics: Metrics = {}
    for label, values in parts.items():
        metrics[f"rewards/{label}/mean"] = mean(values)
        if present := [value for value in values if value is not None]:
            metrics[f"rewards/{label}/std"] = pstdev(present)
    return metrics | {f"logged/{name}": mean(values) for name, values in logged.items()}
