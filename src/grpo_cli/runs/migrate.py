"""Turns what an earlier release stored into today's form. No other file knows that there were others.

A run is migrated in memory as it is read, so that `eval`, `report` and `export` change nothing. A resume then writes
its run.json and config.yaml anew. Checkpoints are never rewritten.

Format 1 has two dialects. Those runs whose run.json lacks `reading: 2`, here called early, had their data read by rules
that have since been corrected.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from grpo_cli.config.checks import only_read
from grpo_cli.config.keys import TASK_KEY, Settings
from grpo_cli.config.levels import COMMAND_LINE, Level
from grpo_cli.data.columns import header_names
from grpo_cli.data.overlap import UNKNOWN, question_hashes
from grpo_cli.data.settings import DataSettings
from grpo_cli.data.sources import parts_of, read_rows
from grpo_cli.environments.dialects import NAME, SAMPLE
from grpo_cli.errors import UsageError
from grpo_cli.evaluation.statistics import without_accuracy
from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.model.replies import ASKED, QUESTION
from grpo_cli.model.tokens import rendered
from grpo_cli.records import Problem, TaskName
from grpo_cli.rewards.settings import ENV
from grpo_cli.runs.samples import stored_cell
from grpo_cli.system import files

FORMAT = 2
_OVERLAP = "sampler.server.overlap"
_NO_LONGER_ADAPTED = {"gate", "router", "shared_expert_gate", "dt_proj"}  # by all-linear
# Format 1's and today's. The earlier ones gave wrong results, so a stored run does not keep them.
_CHANGED_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "reward.correct": ("first", "auto"),
    "reward.require_stop": (False, None),
    "rollout.max_observation_tokens": (256, None),
}
_MEAN_REWARD = re.compile(r"(?:tasks/(?P<task>[^/]+)/)?rewards/(?P<label>[^/]+)/mean")
T = TypeVar("T")


def is_known(stored: dict[str, Any]) -> bool:
    return stored.get("format_version") in (1, FORMAT)


def _checked(stored: dict[str, Any], place: Path) -> dict[str, Any]:
    if not is_known(stored):
        found = stored.get("format_version")
        raise UsageError(f"{place} has format {found}, and this grpo reads those up to {FORMAT}. Upgrade grpo.")
    return stored


def _is_early(stored: dict[str, Any]) -> bool:
    return stored.get("format_version") == 1 and stored.get("reading", 1) == 1


def info(stored: dict[str, Any], place: Path) -> dict[str, Any]:
    """run.json. Format 1 has no hashes of the data's files and no held-out rows, which the next resume adds."""
    if _checked(stored, place)["format_version"] == FORMAT:
        return stored
    migrated = {key: value for key, value in stored.items() if key != "reading"} | {"format_version": FORMAT}
    migrated["accepts_doubts"] = True  # it only warned of much that is now refused until a setting decides
    if _is_early(stored):
        migrated["critic_head_lr"] = None  # the value head had the critic's rate
        if "base_model" in stored:  # an adapter's own tokenizer was passed over
            migrated["base_model"] = stored["base_model"] | {"tokenizer": None, "chat_template": None}
    return migrated


def run_settings(stored: Settings, stored_info: dict[str, Any], adapter: Path | None) -> Settings:
    """A run's config.yaml. `stored_info` is its run.json as it stands, and `adapter` the file of a checkpoint's."""
    settings = _without_format_1_keys(stored) if _OVERLAP in stored else dict(stored)
    for key in [key for key in settings if key.endswith("data.chat_template_kwargs.chat_template")]:
        settings[key.removesuffix("_kwargs.chat_template")] = settings.pop(key) or True  # which it did replace
    if _is_early(stored_info):
        if settings.get("algo.critic.head_lr", "auto") is None:
            settings["algo.critic.head_lr"] = "auto"  # which now means the rate in run.json
        if adapter and _NO_LONGER_ADAPTED & set(kinds := _kinds_of_layers(adapter)):
            settings["model.lora.targets"] = kinds
    if stored_info.get("format_version") == 1:
        with_tools = [key.removesuffix("tools") for key in settings if re.fullmatch(r"(tasks\.[^.]+\.)?tools", key)]
        with_tools = [prefix for prefix in with_tools if settings[f"{prefix}tools"]]
        if with_tools and _described_its_tools(
            str(settings["model.name"]), bool(settings.get("model.trust_remote_code"))
        ):
            settings |= {f"{prefix}data.describe_tools": True for prefix in with_tools}
    return settings


def _described_its_tools(model: str, trust_remote_code: bool) -> bool:
    """Format 1 did so wherever the template writes calls otherwise than Qwen's or Llama's does."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError):
        return False  # which is reported where the model is needed
    call = {"role": "assistant", "content": "", "tool_calls": [SAMPLE.as_stored()]}
    written = rendered(tokenizer, [ASKED, call], False, tools=None).partition(QUESTION)[2]
    first_forms = rf'<tool_call>\s*(\{{"name"|<function=)|(?<![>\]\[])\{{"name": "{NAME}", "parameters"'
    return NAME in written and not re.search(first_forms, written)


def level(given: Level) -> None:
    """A user's config file, which may be a copy of a run's."""
    if _OVERLAP not in given.values:
        return
    uses_servers = given.values.get("sampler.engine", given.choices.get("sampler")) == "vllm_server"
    if "algo.default_updates" in given.values and "sampler.engine" in given.values:
        given.values = _without_format_1_keys(given.values)
    elif given.origin != COMMAND_LINE and (uses_servers or given.values[_OVERLAP] is False):
        if given.values.pop(_OVERLAP):
            given.values["rollout.staleness"] = given.values.get("rollout.staleness") or 1
    else:
        raise UsageError(f"{given.origin}: there is no setting {_OVERLAP}. For true, write rollout.staleness=1.")


def _without_format_1_keys(stored: Settings) -> Settings:
    """It stored keys that nothing read, which are now refused, and had a second way to ask for a staleness of 1."""
    settings = dict(stored)
    if settings.pop(_OVERLAP) and settings["sampler.engine"] == "vllm_server":
        settings["rollout.staleness"] = settings.get("rollout.staleness") or 1
    for key, value in settings.items():
        if (changed := _changed_default(key)) and value == changed[0]:
            settings[key] = changed[1]
    return only_read(settings)


def _changed_default(key: str) -> tuple[Any, Any] | None:
    return _CHANGED_DEFAULTS.get(found["key"] if (found := TASK_KEY.fullmatch(key)) else key)


def as_resumed(before: Settings, now: Settings, stored_info: dict[str, Any]) -> Settings:
    """A run's migrated settings. They do not show whether an earlier default was typed, so it may be typed again."""
    if stored_info.get("format_version") != 1:
        return before
    typed = {
        key: value
        for key, value in now.items()
        if (changed := _changed_default(key)) and value == changed[0] and before.get(key, changed[1]) == changed[1]
    }
    return before | typed


def is_same_fingerprint(stored_info: dict[str, Any], stored: str, now: str) -> bool:
    """Format 1's lack the part for the further columns that rewards read."""
    return stored == (now.partition("-")[0] if stored_info.get("format_version") == 1 else now)


def summary(
    stored: dict[str, Any], later: dict[str, Any], settings: Callable[[], Settings], task: TaskName
) -> dict[str, Any]:
    """An evaluation's. One that does not say how it was graded counts as graded like the next."""
    if "grading" in stored:
        return stored
    stored = stored | {"grading": later.get("grading")}
    for name, own in (stored.get("tasks") or {task: stored}).items():
        means = {label: value for label, value in own.get("rewards", {}).items() if value is not None}
        if first := _guessed_decider(means, settings, name):
            doubt = f"The reward {first} decided, and its 1 need not mean correct. Evaluate the run again."
            return without_accuracy(stored, doubt)
    return stored


def void_until(metrics: list[dict[str, Any]], settings: Callable[[], Settings]) -> dict[str, int]:
    """For each task whose training accuracy was a guess, the last step that format 1 has recorded."""
    rows = [row for row in metrics if "grading/ungraded" not in row]
    highest: dict[str, dict[str, float]] = {}  # of each task's rewards' means
    for name, value in (pair for row in rows for pair in row.items()):
        if value is not None and (found := _MEAN_REWARD.fullmatch(name)):
            own = highest.setdefault(found["task"] or "", {})
            own[found["label"]] = max(value, own.get(found["label"], value))
    if len(highest) > 1:  # a mix, whose rewards are also pooled
        highest.pop("", None)
    return {task: rows[-1]["step"] for task, means in highest.items() if _guessed_decider(means, settings, task)}


def _guessed_decider(means: dict[str, float], settings: Callable[[], Settings], task: TaskName) -> str | None:
    """The first reward decided what was correct, unless another was named. This is its label, if that was a guess."""
    first, *others = means or [""]
    has_rivals = any(label not in BUILT_IN or BUILT_IN[label].needs_answer for label in others if label != ENV)
    if first in ("think_format", "length") or (first not in BUILT_IN and (has_rivals or means.get(first, 0) > 1)):
        named: Any = settings().get(f"tasks.{task}.reward.correct", settings().get("reward.correct", "auto"))
        if named == "auto" or means.get(named, 0) > 1:
            return first
    return None


def trained_questions(samples: list[Path]) -> frozenset[str]:
    """Those of a run that kept no list of them, from its samples. An environment's problems are not known by those."""
    problems = {}
    for row in (row for file in samples for row in files.read_rows(file, ["prompt"])):
        if "turns" in row:
            return frozenset([UNKNOWN])
        problems[str(row["prompt"])] = Problem(row["prompt"], row.get("answer"), {}, "", 0)
    return frozenset(each for own in question_hashes([*problems.values()]) for each in own) or frozenset([UNKNOWN])


def held_out_questions(record: dict[str, Any], evaluations: list[Path], task: TaskName) -> set[str]:
    """The hashes of what a task has held out. A run that kept none shows them in its evaluations."""
    if "held_out_questions" in record or not record["held_out"]:
        return set(record.get("held_out_questions", "").split())
    rows = (row for file in evaluations for row in files.read_rows(file, ["prompt"]) if row.get("task") == task)
    problems = {str(row["prompt"]): Problem(row["prompt"], row.get("answer"), {}, "", 0) for row in rows}
    return {each for own in question_hashes([*problems.values()]) for each in own}


def _kinds_of_layers(adapter: Path) -> list[str]:
    with contextlib.suppress(OSError, SafetensorError), safe_open(adapter, "numpy") as file:
        names = tensors(dict.fromkeys(file.keys()), ())
        return sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in names})
    return []  # the damage is reported where the checkpoint is needed


def tensors(stored: dict[str, T], adapter: Collection[str]) -> dict[str, T]:
    """A checkpoint's tensors, for an adapter with these. Early runs had one on a vision tower, which never trained."""
    if any(".vision_tower." in name for name in adapter):
        return stored
    return {name: tensor for name, tensor in stored.items() if ".vision_tower." not in name}


def progress(stored: dict[str, Any], place: Path) -> dict[str, Any]:
    """A checkpoint's progress.json."""
    if _checked(stored, place)["format_version"] == FORMAT:
        return stored
    collector = stored["collector"]
    if pool := collector.get("pool"):
        pool["usual_fill"] = pool.pop("usual_worth")
    pooled = [episode for group in pool["groups"] for episode in group["episodes"]] if pool else []
    for episode in [*collector.get("carried", ()), *pooled]:
        episode.setdefault("turns", [[len(episode["ids"]), stored["step"] - 1, "length"]])
        episode.setdefault("messages", [])
        outcome = episode["env_outcome"] = episode.pop("play", None)
        if outcome:  # a pickle, which is never loaded. The episode is played again instead
            del outcome["state"]
    return stored | {"format_version": FORMAT, "backlog": 0}


def held_out_rows(
    stored_info: dict[str, Any], evaluated: Path, sampled: list[Path], data: DataSettings
) -> list[str] | None:
    """An early run's held-out rows, from its first evaluation, or None unless its data file is as it was.

    It kept no hash of the file. But its samples have their rows' cells, which tell a new reading from an edit.
    """
    if not _is_early(stored_info) or not isinstance(data.train, str):
        return None
    held = files.read_rows(evaluated) if stored_info["held_out"] else []
    seen = {row["row"]: row["columns"] for file in sampled for row in files.read_rows(file)}
    seen |= {row["row"]: row["columns"] for row in held}
    if not seen or (stored_info["held_out"] and not held) or len(parts := parts_of(data.train, "train")) > 1:
        return None
    now = {
        number: row for number, row in read_rows(parts[0], "train", data.encoding, header_names(data)) if number in seen
    }
    for number, cells in seen.items():
        own = json.loads(files.json_line(now.get(number, {})))
        if any(cell not in (own.get(name), stored_cell(own.get(name))) for name, cell in cells.items()):
            return None
    return [f"0:{row['row']}" for row in held]
