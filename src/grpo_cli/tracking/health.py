"""Plain warnings about a run that is going nowhere, each with the setting to change."""

import logging
from collections.abc import Iterator

from grpo_cli.config.schema import Config
from grpo_cli.evaluation.summary import mean
from grpo_cli.records import Metrics
from grpo_cli.tracking.metrics import GAP

log = logging.getLogger(__name__)

WINDOW = 5  # steps that a symptom must last
REPEAT_AFTER = 50
GAP_WARNING = 0.1


def symptoms(history: list[Metrics], config: Config) -> Iterator[tuple[str, str]]:
    """(kind, message) pairs for the latest steps."""
    first, recent = history[:WINDOW], history[-WINDOW:]

    def level(name: str, rows: list[Metrics] = recent) -> float:
        return mean(row.get(name) for row in rows) or 0.0

    latest_gap = history[-1].get(GAP) or 0.0
    if latest_gap > GAP_WARNING or level(GAP) > max(3 * level(GAP, first), GAP_WARNING / 2):
        advice = "Lower train.lr, turn sampler.server.overlap off, or try model.dtype=float32."
        yield (
            "gap",
            f"The gap between the sampler's and the trainer's log-probs has grown to {latest_gap:.3f}. {advice}",
        )
    if len(history) < WINDOW:
        return
    if all(row["reward"] is None and row["grading/unscored"] for row in recent):
        yield "unscored", f"No response has had a score for {WINDOW} steps. Make reward.fn return numbers, not None."
    parts = [name for name in history[-1] if name.startswith("rewards/")]
    constant = not level("reward_std") and len({row["reward"] for row in recent}) == 1
    for name in parts:
        values = {row.get(name) for row in recent}
        if values != {None} and (constant or values in ({0.0}, {1.0})):
            advice = (
                "It teaches nothing: read some responses with `grpo rollout`, and check reward.fn and data.instruction."
            )
            yield name, f"The reward {name.split('/')[1]} has been constant for {WINDOW} steps. {advice}"
    if (tied := level("frac_reward_zero_std")) > 0.8 and not constant and not config.algo.has_critic:
        advice = f"Raise rollout.group_size, or use {'harder' if level('accuracy') > 0.5 else 'easier'} data.train."
        yield "tied", f"{tied:.0%} of groups have equal rewards, and so no gradient. {advice}"
    if (cut_off := level("completions/clipped_ratio")) > 0.5:
        yield "cut_off", f"{cut_off:.0%} of responses are cut off. Raise rollout.max_new_tokens."
    if 0 < level("entropy") < 0.1 * level("entropy", first):
        advice = "Lower train.lr, or raise algo.entropy or algo.clip.high."
        yield "entropy", f"Entropy has fallen from {level('entropy', first):.2f} to {level('entropy'):.2f}. {advice}"


class Health:
    def __init__(self, config: Config, history: list[Metrics]) -> None:
        self.config, self.history = config, history
        self._warned: dict[str, int] = {}

    def observe(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        for kind, message in symptoms(self.history, self.config):
            if len(self.history) >= self._warned.get(kind, -REPEAT_AFTER) + REPEAT_AFTER:
                self._warned[kind] = len(self.history)
                log.warning(message)
