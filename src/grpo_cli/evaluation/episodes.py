"""The figures of episodes with tools or an environment. Names are TRL's where the meaning is the same."""

from collections.abc import Iterable

from grpo_cli.records import Episode, Metrics, mean


def episode_metrics(episodes: Iterable[Episode]) -> Metrics:
    """Nothing where no episode has either."""
    played = [(episode, episode.play) for episode in episodes if episode.play]
    if not played:
        return {}
    calls = sum(play.calls for _, play in played)
    return {
        "episodes/turns": mean(episode.replies for episode, _ in played),
        "episodes/out_of_turns": mean(play.out_of_turns for _, play in played),
        "episodes/failed": sum(episode.has_failed for episode, _ in played),
        "tools/call_frequency": calls / len(played),
        "tools/failure_frequency": sum(play.failed_calls for _, play in played) / calls if calls else None,
    }
