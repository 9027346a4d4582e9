"""Sums up the verdicts of scored groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from grpo_cli.config.schema import Config
from grpo_cli.evaluation.statistics import Estimate, majority_vote, pass_at_k, share
from grpo_cli.records import Completion, Group
from grpo_cli.rewards.math.equivalence import canonical
from grpo_cli.rewards.math.extraction import final_answer
from grpo_cli.tasks.data.problems import fingerprint


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _over_problems(groups: Sequence[Group], verdict: Callable[[Completion], bool | None]) -> Estimate:
    """A response that could not be graded counts as wrong."""
    return share([fmean(bool(verdict(response)) for response in group.completions) for group in groups])


def _vote(response: Completion) -> str | None:
    if response.score.extracted is not None or response.score.status not in ("correct", "wrong"):
        return response.score.extracted
    found = final_answer(response.text)  # a user's reward does not say what it took for the answer
    return canonical(found.text) if found else response.text.strip()


def summarise(groups: Sequence[Group], config: Config) -> dict[str, Any]:
    responses = [response for group in groups for response in group.completions]
    samples = min(len(group.completions) for group in groups)
    estimates: dict[str, Estimate] = {}
    by_source: dict[str, list[Group]] = defaultdict(list)
    if config.reward.correct is not None:
        estimates["accuracy"] = _over_problems(groups, lambda response: response.score.correct)
        if any(response.score.strict is not None for response in responses):
            estimates["strict_accuracy"] = _over_problems(groups, lambda response: response.score.strict)
            estimates["lenient_accuracy"] = _over_problems(groups, lambda response: response.score.lenient)
        verdicts = [[bool(response.score.correct) for response in group.completions] for group in groups]
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            estimates[f"pass@{k}"] = share([pass_at_k(len(row), sum(row), k) for row in verdicts])
        if samples > 1:
            votes = ([_vote(response) for response in group.completions] for group in groups)
            estimates["majority"] = share(list(map(majority_vote, votes, verdicts)))
        for group in groups:
            if group.problem.source:
                by_source[group.problem.source].append(group)
    return {
        "accuracy": None,
        **{name: estimate["value"] for name, estimate in estimates.items()},
        "intervals": {name: [estimate["low"], estimate["high"]] for name, estimate in estimates.items()},
        "reward": mean(response.reward for response in responses),
        "problems": len(groups),
        "samples": samples,
        "mean_length": mean(len(response.ids) or None for response in responses),
        "cut_off": fmean(response.finish == "length" for response in responses),
        "verdicts": dict(Counter(response.score.status for response in responses)),
        "by_source": {source: _source_summary(members) for source, members in sorted(by_source.items())},
        "fingerprint": fingerprint(group.problem for group in groups),
    }


def _source_summary(groups: list[Group]) -> dict[str, Any]:
    accuracy = _over_problems(groups, lambda response: response.score.correct)
    return {"accuracy": accuracy["value"], "interval": [accuracy["low"], accuracy["high"]], "problems": len(groups)}


def outcome_shares(groups: Sequence[Group]) -> dict[str, float]:
    """Whether there is anything to learn from: shares of groups by outcome, and of responses cut off."""
    counts = Counter(group.outcome for group in groups)
    shares: dict[str, float] = {
        name: counts[name] / len(groups) for name in ("all_wrong", "all_right", "mixed", "tied")
    }
    return shares | {"cut_off": fmean(c.finish == "length" for group in groups for c in group.completions)}
