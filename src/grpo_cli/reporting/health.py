"""Plain warnings about a run that is going nowhere, each with the setting to change."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_cli.messages import manual
from grpo_cli.records import GAP, Batch, Metrics, mean
from grpo_cli.rewards.diagnosis import doubt_about_correctness, is_limit_too_low
from grpo_cli.rewards.settings import ENV

log = logging.getLogger(__name__)

WINDOW = 5  # steps that a symptom must last
REPEAT_AFTER = 50
GAP_WARNING = 0.1  # the noise of bfloat16 is about 0.03


@dataclass(frozen=True)
class Circumstances:
    """What the advice depends on."""

    has_critic: bool = False
    has_teacher: bool = False


def symptoms(history: list[Metrics], run: Circumstances) -> Iterator[tuple[str, str]]:
    """(kind, message) pairs for the latest steps."""
    recent = history[-WINDOW:]

    def level(name: str) -> float:
        return mean(row.get(name) for row in recent) or 0.0

    def start(name: str) -> float:
        return mean([row[name] for row in history if row.get(name) is not None][:WINDOW]) or 0.0

    gap = history[-1].get(GAP) or 0.0
    if gap > GAP_WARNING or level(GAP) > max(3 * start(GAP), GAP_WARNING / 2):
        yield (
            "gap",
            f"The sampler's log-probs are {gap:.3f} from the trainer's. Try sampler=transformers, or lower train.lr.",
        )
    if len(history) < WINDOW:
        return
    if not run.has_teacher and all(row["reward"] is None and row["grading/unscored"] for row in recent):
        yield "unscored", f"No response has had a score for {WINDOW} steps. Make reward.fn return numbers, not None."
    for name in history[-1]:
        is_silent = name.startswith("rewards/") and all(row.get(name) is None for row in recent)
        if is_silent and any(row.get(name) is not None for row in history):
            effect = "so the others make the score. If it is failing, make it raise an error."
            yield name, f"The reward {name.split('/')[1]} has given only None for {WINDOW} steps, {effect}"
    constant = []
    tasks = dict.fromkeys(name.split("/")[1] for row in recent for name in row if name.startswith("tasks/"))
    for task in tasks or [None]:
        prefix, whose = (f"tasks/{task}/", f" of the task {task}") if task else ("", "")
        means = [name for name in history[-1] if name.startswith(f"{prefix}rewards/") and name.endswith("/mean")]
        # An environment may be there only to answer, and leave the score to the other rewards.
        for name in [name for name in means if name != f"{prefix}rewards/{ENV}/mean"] or means:
            if level(f"{prefix}accuracy") < 1 and _is_constant(name, recent):
                constant.append(name)
                advice = "Read some responses with `grpo rollout`, and check reward.fn and data.instruction."
                yield name, f"The reward {name.split('/')[-2]}{whose} has been constant for {WINDOW} steps. {advice}"
    if (tied := level("frac_reward_zero_std")) > 0.8 and not constant and not (run.has_critic or run.has_teacher):
        advice = f"Raise rollout.group_size, or use {'harder' if level('accuracy') > 0.5 else 'easier'} data.train."
        yield "tied", f"{tied:.0%} of groups have equal rewards, and so no gradient. {advice}"
    if is_limit_too_low(cut_off := level("completions/clipped_ratio"), level("accuracy")):
        advice = "Raise rollout.max_new_tokens."
        if looped := level("completions/looped"):
            advice = f"{looped:.0f} a step end in a loop: for those, raise rollout.temperature or rollout.max_repeats."
        yield "cut_off", f"{cut_off:.0%} of responses are cut off. {advice}"
    if cut := level("episodes/cut_observations"):
        advice = "Make the tool say less, or raise rollout.max_observation_tokens if you have set it."
        yield "observations", f"{cut:.1f} observations a step lose their middle. {advice}"
    if 0 < level("entropy") < 0.1 * start("entropy"):
        advice = "Lower train.lr, or raise algo.entropy or algo.clip.high."
        yield "entropy", f"Entropy has fallen from {start('entropy'):.2f} to {level('entropy'):.2f}. {advice}"


def _is_constant(mean_name: str, rows: list[Metrics]) -> bool:
    spread_name = mean_name.removesuffix("mean") + "std"
    return {row.get(spread_name) for row in rows} == {0} and len({row[mean_name] for row in rows}) == 1


class Health:
    """Gives each kind of warning when its symptom appears, and again only after many steps."""

    def __init__(self, run: Circumstances, history: list[Metrics]) -> None:
        self.run, self.history = run, history
        self._warned: dict[str, int] = {}

    def observe(self, metrics: Metrics, batch: Batch) -> None:
        self.history.append(metrics)
        found = list(symptoms(self.history, self.run))
        if doubt := doubt_about_correctness(batch.sampled):
            found.append(("correct", doubt))
        for kind, message in found:
            if len(self.history) >= self._warned.get(kind, -REPEAT_AFTER) + REPEAT_AFTER:
                self._warned[kind] = len(self.history)
                log.warning("%s\nFor more, see %s", message, manual("troubleshooting"))
