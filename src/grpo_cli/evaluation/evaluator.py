"""One evaluation, the same for `grpo eval` and during training: samples every problem, and sums up the verdicts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from grpo_cli.data.problems import fingerprint, prompt_key
from grpo_cli.evaluation.statistics import Estimate, majority_vote, pass_at_k, share
from grpo_cli.graders.math.equivalence import canonical
from grpo_cli.graders.math.extraction import final_answer
from grpo_cli.records import Episode, Group, Metrics, TaskName, by_task, mean
from grpo_cli.rollout.episode import Assignment, Sampling
from grpo_cli.seeds import derive_seed

if TYPE_CHECKING:  # it brings torch, which grading saved responses does without
    from grpo_cli.rollout.scheduler import Scheduler


@dataclass(frozen=True)
class Evaluator:
    scheduler: "Scheduler"
    sampling: Sampling
    samples: int  # for each problem
    seed: int
    judged_tasks: set[TaskName]  # those with a reward that decides what is correct

    def evaluate(self) -> tuple[dict[str, Any], list[Group]]:
        """Samples and scores every task's evaluation problems, with the weights that the engine has.

        Its seeds depend on neither the step nor the other tasks, and draw nothing from training's randomness.
        """
        assignments: list[Assignment] = []
        for task in self.scheduler.tasks.values():
            for index, problem in enumerate(task.eval):
                seed = derive_seed(self.seed, "eval", index, *filter(None, [task.name]))
                env_seed = derive_seed("eval", prompt_key(problem))  # so that every run meets the same test
                assignments.append(Assignment(len(assignments), problem, self.samples, seed, env_seed=env_seed))
        groups = self.scheduler.groups(assignments, self.sampling)
        sampling = asdict(self.sampling.decoding) | {"max_new_tokens": self.sampling.max_new_tokens}
        if self.sampling.stop:
            sampling["stop"] = list(self.sampling.stop)
        return summarise(groups, self.judged_tasks, {"sampling": sampling}), groups


def summarise(
    groups: Sequence[Group], judged_tasks: Collection[TaskName], facts: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The figures over all problems, and under `tasks` the same for each task. `facts` are added to every one."""
    whole = _summary(groups, judged_tasks) | (facts or {})
    tasks = {task: _summary(own, judged_tasks) | (facts or {}) for task, own in by_task(groups).items() if task}
    return whole | {"tasks": tasks} if tasks else whole


def _summary(groups: Sequence[Group], judged_tasks: Collection[TaskName]) -> dict[str, Any]:
    """Accuracy is over the problems of the tasks that judge correctness, each problem counting alike."""
    episodes = [episode for group in groups for episode in group.episodes]
    samples = min(len(group.episodes) for group in groups)
    judged = [group for group in groups if group.problem.task in judged_tasks]
    estimates = _accuracies(judged, samples) if judged else {}
    by_source: dict[str, list[Group]] = defaultdict(list)
    for group in judged:
        if group.problem.source:
            by_source[group.problem.source].append(group)
    labels = dict.fromkeys(label for episode in episodes for label in episode.score.parts)
    return {
        "accuracy": None,
        **{name: estimate["value"] for name, estimate in estimates.items()},
        "intervals": {name: [estimate["low"], estimate["high"]] for name, estimate in estimates.items()},
        "reward": mean(episode.reward for episode in episodes),
        "rewards": {label: mean(episode.score.parts.get(label) for episode in episodes) for label in labels},
        "problems": len(groups),
        "samples": samples,
        "mean_length": mean(episode.length or None for episode in episodes),
        "cut_off": fmean(episode.finish == "length" for episode in episodes),
        "verdicts": dict(Counter(episode.score.status for episode in episodes)),
        "by_source": {source: _source_summary(members) for source, members in sorted(by_source.items())},
        "fingerprint": fingerprint(group.problem for group in groups),
        **episode_metrics(episodes),
    }


def _accuracies(groups: list[Group], samples: int) -> dict[str, Estimate]:
    estimates = {"accuracy": _over_problems(groups, lambda episode: episode.score.correct)}
    tells_strict = (
        any(each.score.strict is not None for group in own for each in group.episodes)
        for own in by_task(groups).values()
    )
    if all(tells_strict):
        estimates["strict_accuracy"] = _over_problems(groups, lambda episode: episode.score.strict)
        estimates["lenient_accuracy"] = _over_problems(groups, lambda episode: episode.score.lenient)
    verdicts = [[bool(episode.score.correct) for episode in group.episodes] for group in groups]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        estimates[f"pass@{k}"] = share([pass_at_k(len(row), sum(row), k) for row in verdicts])
    if samples > 1:
        votes = ([_vote(episode) for episode in group.episodes] for group in groups)
        estimates["majority"] = share(list(map(majority_vote, votes, verdicts)))
    return estimates


def _over_problems(groups: Sequence[Group], verdict: Callable[[Episode], bool | None]) -> Estimate:
    """The mean over problems of the share of their episodes that pass. One that could not be graded counts as wrong."""
    return share([fmean(bool(verdict(episode)) for episode in group.episodes) for group in groups])


def _vote(episode: Episode) -> str | None:
    """The answer that an episode gives in a majority vote."""
    if episode.score.extracted is not None or episode.score.status not in ("correct", "wrong"):
        return episode.score.extracted
    found = final_answer(episode.text)  # a user's reward does not say what it took for the answer
    return canonical(found.text) if found else episode.text.strip()


def _source_summary(groups: list[Group]) -> dict[str, Any]:
    accuracy = _over_problems(groups, lambda episode: episode.score.correct)
    return {"accuracy": accuracy["value"], "interval": [accuracy["low"], accuracy["high"]], "problems": len(groups)}


def episode_metrics(episodes: Iterable[Episode]) -> Metrics:
    """Nothing where no episode has either."""
    played = [(episode, episode.env_outcome) for episode in episodes if episode.env_outcome]
    if not played:
        return {}
    calls = sum(outcome.calls for _, outcome in played)
    return {
        "episodes/turns": mean(episode.replies for episode, _ in played),
        "episodes/out_of_turns": mean(outcome.out_of_turns for _, outcome in played),
        "episodes/failed": sum(episode.has_failed for episode, _ in played),
        "tools/call_frequency": calls / len(played),
        "tools/failure_frequency": sum(outcome.failed_calls for _, outcome in played) / calls if calls else None,
    }
