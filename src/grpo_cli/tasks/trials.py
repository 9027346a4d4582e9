"""Tries a task's rewards and environment on made-up responses, so that a broken one is refused before weights load."""

import logging
from dataclasses import dataclass, replace

from grpo_cli.blame import Failure
from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Response, answer_text
from grpo_cli.records import EnvOutcome, Problem, Score, opens_thinking
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.system.concurrency import Background
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.task import MultiTurn

log = logging.getLogger(__name__)
PROBLEMS_TO_TRY = 5  # one bad row is no reason to refuse
_MESSAGES = "An example response.", "{answer}", "1", "A", "{{}}", ""


@dataclass(frozen=True)
class Trial:
    response: str
    score: Score
    opening: str = ""  # what the environment's reset added to the prompt


def try_rewards(
    problems: list[Problem],
    group_size: int,
    chat: Chat,
    scorer: Scorer,
    background: Background,
    env_outcome: EnvOutcome | None = None,
) -> Trial:
    """Scores a whole group of responses that give the right answer, since some faults show only with more than one."""
    for problem in problems[:PROBLEMS_TO_TRY]:
        opening = env_outcome.opening if env_outcome else ""
        response = replace(
            _right_response(problem, chat, scorer), problem=problem.opened_with(opening), env_outcome=env_outcome
        )
        text = response.text
        scores = background.run(scorer.score_responses([response] * group_size, retry=False))
        if sound := [score for score in scores if score.error is None]:
            learn_scale(response, sound[0], scorer, background)
            if sound[0].reward is None and scorer.combination.weights:
                log.warning("Every reward gave None for the trial response at %s, so it has no score.", problem.place)
            _doubt_own_solution(problem, sound[0], scorer)
            return Trial(text, sound[0], opening)
    raise UsageError(
        f"The reward failed on the trial response {text!r}, in a group of {group_size}, at {problem.place}: "
        f"{scores[0].error}"
    )


def learn_scale(right: Response, score: Score, scorer: Scorer, background: Background) -> None:
    """Tells the task's `Correctness` what the reference answer earns, and if that is nothing, what a wrong one does."""
    has_answer, wrong = right.problem.answer is not None and not right.env_outcome, None
    decider = scorer.users_rewards.get(score.decided_by or "")
    if has_answer and decider and decider.needs_answer and not score.correct:
        answer = answer_text(right.problem.answer)
        other = replace(right, text=right.text.replace(answer, "333" if "7" in answer else "777"))
        [wrong] = background.run(scorer.score_responses([other], retry=False))
    scorer.correctness.learn_from_trial(score, has_answer, None if wrong and wrong.error else wrong)


def _doubt_own_solution(problem: Problem, score: Score, scorer: Scorer) -> None:
    """Warns where a row's own solution fails its tests, since then right responses probably will too."""
    for reward in scorer.built_ins:
        if reward.runs_a_check and reward.right_response(problem, "") and (score.parts.get(reward.name) or 0) < 1:
            log.warning(
                "%s: its own solution does not earn the reward %s (%s). Check that the reward can grade such rows.",
                problem.place,
                reward.name,
                score.logged.get(reward.name, "no cause is known"),
            )


def scores_without_answer(
    problem: Problem, answered: Problem | None, chat: Chat, scorer: Scorer, background: Background
) -> str | None:
    """The label of a user's reward that can judge a row which has no answer, if there is one.

    One that takes no answer and scores the rows with one too is about form, and is no reason to train on such a row.
    """

    def parts(row: Problem) -> dict[str, float | None]:
        scores = background.run(scorer.score_responses([_right_response(row, chat, scorer)] * 2, retry=False))
        return {} if scores[0].error else scores[0].parts

    users = scorer.users_rewards
    own = parts(problem) if users else {}
    for label, traits in users.items():
        if own.get(label) is not None and (traits.needs_answer or (answered and parts(answered).get(label) is None)):
            return label
    return None


def _right_response(problem: Problem, chat: Chat, scorer: Scorer) -> Response:
    answer = (
        problem.answer[0]
        if isinstance(problem.answer, list) and problem.answer and scorer.built_ins
        else problem.answer
    )
    text, rendered = "An example response." if answer is None else answer_text(answer), chat.text_for_rewards(problem)
    for reward in dict.fromkeys(scorer.built_ins):
        text = reward.right_response(problem, text)
    if opens_thinking(problem.prompt, rendered):
        text = f"A thought.</think>{text}"
    ids = tuple(chat.tokenizer.encode(text, add_special_tokens=False))
    return Response(problem, text, ids, "stop", scorer.limits.max_new_tokens, rendered)


def try_environment(
    multi_turn: MultiTurn, problems: list[Problem], must_step: bool, background: Background
) -> tuple[Problem, EnvOutcome]:
    """Opens and closes one episode, and refuses a template, a reset or a step that the run could not go on with."""
    multi_turn.dialogue.check(problems[0], multi_turn.environment.roles)
    for problem in problems[:PROBLEMS_TO_TRY]:
        try:
            env_outcome = background.run(_try(multi_turn, problem))
        except Failure as error:
            failure = error
        else:
            if (
                multi_turn.environment.env
                and (cause := background.run(_failure_of_steps(multi_turn, problem)))
                and must_step
            ):
                raise UsageError(
                    f"The environment failed on each of {len(_MESSAGES)} messages, at {problem.place}:\n{cause}\n"
                    "Let its step answer a message that it cannot take, or set reward.max_failure_rate=1."
                )
            return problem, env_outcome
    raise UsageError(f"The environment failed at {problem.place}:\n{failure}")


async def _try(multi_turn: MultiTurn, problem: Problem) -> EnvOutcome:
    session = multi_turn.session(seed=0, retries=False)
    try:
        env_outcome = EnvOutcome(await session.reset(problem))
        if not (env_outcome.opening or problem.prompt):
            raise Failure("The row has no prompt, and reset gave no text. One of them must state the task.")
        return await session.finish(env_outcome, multi_turn.is_read_by_a_reward)
    finally:
        await session.abandon()


async def _failure_of_steps(multi_turn: MultiTurn, problem: Problem) -> Failure | None:
    """None once any message is answered, since an environment may fail on most nonsense and still work."""
    for message in _MESSAGES:
        session = multi_turn.session(seed=0, retries=False)
        try:
            text = message.format(answer=problem.answer)
            await session.react("", text, EnvOutcome(await session.reset(problem)), turn=1, is_last=False)
        except Failure as error:
            if (failure := error).timed_out:
                break
        else:
            return None
        finally:
            await session.abandon()
    return failure
