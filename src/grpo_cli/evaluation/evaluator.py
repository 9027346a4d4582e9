"""One evaluation, the same for `grpo eval` and during training: samples every problem, and sums up the verdicts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from grpo_cli.data.problems import columns_hash, fingerprint, prompt_key
from grpo_cli.engines.protocol import Decoding
from grpo_cli.evaluation.statistics import Estimate, majority_vote, pass_at_k, share
from grpo_cli.graders.math.equivalence import canonical
from grpo_cli.graders.math.extraction import final_answer
from grpo_cli.records import Episode, Group, Metrics, Score, TaskName, by_task, mean
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.rollout.episode import Assignment, Sampling
from grpo_cli.seeds import derive_seed

if TYPE_CHECKING:  # it brings torch, which grading saved responses does without
    from grpo_cli.rollout.scheduler import Scheduler

_TOO_LONG = Episode(finish="length", score=Score(correct=False, status="too_long"))


@dataclass(frozen=True)
class Evaluator:
    scheduler: "Scheduler"
    sampling: Mapping[TaskName, Sampling]  # each task's, and under None the top level's
    samples: Mapping[TaskName, int]  # for each of a task's problems
    seed: int
    facts: Mapping[TaskName, Mapping[str, Any]]  # of each task's problems, for its summary
    has_own_ways: bool = False  # whether any task has settings under `eval` of its own

    def evaluate(self) -> tuple[dict[str, Any], list[Group]]:
        """Samples and scores every task's evaluation problems, with the weights that the engine has.

        Its seeds depend on neither the step nor the other tasks, and draw nothing from training's randomness.
        """
        assignments: list[Assignment] = []
        found: dict[int, Group] = {}
        for task in self.scheduler.tasks.values():
            for index, problem in enumerate(task.eval):
                number = len(assignments) + len(found)
                seed = derive_seed(self.seed, "eval", index, *filter(None, [task.name]))
                env_seed = derive_seed("eval", prompt_key(problem))  # so that every run meets the same test
                if index in task.too_long:
                    found[number] = Group(number, problem, (), (_TOO_LONG,) * self.samples[task.name])
                else:
                    assignments.append(Assignment(number, problem, self.samples[task.name], seed, env_seed=env_seed))
        found |= self._sampled(assignments)
        ungraded = [each for each in assignments if any(one.score.is_ungraded for one in found[each.group].episodes)]
        again = [each.regrading(found[each.group].episodes) for each in ungraded]  # an outage may be over by now
        found |= self._sampled(again)
        groups = self.scheduler.with_peers([found[number] for number in sorted(found)])
        self.scheduler.watch.observe(groups)
        summary = summarise(groups, {name: task.scorer for name, task in self.scheduler.tasks.items()}, self.facts)
        for name, own in [(None, summary), *summary.get("tasks", {}).items()]:
            sampling = self.sampling[name].of(name)
            own["sampling"] = asdict(sampling.decoding) | {"max_new_tokens": sampling.max_new_tokens}
            own["sampling"] |= {"stop": list(sampling.stop)} if sampling.stop else {}
        ways = {name: own["sampling"] | {"samples": own["samples"]} for name, own in summary.get("tasks", {}).items()}
        if self.has_own_ways:
            summary["sampling"]["tasks"] = ways
        return summary, groups

    def _sampled(self, assignments: list[Assignment]) -> dict[int, Group]:
        """Tasks that decode alike share the engine's passes."""
        alike: dict[Decoding, list[Assignment]] = defaultdict(list)
        for assignment in assignments:
            alike[self.sampling[assignment.problem.task].decoding].append(assignment)
        groups = (self.scheduler.groups(own, self.sampling[own[0].problem.task]) for own in alike.values())
        return {group.id: group for own in groups for group in own}


def summarise(
    groups: Sequence[Group],
    scorers: Mapping[TaskName, Scorer],
    facts: Mapping[TaskName, Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """The figures over all problems, and under `tasks` the same for each task."""

    def of(own: Sequence[Group]) -> dict[str, Any]:
        return _summary(own, scorers) | (_added([facts[task] for task in by_task(own)]) if facts else {})

    tasks = {task: of(own) for task, own in by_task(groups).items() if task}
    whole, rewarded = of(groups), [own for own in tasks.values() if own["reward"] is not None]
    if len({own["samples"] for own in rewarded}) > 1:  # each problem counts alike, as in the accuracy
        whole["reward"] = fmean([own["reward"] for own in rewarded], [own["problems"] for own in rewarded])
    return whole | ({"tasks": tasks} if tasks else {})


def _added(facts: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Problems are held out only if it is known that training has had none of them."""
    counts = [each["trained_on"] for each in facts]
    trained_on = sum(filter(None, counts)) or (None if None in counts else 0)
    left_out = sum((Counter(each["left_out"]) for each in facts), Counter[str]())
    return {
        "trained_on": trained_on,
        "held_out": None if trained_on is None else not trained_on,
        "left_out": dict(left_out),
    }


def judged_groups(groups: Sequence[Group], scorers: Mapping[TaskName, Scorer]) -> tuple[list[Group], str | None]:
    """The groups that an accuracy is over, or else why there is none.

    A task with no notion of correctness is left out, as is a row that the deciding reward does not apply to. A task
    whose grading has failed, even in part, leaves no figure.
    """
    judged, reason = [], None
    for task, own in by_task(groups).items():
        correctness = scorers[task].correctness
        scores = [each.score for group in own for each in group.episodes if each.finished]
        if not correctness.order:
            reason = correctness.doubt
        elif correctness.why_no_accuracy:
            return [], correctness.why_no_accuracy
        elif ungraded := sum(score.is_ungraded for score in scores):
            return [], f"{ungraded} of {len(scores)} responses could not be graded, through no fault of their own."
        elif all(score.correct is None for score in scores):
            reason = (
                f"No reward that checks the answer gave a number. Name one with {correctness.prefix}reward.correct."
            )
        else:
            judged += [group for group in own if any(each.score.correct is not None for each in group.episodes)]
    return judged, None if judged else reason


def _summary(groups: Sequence[Group], scorers: Mapping[TaskName, Scorer]) -> dict[str, Any]:
    """In the accuracy each problem counts alike."""
    episodes = [episode for group in groups for episode in group.episodes]
    samples = min(len(group.episodes) for group in groups)
    judged, why_not = judged_groups(groups, scorers)
    estimates = _accuracies(judged, samples) if judged else {}
    labels = dict.fromkeys(label for episode in episodes for label in episode.score.parts)
    return {
        "accuracy": None,
        **{name: estimate["value"] for name, estimate in estimates.items()},
        "intervals": {name: [estimate["low"], estimate["high"]] for name, estimate in estimates.items()},
        "no_accuracy": why_not,
        "decided_by": ", ".join(
            sorted({each.score.decided_by or "" for group in judged for each in group.episodes} - {""})
        )
        or None,
        "judged_problems": len(judged),
        "ungraded": sum(episode.score.is_ungraded for episode in episodes),
        "reward": mean(episode.reward for episode in episodes),
        "rewards": {label: mean(episode.score.parts.get(label) for episode in episodes) for label in labels},
        "problems": len(groups),
        "samples": samples,
        "mean_length": mean(episode.length or None for episode in episodes),
        "cut_off": fmean(episode.finish == "length" and bool(episode.turns) for episode in episodes),
        "verdicts": dict(Counter(episode.score.status for episode in episodes)),
        "by_source": accuracies_by_source(judged),
        "fingerprint": fingerprint(group.problem for group in groups),
        "grading": [_grading(own, scorers[task]) for task, own in by_task(groups).items()],
        **episode_metrics(episodes),
    }


def _grading(groups: Sequence[Group], scorer: Scorer) -> list[Any]:
    """What must be the same, beside the prompts and answers, for two evaluations to compare."""
    correctness = scorer.correctness
    return [
        correctness.order[:1],
        correctness.threshold,
        columns_hash([group.problem for group in groups], scorer.reads),
    ]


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
        # Where none is right, no answer needs to be found.
        votes = (
            [_vote(each) if any(row) else None for each in group.episodes]
            for group, row in zip(groups, verdicts, strict=True)
        )
        estimates["majority"] = share(list(map(majority_vote, votes, verdicts)))
    return estimates


def _over_problems(groups: Sequence[Group], verdict: Callable[[Episode], bool | None]) -> Estimate:
    """The mean over problems of the share of their episodes that pass. One with no verdict does not."""
    return share([fmean(bool(verdict(episode)) for episode in group.episodes) for group in groups])


def _vote(episode: Episode) -> str | None:
    """The answer that an episode gives in a majority vote."""
    if episode.score.extracted is not None or episode.score.status not in ("correct", "wrong"):
        return episode.score.extracted
    found = final_answer(episode.text)  # a user's reward does not say what it took for the answer
    return canonical(found.text) if found else episode.text.strip()


def accuracies_by_source(judged: Sequence[Group]) -> dict[str, Any]:
    by_source: dict[str, list[Group]] = defaultdict(list)
    for group in judged:
        if group.problem.source:
            by_source[group.problem.source].append(group)
    return {source: _source_summary(members) for source, members in sorted(by_source.items())}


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
        "episodes/failed": sum(bool(outcome.failure) for _, outcome in played),
        "episodes/cut_observations": sum(outcome.cut_observations for _, outcome in played),
        "tools/call_frequency": calls / len(played),
        "tools/failure_frequency": sum(outcome.failed_calls for _, outcome in played) / calls if calls else None,
    }
