"""Checks settings: each against its declaration, and then for the combinations that make no sense."""

import itertools
import logging
from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError

from grpo_cli.algorithms.objectives import Clipped, Objective
from grpo_cli.config.keys import PLUGIN_KEYS, setting_of
from grpo_cli.config.root import Config
from grpo_cli.config.schema import GROUP_ADVANTAGES, OBJECTIVES, AlgoSettings, Plugin
from grpo_cli.config.trees import Settings, nest
from grpo_cli.errors import UsageError
from grpo_cli.messages import NO_VALUE, nearest
from grpo_cli.records import LOOP_RUNS

log = logging.getLogger(__name__)

SCHEMA = TypeAdapter(Config)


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
            message += f" {nearest(word, [choice for choice in choices if word.startswith(f'{choice}_')] or choices)}"
        if key in PLUGIN_KEYS:
            message += f"\nFor your own, set {key}._target_=file.py:name."
        raise UsageError(message) from None


def check_evaluation(config: Config) -> None:
    """Refuses sampling settings that would do nothing in an evaluation."""
    settings = config.eval
    if settings.samples > 1 and settings.temperature == 0:
        raise UsageError("Greedy samples are all the same. Set eval.samples=1, or eval.temperature above 0.")
    if config.eval_temperature == 0 and (settings.top_k or settings.top_p < 1):
        raise UsageError("eval.top_p and eval.top_k do nothing in a greedy evaluation. Set eval.temperature too.")


def check_training(config: Config) -> None:
    """Refuses a mix of parts that makes no sense, and warns of one that does less than it seems to."""
    if reason := next(itertools.chain(_refusals(config), _refusals_of_rewards(config)), None):
        raise UsageError(reason)
    algo = config.algo
    off_policy = config.updates > 1 or algo.mismatch.reuse_logprobs
    if issubclass(_objective(algo), Clipped) and not off_policy:
        log.warning("algo.clip cannot act: with train.updates=1 every ratio is 1. Set train.updates to 2 or more.")
    if config.staleness and not config.has_pool and config.sampler.engine != "vllm_server":
        log.warning("rollout.staleness has no effect: algo.collector=windowed keeps the engine full by itself.")
    if (repeats := config.rollout.max_repeats) and LOOP_RUNS[0] * repeats >= config.rollout.max_new_tokens:
        log.warning("rollout.max_repeats cannot act: a loop has at least %d tokens.", LOOP_RUNS[0] * repeats)
    if not config.train.epochs:
        warn_of_too_few_steps(config, config.train.steps)


def warn_of_too_few_steps(config: Config, steps: int) -> None:
    """Warns of each setting that would act only in a longer run."""
    train, waiting = config.train, config.algo.pretrain_steps
    if waiting >= steps:
        log.warning("Only the critic will train: the run ends within algo.critic.pretrain_steps.")
    elif train.schedule != "constant" and steps <= waiting + train.warmup_steps + 1:
        log.warning(
            "train.schedule=%s cannot act: the run ends with its warm-up. Lower train.warmup_steps.", train.schedule
        )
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
    if algo.collector == "windowed" and (algo.window or 0) >= rollout.max_new_tokens:
        yield f"No sequence would outlast its window. Set algo.window below {rollout.max_new_tokens}."
    if algo.rescale and algo.whiten:
        yield "algo.whiten would undo algo.rescale. Turn one of them off."
    if algo.kl.is_in_reward and (not algo.has_critic or algo.collector == "windowed"):
        yield "A KL term in the reward needs a critic and whole responses. Set algo.kl.placement=loss."
    if algo.nll and not any(task.judges_correctness for task in config.trained_tasks.values()):
        yield "algo.nll trains on correct responses, but reward.correct is null. Name a reward, or set algo.nll=0."
    if config.eval.patience and not config.eval.every:
        yield "eval.patience counts evaluations, and eval.every=0 makes none. Set eval.every above 0."
    if config.train.fsdp and config.sampler.engine != "vllm_server":
        yield "train.fsdp leaves no rank with a whole model to sample from. Add sampler=vllm_server."
    if config.staleness and not (algo.mismatch.cap or algo.mismatch.reuse_logprobs):
        cause = "rollout.staleness" if rollout.staleness else "sampler.server.overlap"
        yield f"{cause} gives stale samples, which need a correction. Set algo.mismatch.cap=2."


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
