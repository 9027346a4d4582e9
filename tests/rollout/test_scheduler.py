"""The scheduler gives the batches of plain rounds, whatever ends first, and does not wait where it need not."""

import asyncio
import json
import math
import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_cli.commands.build import build_rule
from grpo_cli.commands.scorers import grading_watch
from grpo_cli.config.compose import compose
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Decoding
from grpo_cli.records import Episode, Group, Problem, Score, Turn
from grpo_cli.rollout.episode import Sampling
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.selection import Selector
from grpo_cli.tasks.task import Task
from support.grading import grader_for
from support.tiny import CPU, STOPS, load, tokenizer

PROMPTS, ROUNDS = 5, 4
PROBLEMS = [Problem(f"Q{n}", "1", {}, "f", n) for n in range(9)]


@cache
def configured(arguments):
    return compose([f"rollout.prompts={PROMPTS}", "rollout.group_size=2", "train.updates=1", *arguments.split()])


def made_up_group(number, seed, useful_share):
    draw = random.Random(f"{seed} {number}")
    verdicts = [draw.random() < useful_share, False]
    episodes = (Episode((Turn((0,) * draw.randint(1, 9), (), 0),), "stop", score=Score(float(v), v)) for v in verdicts)
    return Group(number, PROBLEMS[0], (), tuple(episodes))


def plain_batches(rule, group, steps):
    """Each step's sampled and kept ids, by the plain loop in which a round waits for the one before."""
    position, share, budget = 0, None, None
    for _ in range(steps):
        sampled, kept = [], []
        for _ in range(ROUNDS):
            size, missing = PROMPTS, PROMPTS - len(kept)
            if rule == "algo=dapo" and share is not None:
                size = min(math.ceil((missing + math.sqrt(missing * (1 - share))) / max(share, 1e-3)), 4 * PROMPTS)
            new, position = [group(n) for n in range(position, position + size)], position + size
            useful, sampled = [g for g in new if g.episodes[0].score.correct], sampled + new
            if rule.startswith("algo=dapo"):
                now, kept = len(useful) / size, (kept + useful)[:PROMPTS]
                share = now if share is None else share + size / (size + 2 * PROMPTS) * (now - share)
                enough = len(kept) == PROMPTS
            elif rule == "algo=gpg":
                kept = [useful.pop(0) if useful and not g.episodes[0].score.correct else g for g in kept] or new
                enough = sum(g.episodes[0].score.correct for g in kept) >= 0.6 * PROMPTS
            else:
                kept, tokens = sampled, sum(e.length for g in sampled for e in g.episodes)
                budget = budget or (120 if "tokens" in rule else tokens)
                enough = tokens >= budget
            if enough:
                break
        yield [g.id for g in sampled], [g.id for g in kept]


@pytest.mark.parametrize(
    "rule",
    [
        "algo=dapo",
        "algo=dapo algo.rounds.adaptive=false",
        "algo=gpg",
        "algo=c3po algo.budget.share=1",
        "algo=c3po algo.budget.tokens=120",
    ],
)
@given(seed=st.integers(0, 2**32), useful_share=st.sampled_from([0.1, 0.4, 0.8]))
def test_a_rule_gives_the_batches_of_plain_rounds_whatever_finishes_first(rule, seed, useful_share):
    def group(number):
        return made_up_group(number, seed, useful_share)

    draw, saved = random.Random(seed), {}
    for step, expected in enumerate(plain_batches(rule, group, steps=3), 1):
        selector = Selector([Task(None, 1, None, None, PROBLEMS, [])], 0, saved)  # as after a resume
        ours, started, running = build_rule(configured(rule), selector, saved), [], {}
        while True:
            for assignment in ours.wanted(step, started):
                running[len(started)] = assignment.group
                started.append(None)
            if not running:
                break
            for place in draw.sample(sorted(running), draw.randint(1, min(len(running), 3))):
                started[place] = group(running.pop(place))
        batch = ours.take(step, started)
        assert ([g.id for g in batch.sampled], [g.id for g in batch.kept]) == expected
        saved = json.loads(json.dumps(selector.state() | ours.state()))


def scheduler_for(config, grader, engine):
    tasks = {None: Task(None, 1, Chat(tokenizer(), config.data), grader.scorers[None], PROBLEMS, [])}
    return Scheduler(engine, grader.background, tasks, grading_watch(config, grader.scorers), CPU), Selector(
        tasks.values(), 0, {}
    )


class HeldEngine(EmbeddedEngine):
    """Holds the first group back until a later round's has come, which takes scores for the others."""

    requests = 0

    async def generate(self, request):
        self.requests += 1
        if self.requests == 1:
            async with asyncio.timeout(60):
                while self.requests <= PROMPTS:
                    await asyncio.sleep(0.01)
        return await super().generate(request)


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_the_next_round_starts_and_groups_are_graded_while_a_straggler_runs(is_repeatable, tiny):
    config, policy = load(tiny, "algo=dapo", f"rollout.prompts={PROMPTS}", "rollout.group_size=2")
    batches = []
    with grader_for(config) as grader:
        for kind in (EmbeddedEngine, HeldEngine):
            engine = kind(policy, STOPS, 64)
            engine.is_repeatable = is_repeatable
            scheduler, selector = scheduler_for(config, grader, engine)
            batches.append(scheduler.batch(build_rule(config, selector, {}), Sampling(Decoding(1.0), 6), step=1))
    free, held = ([[(group.id, e.ids) for e in group.episodes] for group in batch.kept] for batch in batches)
    assert free == held and batches[1].rounds > 1


def test_each_groups_score_is_awaited_once_however_often_the_scheduler_wakes(tiny, monkeypatch):
    config, policy = load(tiny, "rollout.prompts=40", "rollout.group_size=2")
    wrapped, wrap = [], asyncio.wrap_future
    monkeypatch.setattr(asyncio, "wrap_future", lambda future: wrapped.append(future) or wrap(future))
    with grader_for(config) as grader:
        engine = EmbeddedEngine(policy, STOPS, 64)
        engine.is_repeatable = False
        scheduler, selector = scheduler_for(config, grader, engine)
        batch = scheduler.batch(build_rule(config, selector, {}), Sampling(Decoding(1.0), 6), step=1)
    assert len(wrapped) == len(batch.sampled) == 40


def test_records_are_frozen():
    group = made_up_group(0, 0, 1)
    for record in (group, group.problem, group.episodes[0], group.episodes[0].turns[0], group.episodes[0].score):
        with pytest.raises(AttributeError):
            setattr(record, next(iter(record.__dataclass_fields__)), None)
