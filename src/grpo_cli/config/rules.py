"""What the schema cannot say: which settings act, and which combinations make no sense."""

import logging
from collections.abc import Iterator

from pydantic import ValidationError

from grpo_cli.config.keys import FIELDS, PLUGIN_KEYS, Settings, nest
from grpo_cli.config.schema import CLIPPING, Config
from grpo_cli.errors import UsageError, nearest

log = logging.getLogger(__name__)

# A key or section -> the part that reads it.
_READ_BY = {
    "algo.clip": ("algo.objective", CLIPPING),
    "algo.gate": ("algo.objective", ("soft_gate",)),
    "algo.std": ("algo.advantage", ("standardised",)),
    "algo.gae": ("algo.advantage", ("gae",)),
    "algo.critic": ("algo.advantage", ("gae",)),
    "algo.rounds.min_useful": ("algo.collector", ("refill",)),
    "algo.rounds.adaptive": ("algo.collector", ("dynamic",)),
    "algo.rounds.max": ("algo.collector", ("dynamic", "refill", "budget")),
    "algo.budget": ("algo.collector", ("budget",)),
    "algo.window": ("algo.collector", ("windowed",)),
}
# A key -> the weight that turns it on.
_SCALED_BY = {
    "algo.kl.estimator": "algo.kl.beta",
    "algo.kl.placement": "algo.kl.beta",
    "algo.kl.refresh_every": "algo.kl.beta",
    "algo.overlong.start": "algo.overlong.factor",
}
# A key -> the key that replaces it, unless that has one of these values.
_REPLACED_BY = {
    "algo.budget.share": ("algo.budget.tokens", ("none",)),
    "algo.mismatch.cap": ("algo.mismatch.reuse_logprobs", ("false", "0", "no", "off")),
    "algo.kl.estimator": ("algo.kl.placement", ("loss",)),
}


def _missing_reader(key: str, settings: Settings) -> str | None:
    """The part that would read the key, if another was chosen."""
    for prefix, (part, readers) in _READ_BY.items():
        if f"{key}.".startswith(f"{prefix}.") and settings.get(part) not in readers:
            return f"{part}={' or '.join(readers)}"
    return None


def is_ignored(key: str, settings: Settings) -> bool:
    return bool(_missing_reader(key, settings) or _switched_off(key, settings))


def why_ignored(key: str, settings: Settings) -> str | None:
    if reader := _missing_reader(key, settings):
        acting = [other for other in FIELDS if not _missing_reader(other, settings)]
        namesakes = [other for other in acting if other.endswith(key[key.rindex(".") :])]
        return f"It acts with {reader}. {nearest(key, namesakes or acting)}"
    return _switched_off(key, settings)


def _switched_off(key: str, settings: Settings) -> str | None:
    # As text, since the command line's values are not yet converted.
    if key in _SCALED_BY and set(str(settings[_SCALED_BY[key]])) <= set("0."):
        return f"It acts when {_SCALED_BY[key]} is above 0."
    if key in _REPLACED_BY and str(settings[other := _REPLACED_BY[key][0]]).lower() not in _REPLACED_BY[key][1]:
        return f"{other}={settings[other]} takes its place."
    return None


def validate(settings: Settings) -> Config:
    for key, value in settings.items():
        if isinstance(value, bool) and key in FIELDS and "bool" not in str(FIELDS[key].annotation):
            raise UsageError(f"{key}={value}: this is no true-or-false setting. {FIELDS[key].description}")
    try:
        return Config.model_validate(nest(settings))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        key = max((key for key in FIELDS if f"{place}.".startswith(f"{key}.")), key=len, default=place)
        message = f"{key}={problem['input']}: {problem['msg'].replace('Input', 'it')}."
        if problem["type"] == "literal_error":
            choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            message += f" {nearest(str(problem['input']), choices)}"
        if key in PLUGIN_KEYS:
            message += f"\nFor your own, set {key}._target_=file.py:name."
        raise UsageError(message) from None


def check_evaluation(config: Config) -> None:
    settings = config.eval
    if settings.samples > 1 and settings.temperature == 0:
        raise UsageError("Greedy samples are all the same. Set eval.samples=1, or eval.temperature above 0.")
    if config.eval_temperature == 0 and (settings.top_k or settings.top_p < 1):
        raise UsageError("eval.top_p and eval.top_k do nothing in a greedy evaluation. Set eval.temperature too.")


def check_training(config: Config) -> None:
    """Refuses a mix of parts that makes no sense, and warns of one that does less than it seems to."""
    if reason := next(_refusals(config), None):
        raise UsageError(reason)
    algo = config.algo
    off_policy = config.updates > 1 or algo.mismatch.reuse_logprobs
    if algo.clips and not off_policy:
        log.warning("algo.clip cannot act: with train.updates=1 every ratio is 1. Raise train.updates for it to.")
    if algo.pretrain_steps >= config.train.steps:
        log.warning("Only the critic will train: train.steps is within algo.critic.pretrain_steps.")


def _refusals(config: Config) -> Iterator[str]:
    algo, rollout = config.algo, config.rollout
    compares = not algo.has_critic and isinstance(algo.advantage, str)
    if rollout.group_size < 2 and (compares or algo.collector in ("dynamic", "refill")):
        yield "This algorithm compares responses to one prompt. Set rollout.group_size to 2 or more, or use algo=ppo."
    if config.updates > rollout.prompts and algo.collector != "budget":
        yield f"Each update needs a group of its own. Set train.updates to rollout.prompts ({rollout.prompts}) or less."
    if algo.objective == "log_prob" and config.updates > 1:
        yield "algo.objective=log_prob has no ratio to correct for earlier updates. Set train.updates=1."
    if algo.mismatch.reuse_logprobs and algo.objective == "sequence_clipped":
        yield "The sequence clip is narrower than the sampler's noise. Set algo.mismatch.reuse_logprobs=false."
    if algo.mismatch.reuse_logprobs and algo.objective == "log_prob":
        yield "algo.objective=log_prob reads no old log-probs. Set algo.mismatch.reuse_logprobs=false."
    if algo.objective == "sequence_clipped" and algo.has_critic:
        yield "algo.objective=sequence_clipped needs one advantage per response, and gae gives one per token."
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
    if algo.kl.beta and algo.kl.placement == "reward" and (not algo.has_critic or algo.collector == "windowed"):
        yield "A KL term in the reward needs a critic and whole responses. Set algo.kl.placement=loss."
    if algo.nll and config.reward.correct is None:
        yield "algo.nll trains on correct responses, but reward.correct is null. Name a reward, or set algo.nll=0."
    on_server = config.sampler.engine == "vllm_server"
    if config.train.fsdp and not on_server:
        yield "train.fsdp leaves no rank with a whole model to sample from. Add sampler=vllm_server."
    if on_server and config.sampler.server.overlap and not (algo.mismatch.cap or algo.mismatch.reuse_logprobs):
        yield "sampler.server.overlap gives stale samples, which need a correction. Set algo.mismatch.cap=2."
