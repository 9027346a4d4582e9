"""This rank's groups in flight: each is sampled, and scored as soon as it ends, while the others go on."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from grpo_cli.engines.protocol import Engine
from grpo_cli.records import Group, TaskName
from grpo_cli.rewards.grader import Grader
from grpo_cli.rollout.agent_loop import AgentLoop
from grpo_cli.rollout.errands import Errands
from grpo_cli.rollout.turn_loop import Assignment, Sampling, TurnLoop
from grpo_cli.tasks.task import Task


class InFlight:
    """Groups are known by their place in the step's order, or in a pool by their ids."""

    def __init__(
        self,
        engine: Engine,
        grader: Grader,
        tasks: Mapping[TaskName, Task],
        sampling: Sampling,
        step: int,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self.engine, self.grader, self.tasks, self.sampling, self.step = engine, grader, tasks, sampling, step
        self.on_progress, self._started = on_progress, 0
        self.grading_seconds = 0.0  # spent waiting for scores, with nothing being sampled
        self._sampling: set[asyncio.Task[None]] = set()
        self._scoring: dict[int, concurrent.futures.Future[Group]] = {}
        self._unscored: dict[int, Group] = {}  # those that are being scored, and those that a halt has ended
        self._is_halted, self._errands = False, Errands(engine, grader)

    @property
    def being_sampled(self) -> int:
        return sum(not task.done() for task in self._sampling)

    @property
    def being_scored(self) -> list[int]:
        return list(self._scoring)

    def start(self, place: int, assignment: Assignment) -> None:
        self._started += 1
        self._sampling.add(asyncio.create_task(self._sample(place, assignment)))

    async def when_share_is_left(self, share: float) -> dict[int, Group]:
        """Waits until only this share of the groups is still sampled, and returns all the others, scored.

        The wait for their scores blocks the loop, and with it the engine. So what is returned, and the pass at which
        new work then joins the engine, do not depend on how fast the rewards happen to be.
        """
        most = int(share * len(self._sampling))
        while len(self._sampling) > most:
            await self._until_one_is_done(set(self._sampling))
        return self.wait_for_scores()

    def wait_for_scores(self) -> dict[int, Group]:
        """The groups that have ended, scored. The loop, and with it the engine, stands still meanwhile."""
        began = time.perf_counter()
        concurrent.futures.wait(self._scoring.values(), return_when=concurrent.futures.FIRST_EXCEPTION)
        self.grading_seconds += time.perf_counter() - began
        return self._take_scored()

    async def when_any_is_scored(self, seconds: float | None) -> dict[int, Group]:
        """Waits for news, for these seconds at most, and returns the groups that are scored by then."""
        is_only_grading, began = not self._sampling, time.perf_counter()
        awaited: set[asyncio.Future[Any]] = {*self._sampling, *map(asyncio.wrap_future, self._scoring.values())}
        if awaited:
            await self._until_one_is_done(awaited, seconds)
        if is_only_grading:
            self.grading_seconds += time.perf_counter() - began
        return self._take_scored()

    async def after_turns(self, count: int) -> None:
        """Lets the loop turn so often, which for an engine in this process is a number of passes and not a time."""
        for _ in range(count):
            await asyncio.sleep(0)
        if done := {task for task in self._sampling if task.done()}:
            await self._until_one_is_done({*done})

    async def halt(self) -> dict[int, Group]:
        """Stops all sampling, and returns the groups without scores as far as they have come. Scoring goes on."""
        self._is_halted = True
        self.engine.pause()
        while self._sampling:
            await self._until_one_is_done(set(self._sampling))
        self._is_halted, self._started = False, 0
        unscored, self._unscored = self._unscored, {place: self._unscored[place] for place in self._scoring}
        return unscored

    async def _until_one_is_done(self, awaited: set[asyncio.Future[Any]], seconds: float | None = None) -> None:
        done, _ = await asyncio.wait(awaited, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for future in done:
            future.result()  # raises its error
        self._sampling -= done
        self.on_progress(self._started - len(self._sampling), self._started)

    def _take_scored(self) -> dict[int, Group]:
        done = [place for place, scoring in self._scoring.items() if scoring.done()]
        for place in done:
            del self._unscored[place]
        return {place: self._scoring.pop(place).result() for place in done}

    async def _sample(self, place: int, assignment: Assignment) -> None:
        task = self.tasks[assignment.problem.task]
        loop = AgentLoop if task.environment else TurnLoop
        group = await loop(self._errands, task, assignment, self.sampling, lambda: self._is_halted).run()
        self._unscored[place] = group
        if not self._is_halted or all(episode.finished for episode in group.episodes):
            self._scoring[place] = self.grader.submit(self._scored(task, group, self.step))

    async def _scored(self, task: Task, group: Group, step: int) -> Group:
        """The group with a score, and a length penalty, on each episode that has finished."""
        finished = tuple(episode for episode in group.episodes if episode.finished)
        scores = iter(await task.scorer.score(replace(group, episodes=finished), step))
        episodes = []
        for episode in group.episodes:
            if episode.finished:
                play = episode.play and replace(episode.play, state=None)
                episode = replace(episode, score=next(scores), play=play)
            if episode.reward is not None:
                limit = self.sampling.max_new_tokens
                penalty = self.sampling.overlong.penalty(limit if episode.looped else episode.length, limit)
                episode = replace(episode, penalty=penalty)
            episodes.append(episode)
        return replace(group, episodes=tuple(episodes))
