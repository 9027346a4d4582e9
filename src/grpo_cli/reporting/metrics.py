"""A batch's figures for metrics.jsonl. Names are TRL's where the meaning is the same."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import pstdev

from grpo_cli.evaluation.evaluator import episode_metrics, judged_groups
from grpo_cli.records import Batch, Episode, Group, Metrics, TaskName, by_task, mean
from grpo_cli.rewards.scorer import Scorer


def batch_metrics(batch: Batch, scorers: Mapping[TaskName, Scorer]) -> Metrics:
    """The figures of the whole batch, and under `tasks/NAME/` those of each task in it."""
    metrics = _group_metrics(batch.sampled, batch.kept, scorers) | {"sampling/rounds": batch.rounds} | batch.metrics
    kept = by_task(batch.kept)
    for task, sampled in by_task(batch.sampled).items():
        if task is not None:
            own = _group_metrics(sampled, kept.get(task, []), scorers)
            metrics |= {f"tasks/{task}/{name}": value for name, value in own.items()}
    return metrics


def _group_metrics(sampled: Sequence[Group], kept: Sequence[Group], scorers: Mapping[TaskName, Scorer]) -> Metrics:
    """Over all that was sampled, since the groups that a rule keeps are a biased sample."""
    episodes = [episode for group in sampled for episode in group.episodes]
    finished = [episode for episode in episodes if episode.finished]
    rewards = [episode.reward for episode in finished if episode.reward is not None]
    judged, _ = judged_groups(sampled, scorers)
    metrics: Metrics = {
        "reward": mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        "accuracy": mean(bool(each.score.correct) for group in judged for each in group.episodes if each.finished),
        "completions/mean_length": mean(episode.length for episode in finished),
        "completions/clipped_ratio": mean(episode.finish == "length" for episode in finished),
        "completions/looped": sum(episode.looped for episode in finished),
        "completions/carried": len(episodes) - len(finished),
        "frac_reward_zero_std": mean(group.tied for group in sampled if len(group.scored) > 1),
        "groups/sampled": len(sampled),
        "groups/kept": len(kept),
        "groups/mixed": sum(group.outcome == "mixed" for group in sampled),
        "grading/retried": sum(episode.score.retried is not None for episode in finished),
        "grading/ungraded": sum(episode.score.is_ungraded for episode in finished),
        "grading/stalled": sum(episode.score.stalled is not None for episode in finished),
    }
    for status in ("wrong", "no_answer", "unscored", "timed_out", "failed"):
        metrics[f"grading/{status}"] = sum(episode.score.status == status for episode in finished)
    return metrics | _reward_metrics(finished) | episode_metrics(finished)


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
