"""The settings under `reward`, and the labels by which they and the metrics refer to the entries of `reward.fn`."""

import re
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Annotated, Any, cast

from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.rewards.workers import CompletionsForm
from grpo_cli.settings import (
    AS_LIST,
    FUNCTION,
    HOUSEKEEPING,
    MAY_CHANGE,
    PositiveFloat,
    PositiveInt,
    ReadWhen,
    Section,
    Share,
    as_list,
    with_settings_of,
)

ENV = "env"  # the label of an environment's own reward


_WITH_OWN_FUNCTION = ReadWhen(
    "a reward function of your own", lambda value: set(map(str, as_list(value("reward.fn")))) - set(BUILT_IN)
)


@with_settings_of(BUILT_IN, chosen_by="reward.fn")
class RewardSettings(Section):
    fn: Annotated[list[str], AS_LIST, FUNCTION] = field(default_factory=lambda: ["math"])
    """What scores a response: a built-in reward's name, `file.py:name` or `module:name`, or a list of these. With an
    `env` or a teacher it may be `[]`."""
    weights: Annotated[list[float], AS_LIST] | None = None
    """A weight for each entry of `reward.fn`, in their sum. Null gives each a weight of 1."""
    correct: Annotated[str | None, MAY_CHANGE] = "auto"
    """The reward that says whether a response is correct: its name, or its position from 0. `auto` is a built-in one
    that checks the answer, or else your only one. `first` is the first of either kind that gives a number. Null means
    that there is no notion of correctness."""
    correct_at: Annotated[float | None, MAY_CHANGE] = None
    """The value from which that reward counts a response as correct. Null is 1, unless the reward turns out to have
    another scale: then there is no accuracy."""
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    """As `reward.args.LABEL.NAME`: a keyword for one of your functions, or for the factory that returns it."""
    completions: Annotated[CompletionsForm, _WITH_OWN_FUNCTION] = "auto"
    """The form in which your functions get a response. `auto` is `chat` (messages) for chat data in TRL's convention,
    and else `text`."""
    require_stop: bool | None = None
    """Whether a response that was cut off at the length limit gets 0 from the rewards that check it. Null is true for
    `math`, `exact`, `choice` and `reasoning_gym`, and false for the others."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 10.0
    """How many seconds a reward may take for each response."""
    workers: Annotated[PositiveInt, HOUSEKEEPING] = 2
    """How many processes run the rewards, for each rank and task. Async rewards have as many again."""
    concurrency: Annotated[PositiveInt, HOUSEKEEPING] = 128
    """How many calls of each async reward may be in flight, for each rank and task."""
    max_failure_rate: Annotated[Share, HOUSEKEEPING] = 0.25
    """The run stops when grading fails or times out for more than this share of the recent responses."""


def labels_of(functions: list[str]) -> list[str]:
    """Each function's own name, with its position added where two share one."""
    names = [re.split("[:.]", str(function))[-1] for function in functions]
    return [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names)]


def position_of(wanted: str, functions: list[str]) -> int | None:
    """The position of the reward that is named in full, by its label or by its position; None if there is none."""
    labels = labels_of(functions)
    for place, (function, label) in enumerate(zip(functions, labels, strict=True)):
        if wanted in (function, label, str(place)):
            return place
    name = wanted.rpartition(":")[2]  # the file may be named by another path
    return labels.index(name) if name in labels else None


def left_behind(earlier: Any, functions: Any) -> list[str]:
    """The keys under `reward` that spoke of an earlier `reward.fn`, and do not hold for another."""
    gone = set(labels_of(as_list(earlier))) - set(labels_of(as_list(functions)))
    return [
        "weights",
        "correct",
        "correct_at",
        *(f"args.{label}" for label in gone),
        *(["pattern"] if "regex" in gone else []),
    ]


def not_inherited(top_level: Mapping[str, Any], functions: list[str]) -> list[str]:
    """The keys under `reward` whose top-level values were not written for a task with these other rewards."""
    own = {each.name for name in functions if name in BUILT_IN for each in fields(cast(Any, BUILT_IN[name]))}
    names = [each.name for kind in BUILT_IN.values() for each in fields(cast(Any, kind)) if each.name not in own]
    if len(as_list(top_level["reward.weights"])) != len(functions):
        names.append("weights")
    if (correct := top_level["reward.correct"]) is None:
        built_ins = [BUILT_IN[name] for name in functions if name in BUILT_IN]
        fits = bool(functions) and not any(each.needs_answer or each.runs_a_check for each in built_ins)
    else:
        fits = not str(correct).isdigit() and position_of(str(correct), functions) is not None
    return names if fits else [*names, "correct", "correct_at"]
