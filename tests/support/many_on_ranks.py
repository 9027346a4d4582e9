"""Alone or under torchrun: runs several command lines in one process group, which saves a start-up for each."""

import contextlib
import json
import sys

from grpo_cli.cli.app import run
from grpo_cli.commands import session

with session.join_ranks() as ranks:
    session.join_ranks = lambda on_cpu: contextlib.nullcontext(ranks)
    for arguments in json.loads(sys.argv[1]):
        assert run(arguments) == 0, arguments
