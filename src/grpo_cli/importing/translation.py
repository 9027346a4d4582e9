"""Builds our settings from theirs, and accounts for each of theirs: it is read, or it is listed with the reason.

What verl and TRL do alike is here. The table, config/other_trainers.yaml, has their names and their defaults.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from grpo_cli.config.advice import other_trainers, their_setting, their_settings
from grpo_cli.config.checks import only_read, validate
from grpo_cli.config.keys import DEFAULTS, MISSING_VALUE, SETTINGS, Settings, flatten, is_under
from grpo_cli.errors import UsageError
from grpo_cli.importing.source import Source, shown, unknown_in
from grpo_cli.messages import first_line
from grpo_cli.redaction import concealed, learn_setting
from grpo_cli.settings import as_list

# Where their value is not known, ours serves: the experiment is the same.
_OPTIONAL = "run.", "logger.", "eval.", "train.save_every", "train.keep_checkpoints", "train.activation_checkpointing"


class Undetermined(Exception):
    """One of their values is not known, or is of no use to us. The message says which, and why."""


def as_number(name: str, value: Any) -> float:
    if isinstance(value, str):  # TRL reads a number in quotes too
        with suppress(ValueError):
            value = int(value) if value.isdecimal() else float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**63:
        raise Undetermined(f"{name} is {shown(name, value)}, which is no number")
    return value


@dataclass
class Imported:
    """Our settings, and all that the user must know about them."""

    settings: Settings = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # what each of our settings was made from
    to_give: list[str] = field(default_factory=list)
    no_equivalent: list[str] = field(default_factory=list)
    differs: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)  # their names, as are the next
    machinery: list[str] = field(default_factory=list)


class Translation:
    def __init__(self, source: Source) -> None:
        self.source, self.given = source, source.values
        self.result = Imported(differs=list(source.remarks), without_effect=list(source.idle))
        self.defaults = {name: each.default for name, each in their_settings(source.trainer).items()}
        for layer in source.layers:
            self.defaults |= other_trainers()["layers"][layer]
        self._read: set[str] = set()
        self._names: list[str] = []  # those read for the settings that are being made
        self._made_from: dict[str, list[str]] = {}
        for name, value in self.given.items():
            learn_setting(name.rpartition(".")[2], None, value)

    def peek(self, name: str) -> Any:
        """Their value as it stands, which does not count as read."""
        return self.given.get(name, self.defaults[name])

    def mention(self, *names: str) -> None:
        """Counts names as read whose values need not be known, since a remark tells of them."""
        self._read.update(names)
        self._names += names

    def get(self, name: str) -> Any:
        """Their value, or else their default. Of a section, the keys below it."""
        below = [key for key in self.given if is_under(key, name)]
        self._read.update(below)
        self._names.append(name)
        value = {key.removeprefix(f"{name}."): self.given[key] for key in below if key != name} or self.peek(name)
        if unknown_in(value):
            raise Undetermined(f"{name} is {shown(name, value)}, which only running the file would tell")
        if isinstance(value, float) and not math.isfinite(value):
            raise Undetermined(f"{name} is {value}, which no setting of ours takes")
        if value == MISSING_VALUE:
            raise Undetermined(f"the file does not give {name}")
        return value

    def first(self, *names: str) -> Any:
        """The value of a setting that has had several names: the first that is set, or else the first's default."""
        return self.get(next((name for name in names if self.given.get(name) is not None), names[0]))

    def number(self, name: str, otherwise: float | None = None) -> float:
        value = self.get(name)
        return otherwise if value is None and otherwise is not None else as_number(name, value)

    def count(self, name: str) -> int:
        if (value := self.number(name)) < 1 or value % 1:
            raise Undetermined(f"{name} is {value}, which is no count")
        return int(value)

    def flag(self, name: str) -> bool:
        if (value := self.get(name)) not in (True, False, None):
            raise Undetermined(f"{name} is {shown(name, value)}, which is neither true nor false")
        return bool(value)

    def choice(self, name: str, choices: dict[str, Any]) -> Any:
        """What their choice stands for."""
        if (value := str(self.get(name)).lower()) not in choices:
            raise Undetermined(f"we have nothing like {name}={shown(name, value)}")
        return choices[value]

    @contextmanager
    def making(self, *keys: str) -> Iterator[None]:
        """A block that makes these settings of ours. If a value that it needs fails, they are left to the user."""
        self._names = []
        try:
            yield
        except Undetermined as cause:
            self.leave_open([key for key in keys if key not in self.result.settings] or keys[:1], str(cause))

    def set(self, key: str, value: Any, origin: str | None = None) -> None:
        """Sets one of ours, which is made from the names that were read since the last."""
        names = self._made_from[key] = list(dict.fromkeys(self._names)) or self._made_from.get("", [])
        self._made_from[""], self._names = names, []
        given = [name for name in names if any(is_under(each, name) for each in self.given)]
        self.result.settings[key] = float(f"{value:.12g}") if isinstance(value, float) else value
        self.result.origins[key] = origin or ", ".join(given) or "their default"

    def differs(self, text: str) -> None:
        self.result.differs.append(text)

    def leave_open(self, keys: Sequence[str], cause: str) -> None:
        if all(key.startswith(_OPTIONAL) for key in keys):
            self.differs(f"{', '.join(keys)} is left at our default: {cause}.")
            return
        for key in keys:
            self.result.settings[key], self.result.origins[key] = MISSING_VALUE, "see above"
        self.result.to_give.append(f"{', '.join(keys)}: {cause}.")

    def finished(self) -> Imported:
        """Copies what needs no conversion, takes out what our run would not read, and lists the rest of theirs."""
        converted = set(self.result.settings)  # which may act once the user has given what is open
        self._copy()
        self._refuse_invalid()
        settings = self.result.settings
        read = only_read(DEFAULTS | {key: value for key, value in settings.items() if value != MISSING_VALUE})
        is_open = any(key.startswith("algo.") and value == MISSING_VALUE for key, value in settings.items())
        for key in [key for key in settings if key not in read and not (is_open and key in converted)]:
            del settings[key]
            in_use = {name for other in settings for name in self._made_from.get(other, [])}
            self._read -= set(self._made_from.get(key, [])) - in_use
        self._mask_secrets()
        for name, value in self.given.items():
            if name not in self._read:
                self._list(name, value)
        return self.result

    def _copy(self) -> None:
        for entry in other_trainers()["equivalents"]:
            if entry["how"] == "copy" and (names := list(entry.get(self.source.trainer, ()))):
                if (key := entry["ours"]) in self.result.settings:
                    self.mention(*names)
                    continue
                with self.making(key):
                    value, is_given = self.first(*names), any(name in self.given for name in names)
                    if value is not None and (is_given or value != DEFAULTS.get(key, value)):
                        self.set(key, value)

    def _refuse_invalid(self) -> None:
        """So that the output composes, whatever the file holds."""
        for key, value in list(self.result.settings.items()):
            if key in SETTINGS and value != MISSING_VALUE:
                try:
                    validate(DEFAULTS | {"algo.name": "grpo", "model.name": "any", key: value})
                except UsageError as error:
                    del self.result.settings[key]
                    reason = shown(key, first_line(error)).rstrip(". ")
                    self.leave_open([key], f"{self.result.origins[key]} would give {reason}")

    def _mask_secrets(self) -> None:
        for key, value in self.result.settings.items():
            if concealed(key.rpartition(".")[2], value) != value:
                self.result.settings[key] = MISSING_VALUE
                self.result.to_give.append(
                    f"{key}: {shown(key, value)} holds a secret, or the same text as one, and so is not printed. "
                    "Give a secret as ${oc.env:NAME}."
                )

    def _list(self, name: str, value: Any) -> None:
        known, result = their_setting(name, self.source.trainer), self.result
        if known and known.how == "machinery":
            result.machinery.append(name)
        elif value in ({}, []) or (known and (known.how in ("copy", "convert") or value in (known.default, None))):
            is_open = MISSING_VALUE in result.settings.values()  # then the user may need it
            result.without_effect.append(f"{name}={shown(name, value)}" if is_open else name)
        else:
            advice = f" Here, use {known.ours}." if known and known.ours else ""
            result.no_equivalent.append(f"{name}={shown(name, value)}.{advice}")

    # What follows is the same in both trainers, but for the names.

    def all_weights(self) -> None:
        self.differs(
            f"They train all weights, and we a LoRA adapter of rank {DEFAULTS['model.lora.rank']}. "
            "train.lr is theirs; an adapter usually wants about ten times that."
        )

    def template_arguments(self, name: str) -> None:
        with self.making("data.chat_template_kwargs.NAME"):
            for key, value in self.mapping(name).items():
                self.set(f"data.chat_template_kwargs.{key}", value)

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.get(name) or {}, dict) or not all(
            re.fullmatch(r"\w+", key) for key in flatten(value)
        ):
            raise Undetermined(f"{name} is {shown(name, value)}, which is no mapping of plain names")
        return value

    def logger(self, name: str) -> None:
        with self.making("logger.backend"):
            theirs = [str(each) for each in as_list(self.get(name) or [])]
            ours = next((each for each in ("wandb", "tensorboard") if each in theirs), "local")
            self.set("logger.backend", ours)
            if others := [each for each in theirs if each not in (ours, "console", "none")]:
                self.result.no_equivalent.append(f"{name} has {shown(name, ', '.join(others))}. We log to {ours}.")

    def warmup(self, steps: float, share: float) -> None:
        """By a number of our steps, or else by a share of the run."""
        if steps <= 0 < share:
            self.set("train.warmup_ratio", share)
        else:
            self.set("train.warmup_steps", max(math.ceil(steps), 0))
        if steps > 0 or share > 0:
            self.differs("Their warm-up begins at a rate of 0, and ours one step further on.")

    def truncated_sampling(self, top_p: str, top_k: str) -> None:
        for name, is_off in (top_p, lambda value: value == 1), (top_k, lambda value: value in (0, -1)):
            if (value := self.peek(name)) is not None and not is_off(value):
                self.mention(name)
                self.result.no_equivalent.append(
                    f"{name}={shown(name, value)}. We train on samples of the whole distribution, "
                    "since a truncated one biases the gradient."
                )

    def evaluation_sampling(self, samples: int, temperature: float, top_p: str, top_k: str) -> None:
        self.set("eval.temperature", temperature)
        if temperature and samples > 1:  # else it is unset, so that a file which repeats its problems decides
            self.set("eval.samples", samples)
        if temperature and (share := self.number(top_p, 1)) < 1:
            self.set("eval.top_p", share)
        if temperature and (likeliest := self.number(top_k, 0)) > 0:
            self.set("eval.top_k", likeliest)

    def updates(self, updates: int, prompts: int) -> None:
        self.set("train.updates", min(updates, prompts))
        if updates > prompts:
            self.differs(f"They split a batch into {updates} updates. We keep groups whole, and so take {prompts}.")
