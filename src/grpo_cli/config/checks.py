"""Checks settings: each against its declaration, whether anything reads it, and for mixes that make no sense."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from grpo_cli.algorithms.objectives import Clipped, Objective
from grpo_cli.config import tasks
from grpo_cli.config.keys import (
    DEFAULTS,
    PLUGIN_KEYS,
    SETTINGS,
    TASK_KEY,
    Settings,
    is_free_text,
    is_under,
    nest,
    setting_of,
)
from grpo_cli.config.levels import MOST_NESTING
from grpo_cli.config.root import Config
from grpo_cli.errors import UsageError
from grpo_cli.messages import NO_VALUE, nearest
from grpo_cli.records import LOOP_RUNS, TaskName
from grpo_cli.settings import ReadBy, ReadWhen, ReplacedBy, ScaledBy, as_list
from grpo_cli.system.plugin_settings import Plugin
from grpo_cli.training.settings import GROUP_ADVANTAGES, OBJECTIVES, AlgoSettings

log = logging.getLogger(__name__)
SCHEMA = TypeAdapter(Config)
_MOST_INTERPOLATIONS = 1000


def validate(settings: Settings) -> Config:
    """Converts every value to its setting's type, and refuses one that is out of range."""
    for key, value in settings.items():
        if isinstance(value, bool) and (setting := setting_of(key)) and not setting.takes(bool):
            raise UsageError(f"{key}={value}: this is no true-or-false setting. {setting.help}")
    try:
        return SCHEMA.validate_python(nest(settings))
    except ValidationError as error:
        problem = next((each for each in error.errors() if each["type"] == "too_short"), error.errors()[0])
        place = ".".join(map(str, problem["loc"]))
        key = max((key for key in settings if f"{place}.".startswith(f"{key}.")), key=len, default=place)
        message = f"{key}={problem['input']}: {problem['msg'].replace('Input', 'it')}."
        if problem["input"] in NO_VALUE and (setting := setting_of(key)) and setting.takes(type(None)):
            message += " For none, write null."
        elif problem["type"] == "literal_error":
            choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            word = str(problem["input"])
            message += f" {nearest(next((each for each in choices if word.startswith(f'{each}_')), word), choices)}"
        if key in PLUGIN_KEYS:
            message += f"\nFor your own, set {key}._target_=file.py:name."
        raise UsageError(message) from None


def check_evaluation(config: Config) -> None:
    """Refuses sampling settings that would do nothing in an evaluation."""
    for name, task in config.mix.items():
        settings, key = task.eval, f"tasks.{name}.eval" if name else "eval"
        if (settings.samples or 1) > 1 and settings.temperature == 0:
            raise UsageError(f"Greedy samples are all the same. Set {key}.samples=1, or {key}.temperature above 0.")
        if config.eval_temperature(name) == 0 and (settings.top_k or settings.top_p < 1):
            raise UsageError(
                f"{key}.top_p and {key}.top_k do nothing in a greedy evaluation. Set {key}.temperature too."
            )


def check_training(config: Config) -> None:
    """Refuses a mix of parts that makes no sense, and warns of one that does less than it seems to."""
    if reason := next(itertools.chain(_refusals(config), _refusals_of_rewards(config)), None):
        raise UsageError(reason)
    algo = config.algo
    off_policy = config.updates * config.train.passes > 1 or algo.mismatch.reuse_logprobs
    if issubclass(_objective(algo), Clipped) and not off_policy:
        log.warning("algo.clip cannot act: with train.updates=1 every ratio is 1. Set train.updates to 2 or more.")
    if config.rollout.staleness and not config.has_pool and config.sampler.engine != "vllm_server":
        log.warning("rollout.staleness has no effect: algo.collector=windowed keeps the engine full by itself.")
    if (repeats := config.rollout.max_repeats) and LOOP_RUNS[0] * repeats >= config.rollout.max_new_tokens:
        log.warning("rollout.max_repeats cannot act: a loop has at least %d tokens.", LOOP_RUNS[0] * repeats)
    if not config.train.epochs:
        warn_of_too_few_steps(config, config.train.steps)


def warn_of_too_few_steps(config: Config, steps: int) -> None:
    """Warns of each setting that would act only in a longer run."""
    train, waiting = config.train, config.algo.pretrain_steps
    if train.schedule != "constant" and waiting < steps <= waiting + train.warmup_in(steps - waiting) + 1:
        key = "train.warmup_steps" if train.warmup_ratio is None else "train.warmup_ratio"
        log.warning("train.schedule=%s cannot act: the run ends with its warm-up. Lower %s.", train.schedule, key)
    if config.eval.patience and config.eval.patience * config.eval.every >= steps:
        log.warning("eval.patience cannot act: the run ends before it has so many evaluations. Lower eval.every.")


def _objective(algo: AlgoSettings) -> type[Objective]:
    return Objective if isinstance(algo.objective, Plugin) else OBJECTIVES[algo.objective]


def _refusals(config: Config) -> Iterator[str]:
    algo, rollout, objective = config.algo, config.rollout, _objective(config.algo)
    compares = algo.compares_responses and isinstance(algo.advantage, str)
    if rollout.group_size < 2 and (compares or algo.collector in ("dynamic", "refill")):
        yield "This algorithm compares responses to one prompt. Set rollout.group_size to 2 or more, or use algo=ppo."
    if config.updates > rollout.prompts and algo.collector != "budget":
        yield f"Each update needs a group of its own. Set train.updates to rollout.prompts ({rollout.prompts}) or less."
    if not objective.has_ratio and config.updates > 1:
        yield f"algo.objective={objective.name} has no ratio, so it allows only one update a step. Set train.updates=1."
    if not objective.has_ratio and config.train.passes > 1:
        yield f"algo.objective={objective.name} has no ratio, so it allows only one pass. Set train.passes=1."
    if config.train.schedule != "constant" and config.train.min_lr > config.train.lr:
        yield f"The floor of the decay is above its peak. Set train.min_lr below train.lr ({config.train.lr:g})."
    if algo.mismatch.reuse_logprobs and objective.has_one_ratio_per_response:
        yield "GSPO's clip is narrower than the sampler's rounding error. Set algo.mismatch.reuse_logprobs=false."
    if algo.mismatch.reuse_logprobs and not objective.has_ratio:
        yield f"algo.objective={objective.name} reads no old log-probs. Set algo.mismatch.reuse_logprobs=false."
    if objective.has_one_ratio_per_response and not algo.compares_responses:
        yield f"algo.objective={objective.name} needs one advantage per response, not {algo.advantage}'s per token."
    if algo.reduction == "budget" and algo.collector != "budget":
        yield "algo.reduction=budget divides by a token budget, which only algo.collector=budget has."
    if algo.collector == "windowed" and not algo.has_critic:
        yield "An unfinished window has no reward, so algo.collector=windowed needs a critic: algo.advantage=gae."
    if algo.collector == "windowed" and algo.overlong.mask:
        yield "Windows train before a response is cut off, so it cannot be masked. Set algo.overlong.mask=false."
    if algo.rescale and algo.has_critic:
        yield "algo.rescale makes up for tied groups, which a critic does learn from. Set algo.rescale=false."
    if algo.rescale and algo.collector == "dynamic":
        yield "algo.rescale makes up for tied groups, and algo.collector=dynamic keeps none. Set algo.rescale=false."
    if algo.collector == "windowed" and (algo.window or 0) >= config.max_new_tokens:
        yield f"No sequence would outlast its window. Set algo.window below {config.max_new_tokens}."
    if algo.rescale and algo.whiten:
        yield "algo.whiten would undo algo.rescale. Turn one of them off."
    if algo.kl.is_in_reward and (not algo.has_critic or algo.collector == "windowed"):
        yield "A KL term in the reward needs a critic and whole responses. Set algo.kl.placement=loss."
    if config.eval.patience and not config.eval.every:
        yield "eval.patience counts evaluations, and eval.every=0 makes none. Set eval.every above 0."
    if config.train.fsdp and config.sampler.engine != "vllm_server":
        yield "train.fsdp leaves no rank with a whole model to sample from. Add sampler=vllm_server."
    if config.rollout.staleness and not (algo.mismatch.cap or algo.mismatch.reuse_logprobs):
        yield "rollout.staleness gives stale samples, which need a correction. Set algo.mismatch.cap=2."


def _refusals_of_rewards(config: Config) -> Iterator[str]:
    """Where the way in which advantages are made does not suit the rewards."""
    algo, rewards = config.algo, [task.reward for task in config.trained_tasks.values()]
    if algo.has_teacher and not algo.teacher:
        yield "This algorithm learns from a teacher. Set algo.teacher to a model, an adapter or a vLLM server's URL."
    if algo.has_teacher and (algo.overlong.factor or algo.rescale):
        key = "algo.rescale" if algo.rescale else "algo.overlong.factor"
        yield f"{key} acts through the rewards, which a teacher's advantages do not read. Leave it out."
    needs_rewards = not algo.has_teacher or algo.collector != "plain"
    if needs_rewards and not all(task.has_reward for task in config.trained_tasks.values()):
        yield "reward.fn is empty, which needs an env, or algo=distill with its plain collector. Name a reward."
    if algo.per_reward and not algo.compares_responses:
        yield f"algo.per_reward needs an advantage from a group, not {algo.advantage}. Set algo.per_reward=false."
    part = GROUP_ADVANTAGES.get(algo.advantage) if isinstance(algo.advantage, str) else None
    if part and not part.takes_negative_rewards:
        reason = f"algo.advantage={part.name} takes no negative rewards"
        if algo.overlong.factor:
            yield f"{reason}, and so no penalty. Set algo.overlong.factor=0."
        if any("length" in reward.fn for reward in rewards):
            yield f"{reason}, which the reward length gives. Take it out of reward.fn, or use algo=gdpo."


def only_read(settings: Settings) -> Settings:
    """The settings without those that nothing reads."""
    views = _views(settings)
    return {key: value for key, value in settings.items() if _cause(key, views) is None}


def with_defaults(stored: Settings) -> Settings:
    """A run's settings with the default of each key that is read, and that it lacks."""
    own_parts = [part for part in PLUGIN_KEYS if f"{part}._target_" in stored]
    return only_read({key: value for key, value in DEFAULTS.items() if key not in ("run.dir", *own_parts)} | stored)


def why_unread(key: str, settings: Settings) -> str | None:
    """What it would take for the key to be read, and the key that may have been meant; None if it is read."""
    views = _views(settings)
    cause = _cause(key, views)
    if key == "algo.teacher" and cause:
        return f"{cause} Use algo=distill."
    if cause and key in SETTINGS and (choosers := _choosers(key)):
        read = [other for other in SETTINGS if _cause(other, views) is None]
        namesakes = [other for other in read if other.endswith(key[key.rindex(".") :])]
        alike = namesakes or [other for other in read if _choosers(other) & choosers]
        return f"{cause} {nearest(key, alike, cutoff=0) if key.startswith('algo.') else ''}".rstrip()
    return cause


def _choosers(key: str) -> set[str]:
    """The settings that choose the parts which read a key."""
    return {tag.key for tag in SETTINGS[key].tagged(ReadBy)}


def _views(settings: Settings) -> dict[TaskName, Settings]:
    """The settings as the top level has them, and as each task sees them."""
    top_level = DEFAULTS | settings
    return {None: top_level} | {
        name: top_level | own for name, own in tasks.own_settings(tasks.expanded(settings)).items()
    }


def _cause(key: str, views: dict[TaskName, Settings]) -> str | None:
    """A task's key must be read in that task, and a top-level one anywhere."""
    if of_task := TASK_KEY.fullmatch(key):
        key, views = of_task["key"], {None: views[of_task["task"]]}
    setting = SETTINGS.get(key) or SETTINGS.get(key.rpartition(".")[0])
    causes = [next(_unmet(setting.tags if setting else (), view), None) for view in views.values()]
    return causes[0] if all(causes) else None


def _unmet(tags: Iterable[Any], settings: Settings) -> Iterator[str]:
    def value_of(key: str) -> Any:
        return SETTINGS[key].convert(settings[key])

    for tag in tags:
        match tag:
            case ReadBy(key, parts):
                is_own = f"{key}._target_" in settings
                if is_own or not any(chosen in parts for chosen in as_list(settings[key])):
                    yield f"It acts with {key}={' or '.join(parts)}."
            case ReadWhen(needs, holds) if not holds(value_of):
                yield f"It acts with {needs}."
            case ScaledBy(key) if value_of(key) == 0:
                yield f"It acts when {key} is above 0."
            case ReplacedBy(key, unless) if value_of(key) != unless:
                yield f"{key}={settings[key]} takes its place. Set {key}={json.dumps(unless)} for it to act."


def check_interpolations(given: Settings) -> None:
    """Refuses `${...}` that multiply each other, which would take for ever to resolve."""
    named = {
        key: re.findall(r"\$\{\s*([\w.-]+)", str(value).replace("[", "."))
        for key, value in given.items()
        if "${" in str(value) and not is_free_text(key, value)
    }

    def targets(key: str, name: str) -> list[str]:
        dots = len(name) - len(name.lstrip("."))
        whole = ".".join([*key.split(".")[:-dots], name[dots:]]) if dots else name
        return [other for other in named if is_under(other, whole) or (is_under(whole, other) and other != key)]

    costs = dict.fromkeys(named, 0)
    for _ in range(min(len(named), MOST_NESTING)):
        costs = {
            key: sum(1 + sum(costs[each] for each in targets(key, name)) for name in names)
            for key, names in named.items()
        }
    if (key := max(costs, key=costs.__getitem__, default=None)) and costs[key] > _MOST_INTERPOLATIONS:
        raise UsageError(f"{key} takes over {_MOST_INTERPOLATIONS:,} interpolations to resolve, which is the limit.")
