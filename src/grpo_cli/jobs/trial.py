"""Tries a task's rewards on a made-up group, so that a broken one is refused before any weights load."""

import logging
from dataclasses import dataclass

from grpo_cli.errors import UsageError
from grpo_cli.records import Problem, Score, opens_thinking
from grpo_cli.rewards.calls import Response
from grpo_cli.rewards.grader import Grader
from grpo_cli.rewards.scorer import RewardScorer
from grpo_cli.tasks.chat import Chat

log = logging.getLogger(__name__)

_PROBLEMS_TO_TRY = 5  # one bad row is no reason to refuse


@dataclass(frozen=True)
class Trial:
    response: str
    score: Score


def try_rewards(problems: list[Problem], group_size: int, chat: Chat, scorer: RewardScorer, grader: Grader) -> Trial:
    """Scores a whole group of responses that give the right answer, since some faults show only with more than one."""
    for problem in problems[:_PROBLEMS_TO_TRY]:
        text = "An example response." if problem.answer is None else str(problem.answer)
        for reward in dict.fromkeys(scorer.built_ins):
            text = reward.right_response(problem, text)
        rendered = chat.render(problem)[0]
        if opens_thinking(problem.prompt, rendered):
            text = f"A thought.</think>{text}"
        ids = tuple(chat.tokenizer.encode(text, add_special_tokens=False))
        response = Response(problem, text, ids, "stop", scorer.limits.max_new_tokens, rendered)
        scores = grader.submit(scorer.score_responses([response] * group_size, retry=False)).result()
        if sound := [score for score in scores if score.error is None]:
            if sound[0].reward is None:
                log.warning("Every reward gave None for the trial response at %s, so it has no score.", problem.place)
            return Trial(text, sound[0])
    raise UsageError(
        f"The reward failed on the trial response {text!r}, in a group of {group_size}, at {problem.place}: "
        f"{scores[0].error}"
    )
