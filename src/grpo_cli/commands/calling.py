"""Runs a command for a Python program: turns its objects into settings, and leaves its process as it was."""

import asyncio
import gc
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo_cli.commands.request import DryRun, Request, Result
from grpo_cli.config.keys import flatten
from grpo_cli.config.levels import Level
from grpo_cli.errors import RunError, UsageError
from grpo_cli.records import Metrics
from grpo_cli.redaction import scrubbed_message
from grpo_cli.reporting.console import start_logging
from grpo_cli.system import exiting, files, in_memory, signals
from grpo_cli.system.plugins import forgetting_users_modules

log = logging.getLogger(__name__)
_ONE_AT_A_TIME = threading.RLock()  # loading a model changes the state of torch and transformers for a moment


def call(
    command: str,
    overrides: Sequence[Any],
    config: Any,
    reward: Any,
    data: Any,
    on_step: Callable[[Metrics], object] | None = None,
    *,
    config_dir: Any = (),
    config_name: str | None = None,
    dry_run: bool | DryRun = False,
    from_checkpoint: Any = None,
    checkpoint: str | int | None = None,
    completions: Any = None,
    min_accuracy: float | None = None,
) -> Result:
    """The arguments are those of `grpo_cli.train`, `evaluate` and `rollout`."""
    if wrong := [each for each in overrides if not isinstance(each, str | os.PathLike)]:
        raise UsageError(
            f"An override is text, as 'train.steps=50', and no {type(wrong[0]).__name__}. A dict goes in config=."
        )
    arguments = list(map(os.fspath, overrides))
    if reward is not None:
        names = (in_memory.add_function(each) if callable(each) else str(each) for each in _listed(reward))
        arguments.append(f"reward.fn=[{','.join(_quoted(name) for name in names)}]")
    if data is not None:
        source = os.fspath(data) if isinstance(data, str | os.PathLike) else in_memory.add_rows(data)
        arguments.append(f"data.{'eval' if command == 'eval' else 'train'}={source}")
    request = Request(
        command,
        arguments,
        [
            Level("config=", flatten(_plain(each))) if isinstance(each, Mapping) else Path(each)
            for each in _listed(config)
        ],
        list(map(Path, _listed(config_dir))),
        config_name,
        Path(from_checkpoint) if from_checkpoint else None,
        None if checkpoint is None else str(checkpoint),
        Path(completions) if completions else None,
        min_accuracy,
    )
    dry = (dry_run if isinstance(dry_run, DryRun) else DryRun()) if dry_run else None
    with _ONE_AT_A_TIME:
        if exiting.is_reported():  # by the command line, or by a run whose on_step this is
            return _plain(request.run(dry, on_step))
        with _as_a_guest(), _outside_any_event_loop(), signals.borrowed(), forgetting_users_modules():
            return _plain(request.run(dry, on_step))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _quoted(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'


def _plain(value: Any) -> Any:
    return json.loads(files.json_line(value))


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Logs as a command does, unless the program has given our logger a handler. Then it frees what the run held."""
    logger = logging.getLogger("grpo_cli")
    handlers, propagates, level = logger.handlers, logger.propagate, logger.level
    start_logging(os.environ.get("RANK", "0") == "0")
    logger.handlers = handlers or logger.handlers
    logger.setLevel(level or logger.level)

    def report(error: BaseException) -> int:
        log.error("%s", error)
        return RunError.exit_code

    try:
        with exiting.reporting_with(report), exiting.within_a_program():
            yield
    except RunError as error:
        error.args = (scrubbed_message(str(error)),)
        raise
    finally:
        logger.handlers, logger.propagate = handlers, propagates
        logger.setLevel(level)
        gc.collect()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()


@contextmanager
def _outside_any_event_loop() -> Iterator[None]:
    """A notebook runs its cells inside a loop, and asyncio would not start the engine's within that one."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
