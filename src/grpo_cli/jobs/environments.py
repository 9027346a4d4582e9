"""Opens each task's tools and environment, and tries them before any weights load."""

import asyncio
import logging

from grpo_cli.config.root import Config
from grpo_cli.config.schema import TaskSettings
from grpo_cli.environments.terms import EnvFailure
from grpo_cli.environments.world import Environment
from grpo_cli.errors import UsageError
from grpo_cli.jobs.trial import PROBLEMS_TO_TRY
from grpo_cli.records import EnvOutcome, Problem
from grpo_cli.rewards.conventions import ENVIRONMENTS
from grpo_cli.rewards.grader import Grader
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.dialogue import Dialogue
from grpo_cli.tasks.environment import MultiTurn

log = logging.getLogger(__name__)
_MESSAGE = "An example response."


def open_world(task: TaskSettings, config: Config, grader: Grader) -> Environment | None:
    if not task.has_turns:
        return None
    world = Environment(task.tools or [], task.env, config.sandbox, config.rollout.tool_timeout)
    grader.close_at_exit(world.close)
    grader.submit(world.open()).result()
    if not (world.schemas or task.env):
        raise UsageError(f"tools={task.tools} has no tool. A class needs a public method beside reset and get_reward.")
    if not (task.reward.fn or world.description.has_reward or config.algo.has_teacher):
        raise UsageError("reward.fn is empty, and the tools give no reward. Name one, or give their class get_reward.")
    return world


def environment_of(
    world: Environment,
    chat: Chat,
    config: Config,
    prompt_limit: int,
    context: int,
    read_by_rewards: set[str],
    ranks: int,
) -> MultiTurn:
    rollout, places = config.rollout, config.rollout.env_concurrency
    if capacity := world.description.capacity:
        if capacity < ranks:
            raise UsageError(
                f"{world.env} takes {capacity} sessions, for {ranks} ranks. Raise its max_concurrent_envs."
            )
        places = min(places, capacity // ranks)
        log.warning(
            "%s takes %d sessions at once, so episodes queue. Raise its max_concurrent_envs.", world.env, capacity
        )
    total = min(prompt_limit + config.longest_response + config.observed_tokens, context)
    dialogue, is_read = Dialogue(chat, rollout.max_observation_tokens), ENVIRONMENTS in read_by_rewards
    return MultiTurn(world, dialogue, rollout.max_turns, prompt_limit, total, asyncio.Semaphore(places), is_read)


def why_paused(config: Config) -> str | None:
    """The setting under which training leaves episodes unfinished from one step to the next."""
    if config.algo.collector == "windowed":
        return "algo.collector=windowed"
    if config.has_pool:
        return "rollout.staleness (pace=fast)" if config.rollout.staleness else "sampler.server.overlap"
    return None


def rehearse(
    environment: MultiTurn, problems: list[Problem], paused_by: str | None, grader: Grader
) -> tuple[Problem, EnvOutcome]:
    """Opens and closes one episode, and refuses a template, a reset or a state that the run could not go on with."""
    environment.dialogue.check(problems[0], environment.world.roles)
    for problem in problems[:PROBLEMS_TO_TRY]:
        try:
            play = grader.submit(_try(environment, problem, paused_by)).result()
        except EnvFailure as error:
            failure = error
        else:
            grader.submit(_try_a_step(environment, problem)).result()
            return problem, play
    raise UsageError(f"The environment failed at {problem.place}:\n{failure}")


async def _try(environment: MultiTurn, problem: Problem, paused_by: str | None) -> EnvOutcome:
    visit = environment.visit(seed=0)
    try:
        play = EnvOutcome(await visit.reset(problem))
        if not (play.opening or problem.prompt):
            raise EnvFailure("The row has no prompt, and reset gave no text. One of them must state the task.")
        if paused_by:
            try:
                play = await visit.pause(play)
                await visit.restore(play)
            except EnvFailure as error:
                raise UsageError(
                    f"{paused_by} pauses episodes between steps, and this environment cannot be saved: {error}\n"
                    "Make it picklable, with __getstate__ and __setstate__, or leave that setting out."
                ) from None
        return await visit.finish(play, environment.is_read_by_a_reward)
    finally:
        await visit.abandon()


async def _try_a_step(environment: MultiTurn, problem: Problem) -> None:
    """Only warns, since an environment may fail on nonsense and still work with a model that writes none."""
    if not environment.world.env:
        return
    visit = environment.visit(seed=0)
    try:
        await visit.react("", _MESSAGE, EnvOutcome(await visit.reset(problem)), turn=1, is_last=False)
    except EnvFailure as error:
        log.warning("The environment failed on the message %r. Such an episode has no score.\n%s", _MESSAGE, error)
    finally:
        await visit.abandon()
