"""Tries a task's rewards on a made-up group, so that a broken one is refused before any weights load."""

import logging
from dataclasses import dataclass, replace

from grpo_cli.errors import UsageError
from grpo_cli.records import EnvOutcome, Problem, Score, opens_thinking
from grpo_cli.rewards.calls import Response, UsersReward
from grpo_cli.rewards.grader import Grader
from grpo_cli.rewards.scorer import Scorer_
from grpo_cli.tasks.chat import Chat

log = logging.getLogger(__name__)

PROBLEMS_TO_TRY = 5  # one bad row is no reason to refuse


@dataclass(frozen=True)
class Trial:
    response: str
    score: Score
    opening: str = ""  # what the environment's reset added to the prompt


def try_rewards(
    problems: list[Problem],
    group_size: int,
    chat: Chat,
    scorer: Scorer_,
    grader: Grader,
    play: EnvOutcome | None = None,
) -> Trial:
    """Scores a whole group of responses that give the right answer, since some faults show only with more than one."""
    for problem in problems[:PROBLEMS_TO_TRY]:
        opening = play.opening if play else ""
        response = replace(_right_response(problem, chat, scorer), problem=problem.opened_with(opening), play=play)
        text = response.text
        scores = grader.submit(scorer.score_responses([response] * group_size, retry=False)).result()
        if sound := [score for score in scores if score.error is None]:
            if sound[0].reward is None and scorer.combination.labels:
                log.warning("Every reward gave None for the trial response at %s, so it has no score.", problem.place)
            _doubt_own_solution(problem, sound[0], scorer)
            return Trial(text, sound[0], opening)
    raise UsageError(
        f"The reward failed on the trial response {text!r}, in a group of {group_size}, at {problem.place}: "
        f"{scores[0].error}"
    )


def _doubt_own_solution(problem: Problem, score: Score, scorer: Scorer_) -> None:
    """Warns where a row's own solution fails its tests, since then right responses probably will too."""
    for reward in scorer.built_ins:
        if reward.checks_correctness and reward.right_response(problem, "") and (score.parts.get(reward.name) or 0) < 1:
            log.warning(
                "%s: its own solution does not earn the reward %s (%s). Check that the reward can grade such rows.",
                problem.place,
                reward.name,
                score.logged.get(reward.name, "no cause is known"),
            )


def scores_without_answer(
    problem: Problem, answered: Problem | None, chat: Chat, scorer: Scorer_, grader: Grader
) -> str | None:
    """The label of a user's reward that can judge a row which has no answer, if there is one.

    One that takes no answer and scores the rows with one too is about form, and is no reason to train on such a row.
    """

    def parts(row: Problem) -> dict[str, float | None]:
        scores = grader.submit(scorer.score_responses([_right_response(row, chat, scorer)] * 2, retry=False)).result()
        return {} if scores[0].error else scores[0].parts

    # An environment's reward has the last label, and no function.
    described = zip(scorer.combination.labels, scorer.pool.rewards, scorer.pool.traits, strict=False)
    users = {label: traits for label, reward, traits in described if isinstance(reward, UsersReward)}
    own = parts(problem) if users else {}
    for label, traits in users.items():
        if own.get(label) is not None and (traits.needs_answer or (answered and parts(answered).get(label) is None)):
            return label
    return None


def _right_response(problem: Problem, chat: Chat, scorer: Scorer_) -> Response:
    answer = (
        problem.answer[0]
        if isinstance(problem.answer, list) and problem.answer and scorer.built_ins
        else problem.answer
    )
    text, rendered = "An example response." if answer is None else str(answer), chat.text(problem)
    for reward in dict.fromkeys(scorer.built_ins):
        text = reward.right_response(problem, text)
    if opens_thinking(problem.prompt, rendered):
        text = f"A thought.</think>{text}"
    ids = tuple(chat.tokenizer.encode(text, add_special_tokens=False))
    return Response(problem, text, ids, "stop", scorer.limits.max_new_tokens, rendered)
