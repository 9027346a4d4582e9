"""Scores made-up responses through the real worker processes."""

from contextlib import contextmanager
from types import SimpleNamespace

import psutil

from grpo_cli.commands.scorers import start_scorers
from grpo_cli.config.compose import compose
from grpo_cli.graders.base import Response
from grpo_cli.records import Problem
from grpo_cli.system.concurrency import Background


@contextmanager
def grader_for(config):
    with Background() as background:
        yield SimpleNamespace(background=background, scorers=start_scorers(config, background))


def score_with(grader, texts, prompt="Q", columns=None, finish="stop"):
    problem = Problem(prompt, "4", columns or {}, "f", 1)
    responses = [Response(problem, text, (7,), finish, 512, "<user>Q<assistant>") for text in texts]
    return grader.background.submit(grader.scorers[None].score_responses(responses, step=3))


def scores(texts, *arguments, **problem):
    before = set(psutil.Process().children())
    with grader_for(compose(arguments)) as grader:
        found = score_with(grader, texts, **problem).result()
    assert set(psutil.Process().children()) <= before
    return found
