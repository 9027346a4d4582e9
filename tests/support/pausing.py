"""The check, for any engine, that a response can be paused and continued under a new adapter."""

import asyncio
from pathlib import Path

import pytest
import torch

from grpo_cli.config.compose import compose
from grpo_cli.engines.protocol import Decoding
from grpo_cli.records import Problem
from grpo_cli.rollout.episode import Assignment, Sampling, play_group
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.task import Task
from support.plain import PlainModel
from support.tiny import tokenizer

TASK = Task(None, 1.0, Chat(tokenizer(), compose().data), None, [], [])


def played(engine, assignment, sampling):
    return play_group(TASK, assignment, sampling, engine.generate, ask=None, is_halted=lambda: False)


def assert_pauses_and_continues(engine, policy, model, length=24):
    """Every token must have the log-prob of the adapter that its turn names, given all the tokens before it."""
    stock = {}

    def load(version):
        for weight in policy.weights("policy").values():
            weight.data.normal_(0, 0.15, generator=torch.Generator().manual_seed(version))
        stock[version] = PlainModel(Path(model), policy.weights("policy"), 0.9)
        engine.update_weights(version)

    async def with_swaps():
        sampling = Sampling(Decoding(0.9), length, pausable=True)
        assignments = [Assignment(n, Problem(f"Q{n}", "1", {}, "f", n), 3, 10 * n) for n in range(2)]
        groups = asyncio.gather(*(played(engine, each, sampling) for each in assignments))
        for version in (1, 2):
            while not groups.done() and tokens_in_flight(engine) < 2:
                await engine.loop.idle()
            engine.pause()
            load(version)
        return await groups

    def checked_versions():
        load(0)
        episodes = [(group, episode) for group in engine.loop.run(with_swaps()) for episode in group.episodes]
        for group, episode in episodes:
            assert episode.finished and (episode.length == length or episode.finish == "stop")
            context = list(group.prompt_ids)
            for turn in episode.turns:
                expected = stock[turn.version].logprobs(context, list(turn.ids))[0].tolist()
                assert list(turn.logprobs) == pytest.approx(expected, abs=2e-4)
                context += turn.ids
            assert all(turn.finish == "paused" for turn in episode.turns[:-1])
        return [[turn.version for turn in episode.turns] for _, episode in episodes]

    # On a busy machine a server can end every response before its pause comes. Each round is checked all the same.
    rounds = 10 if engine.has_own_devices else 1
    assert any([0, 1, 2] in checked_versions() for _ in range(rounds))


def tokens_in_flight(engine):
    """The most that any unfinished sample has received."""
    jobs = (
        engine.jobs
        if hasattr(engine, "jobs")
        else [job for task, (_, job) in engine.in_flight.items() if not task.cancelling()]
    )
    return max((len(sample.ids) for job in jobs for sample in job.samples if not sample.finished), default=0)
