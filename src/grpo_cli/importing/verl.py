"""Converts verl's settings where a value does not simply carry over. The reference is its FSDP trainer."""

import math
import re
from typing import Any

from grpo_cli.config.advice import verl_name
from grpo_cli.config.keys import MISSING_VALUE
from grpo_cli.importing.source import MOST_CHARACTERS, Source, Unknown, shown
from grpo_cli.importing.translation import Imported, Translation, Undetermined

_ADVANTAGES = {
    "gae": "gae",
    "grpo": "standardised",
    "grpo_vectorized": "standardised",
    "gdpo": "standardised",
    "rloo": "leave_one_out",
    "rloo_vectorized": "leave_one_out",
    "reinforce_plus_plus_baseline": "centred",
    "gpg": "centred",
}
_OBJECTIVES = {
    "vanilla": "clipped",
    "gspo": "sequence_clipped",
    "cispo": "clipped_weight",
    "sapo": "soft_gate",
    "dppo_tv": "shift_masked",
    "gpg": "log_prob",
}
_REDUCTIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
# With a `+`, verl takes k2's gradient whatever the name.
_ESTIMATORS = {"low_var_kl": "k3", "k3": "k3", "mse": "k2", "k2": "k2"} | {
    f"{name}+": "k2" for name in ("kl", "k1", "low_var_kl", "k3", "mse", "k2")
}
_ROUNDS_FOR_NO_LIMIT = 100
_INTERPOLATION = re.compile(r"\$\{([^${}]*)\}")
# verl gained these with the defaults that it has now, or later. So a file with one is not for the verl before.
_RECENT = re.compile(
    r"use_kl_in_reward|clip_ratio_|loss_agg_mode|norm_adv_by_std|policy_loss|rollout_correction|model\.lora|multi_turn"
)


def from_verl(source: Source) -> Imported:
    source.values = {name: _interpolated(value, source.values) for name, value in source.values.items()}
    if sign := _sign_of_age(source):
        source.layers.append("old_verl")
        source.remarks.append(
            f"{sign} shows that the file is for the verl of early 2025, whose defaults were taken: a KL penalty in the "
            "reward unless use_kl_loss is on, entropy_coeff 0.001, clip_ratio on both sides and no dual clip. "
            "If it is for today's, add algorithm.use_kl_in_reward=False to it and import it again."
        )
    run = Translation(source)
    for convert in (
        *(_adapter, _data, _reward, _batch, _length, _schedule, _evaluation),
        *(_advantage, _objective, _kl, _overlong, _dynamic_sampling, _mismatch),
    ):
        convert(run)
    run.logger("trainer.logger")
    return run.finished()


def _sign_of_age(source: Source) -> str | None:
    """A setting that shows the file to be for the verl that TinyZero and its like were forked from."""
    signs = [name for name in source.values if name.endswith(("fsdp_config.grad_offload", "data.val_batch_size"))]
    signs += [f"+{name}" for name in source.added if name == "trainer.val_before_train"]
    return signs[0] if signs and not any(map(_RECENT.search, source.values.keys() - source.added)) else None


def _interpolated(value: Any, given: dict[str, Any]) -> Any:
    """Fills in verl's own `${key}` where the file gives that key a plain value. A template is only text."""
    if not isinstance(value, str) or "${" not in value or "{%" in value:
        return value
    named = {key: given.get(verl_name(key)) for key in _INTERPOLATION.findall(value)}
    if not named or not all(isinstance(each, str | int | float) and "${" not in str(each) for each in named.values()):
        return Unknown(value)
    if value.count("${") * max(len(str(each)) for each in named.values()) > MOST_CHARACTERS:
        return Unknown(value)
    whole = _INTERPOLATION.fullmatch(value)
    return named[whole[1]] if whole else _INTERPOLATION.sub(lambda found: str(named[found[1]]), value)


def _adapter(run: Translation) -> None:
    with run.making("model.lora.rank", "model.lora.alpha"):
        if run.peek("model.lora_adapter_path"):  # which brings its own shape
            return
        prefix = "model.lora." if run.given.get("model.lora.rank") else "model.lora_"  # Megatron's, or FSDP's
        if not (rank := run.number(f"{prefix}rank", 0)):
            run.all_weights()
            return
        run.set("model.lora.rank", rank)
        run.set("model.lora.alpha", run.number(f"{prefix}alpha"))
        run.set("model.lora.targets", run.get("model.target_modules"))


def _data(run: Translation) -> None:
    with run.making("data.train"):
        run.set("data.train", run.get("data.train_files"))
    with run.making("data.eval"):
        if files := run.get("data.val_files"):
            run.set("data.eval", files)
    run.set("data.duplicates", "keep", "they keep every row")
    with run.making("data.max_prompt_tokens"):
        run.set("data.max_prompt_tokens", run.count("data.max_prompt_length"))
        if not run.flag("data.filter_overlong_prompts") and run.get("data.truncation") != "error":
            run.differs("They cut a prompt that is over data.max_prompt_tokens (data.truncation). We leave it out.")
    run.template_arguments("data.apply_chat_template_kwargs")


def _reward(run: Translation) -> None:
    with run.making("reward.fn"):
        manager = run.first("reward_manager.name", "reward_model.reward_manager")
        if manager not in ("naive", "dapo", "batch", "prime"):
            run.result.no_equivalent.append(f"The reward manager {shown('', manager)}. We call reward.fn directly.")
    with run.making("reward.fn"):
        if path := run.get("custom_reward_function.path"):
            name = run.get("custom_reward_function.name")
            module = str(path).removeprefix("pkg://").replace("/", ".") if str(path).startswith("pkg://") else path
            run.set("reward.fn", f"{str(module).removeprefix('file://')}:{name}")
            for key, value in run.mapping("custom_reward_function.reward_kwargs").items():
                run.set(f"reward.args.{name}.{key}", value)
            if run.peek("reward_model.enable"):
                run.differs("They also serve a reward model (reward_model.*), which your function may ask. We do not.")
        elif run.flag("reward_model.enable"):
            run.set("reward.fn", "model")
            run.set("reward.model", run.first("reward_model.model_path", "reward_model.model.path") or MISSING_VALUE)
        else:
            run.set("reward.fn", "math", "in place of verl's built-in graders")
            run.set("reward.require_stop", False, "they grade a response that was cut off")
            run.differs(
                "verl picks a grader by each row's data_source. Our `math` gives 1 or 0, and accepts more ways to "
                "write an answer. For data that is not maths, or for verl's own grader, set reward.fn=file.py:name."
            )


def _batch(run: Translation) -> None:
    with run.making("rollout.prompts", "train.updates"):
        run.set("rollout.prompts", prompts := run.count("data.train_batch_size"))
        size = run.count("actor.ppo_mini_batch_size")
        run.updates(math.ceil(prompts / size), prompts)
        if prompts % size:
            run.differs(f"Their {prompts} prompts do not divide into updates of {size}. Ours are of even sizes.")
        if prompts > size:
            run.differs("Their updates may split a group, as they balance tokens over GPUs. Ours keep groups whole.")
    with run.making("rollout.max_new_tokens"):
        run.set("rollout.max_new_tokens", _limit(run))
    run.truncated_sampling("rollout.top_p", "rollout.top_k")


def _limit(run: Translation) -> int:
    return run.count("rollout.response_length" if run.peek("rollout.response_length") else "data.max_response_length")


def _sampled_per_trained(run: Translation) -> float:
    """How many times the batch's prompts DAPO samples in each round."""
    if not run.flag("algorithm.filter_groups.enable") or not run.get("data.gen_batch_size"):
        return 1
    return run.count("data.gen_batch_size") / run.count("data.train_batch_size")


def _length(run: Translation) -> None:
    if run.peek("trainer.total_training_steps"):
        with run.making("train.steps"):
            run.set("train.steps", run.count("trainer.total_training_steps"))
            most = shown("", run.get("trainer.total_epochs"))
            run.differs(f"They also stop when trainer.total_epochs={most} is over, if that comes first.")
        return
    with run.making("train.epochs"):
        epochs, sampled = run.number("trainer.total_epochs"), _sampled_per_trained(run)
        run.set("train.epochs", epochs if sampled == 1 else float(f"{epochs / sampled:.6g}"))
        if run.peek("algorithm.filter_groups.enable"):
            run.differs(
                "Their epochs count every prompt sampled, and ours those trained on. train.epochs gives the steps "
                "that they take if one round always fills the batch. With more rounds they end sooner."
            )
        else:
            run.differs("They drop each epoch's last, incomplete batch. We use those prompts too.")


def _schedule(run: Translation) -> None:
    with run.making("train.schedule"):
        names = (f"actor.optim.{name}" for name in ("warmup_style", "lr_decay_style"))
        name = next(filter(run.peek, names), "actor.optim.lr_scheduler_type")
        run.set("train.schedule", shape := run.choice(name, {each: each for each in ("constant", "cosine", "linear")}))
        if shape != "constant" and (share := run.number("actor.optim.min_lr_ratio", 0)):
            run.set("train.min_lr", share * run.number("actor.optim.lr"))
        elif shape != "constant" and (floor := run.number("actor.optim.min_lr", 0)):
            run.set("train.min_lr", floor)
    with run.making("train.warmup_steps"):
        steps = run.number("actor.optim.lr_warmup_steps", 0)
        run.warmup(steps, run.number("actor.optim.lr_warmup_steps_ratio", 0) if steps <= 0 else 0)
    with run.making("train.betas"):
        if "actor.optim.betas" in run.given:
            run.set("train.betas", run.get("actor.optim.betas"))
    with run.making("train.save_every"):
        if (every := run.number("trainer.save_freq")) > 0:
            run.set("train.save_every", every)


def _evaluation(run: Translation) -> None:
    with run.making("eval.every"):
        run.set("eval.every", every := max(run.number("trainer.test_freq"), 0))
        if not every:
            return
        if (limit := run.number("data.val_max_samples")) > 0:
            run.set("eval.limit", limit)
        section = "rollout.val_kwargs"
        samples, temperature = run.count(f"{section}.n"), run.number(f"{section}.temperature")
        run.evaluation_sampling(samples, temperature, f"{section}.top_p", f"{section}.top_k")


def _advantage(run: Translation) -> None:
    with run.making("algo.advantage"):
        advantage, theirs = run.choice("algorithm.adv_estimator", _ADVANTAGES), run.peek("algorithm.adv_estimator")
        if advantage == "standardised" and not run.flag("algorithm.norm_adv_by_std_in_grpo"):
            advantage = "centred"
        run.set("algo.advantage", advantage)
        if advantage != "gae" and run.peek("rollout.n") == 1:
            run.leave_open(["rollout.group_size"], "rollout.n is 1, and we need 2 or more responses to compare")
        if advantage == "standardised":
            run.set("algo.std", "sample", "as theirs")
        if theirs in ("gae", "gdpo", "reinforce_plus_plus_baseline"):
            run.set("algo.whiten", True)
        if theirs in ("gdpo", "reinforce_plus_plus_baseline"):
            run.differs("They whiten advantages over the batch's tokens, and we over its responses.")
        if theirs == "gdpo":
            run.set("algo.per_reward", True)
            run.differs("Their GDPO takes the parts of one reward's result. We need a function in reward.fn for each.")
        if theirs == "gpg":
            run.differs("They scale GPG's advantages up by the share of responses without reward. We do not.")
        if theirs == "gae":
            run.set("algo.name", "ppo")
            # They train the policy from that step on, and count from 1.
            run.set("algo.critic.pretrain_steps", max(run.number("trainer.critic_warmup") - 1, 0))
            run.differs("Their critic is a model of its own. Ours is an adapter on the policy's base.")


def _objective(run: Translation) -> None:
    objective = None
    with run.making("algo.objective"):
        run.set("algo.objective", objective := run.choice("actor.policy_loss.loss_mode", _OBJECTIVES))
    with run.making("algo.reduction"):
        if objective in ("sequence_clipped", "soft_gate"):
            run.set("algo.reduction", "sequence_mean", "fixed by their loss_mode")
        else:
            run.set("algo.reduction", run.choice("actor.loss_agg_mode", _REDUCTIONS))

    def bound(side: str) -> float:
        return run.number("actor.clip_ratio" if run.get(name := f"actor.clip_ratio_{side}") is None else name)

    if objective in ("clipped", "sequence_clipped", "clipped_weight", None):
        with run.making("algo.clip.low", "algo.clip.high"):
            run.set("algo.clip.low", min(bound("low"), 1.0))  # no ratio is below 0
            run.set("algo.clip.high", bound("high"))
            _unused_clip_ratio(run, {"low": "algo.clip.low", "high": "algo.clip.high"})
    if objective == "clipped" and run.peek("actor.clip_ratio_c") is not None:
        with run.making("algo.clip.dual"):
            run.set("algo.clip.dual", run.number("actor.clip_ratio_c"))
    if objective == "shift_masked":
        with run.making("algo.max_shift"):
            run.set("algo.max_shift", bound("high"))
            _unused_clip_ratio(run, {"high": "algo.max_shift"})
            run.differs(
                "Their DPPO caps the ratio at clip_ratio_c, and bounds a fall by clip_ratio_low. Ours has neither."
            )
    if objective == "log_prob" and run.result.settings.get("train.updates") != 1:
        run.set("train.updates", 1, "all that algo.objective=log_prob allows")
        run.differs("They take several updates a batch with a loss that has no ratio. We take one.")


def _unused_clip_ratio(run: Translation, sides: dict[str, str]) -> None:
    unset = [key for side, key in sides.items() if f"actor.clip_ratio_{side}" not in run.given]
    if not (unset and "actor.clip_ratio" in run.given) or "old_verl" in run.source.layers:
        return
    if (ratio := run.number("actor.clip_ratio")) != run.result.settings[unset[0]]:
        run.differs(
            f"Today's verl ignores actor.clip_ratio={ratio}, as clip_ratio_low and clip_ratio_high have defaults. "
            f"That of early 2025 used it. For that add {' '.join(f'{key}={ratio}' for key in unset)}."
        )


def _kl(run: Translation) -> None:
    with run.making("algo.kl.beta", "algo.kl.estimator"):
        in_loss = run.number("actor.kl_loss_coef") if run.flag("actor.use_kl_loss") else 0
        if "old_verl" in run.source.layers:
            run.defaults["algorithm.use_kl_in_reward"] = not run.flag("actor.use_kl_loss")
        in_reward = run.number("algorithm.kl_ctrl.kl_coef") if run.flag("algorithm.use_kl_in_reward") else 0
        run.set("algo.kl.beta", in_loss or in_reward)
        is_undecided = not (in_reward or run.peek("actor.use_kl_loss") or "algorithm.use_kl_in_reward" in run.given)
        if is_undecided and (coefficient := shown("", run.given.get("algorithm.kl_ctrl.kl_coef") or "")):
            run.mention("algorithm.kl_ctrl.kl_coef")
            run.differs(
                f"Today's verl ignores kl_ctrl.kl_coef={coefficient} without use_kl_in_reward. That of early 2025 "
                f"took that penalty from the reward. For a penalty add algo.kl.beta={coefficient}."
            )
        if in_loss:
            run.set("algo.kl.placement", "loss")
            if in_reward:
                run.differs("They have a KL penalty in the reward as well as in the loss. We keep the loss's.")
            run.set("algo.kl.estimator", run.choice("actor.kl_loss_type", _ESTIMATORS))
        elif in_reward and run.peek("algorithm.adv_estimator") == "gae":
            run.set("algo.kl.placement", "reward")
            if (estimator := run.get("algorithm.kl_penalty")) not in ("kl", "k1"):
                run.differs(f"Their KL in the reward is estimated by {shown('', estimator)}, and ours by k1.")
        elif in_reward:
            run.set("algo.kl.estimator", "k2")
            run.differs("They take the KL penalty from the reward. Without a critic ours is in the loss, unnormalised.")


def _overlong(run: Translation) -> None:
    with run.making("algo.overlong.factor", "algo.overlong.start"):
        if not run.flag("overlong_buffer.enable"):
            return
        factor, limit = run.number("overlong_buffer.penalty_factor"), _limit(run)
        if run.result.settings.get("reward.fn") == "math" and "dapo" in str(run.peek("data.train_files")).lower():
            factor /= 2
            run.differs(
                "verl grades DAPO's data with 1 or -1, and `math` with 1 or 0. So algo.overlong.factor is half of "
                "theirs, which gives the same standardised advantages. With their grader, double it."
            )
        run.set("algo.overlong.factor", factor)
        buffer = run.count("overlong_buffer.len")
        if (end := run.number("reward_kwargs.max_resp_len", limit)) < buffer:
            raise Undetermined(f"overlong_buffer.len is over the length limit of {end}")
        run.set("algo.overlong.start", (end - buffer) / limit)
        if end != limit:
            run.differs(f"Their length penalty is full at {end} tokens (max_resp_len), and ours at {limit}.")


def _dynamic_sampling(run: Translation) -> None:
    with run.making("algo.collector"):
        if not run.flag("algorithm.filter_groups.enable"):
            return
        run.set("algo.collector", "dynamic")
        most = run.number("algorithm.filter_groups.max_num_gen_batches", 0)
        rounds = math.ceil(most * _sampled_per_trained(run)) if most > 0 else _ROUNDS_FOR_NO_LIMIT
        run.set("algo.rounds.max", rounds)
        run.set("algo.rounds.adaptive", False, "their rounds are of one size")
        run.differs(
            f"After algo.rounds.max rounds we train on what there is, where they {'fail' if most > 0 else 'go on'}."
        )
        if (metric := run.get("algorithm.filter_groups.metric")) != "acc":
            run.differs(
                f"They keep groups whose {shown('', metric)} varies, and we those with right and wrong answers."
            )


def _mismatch(run: Translation) -> None:
    section = "algorithm.rollout_correction"
    with run.making("algo.mismatch.cap"):
        if run.flag(f"{section}.bypass_mode"):
            run.set("algo.mismatch.reuse_logprobs", True)
        elif level := run.get(f"{section}.rollout_is"):
            run.set("algo.mismatch.cap", run.number(f"{section}.rollout_is_threshold"))
            if level != "token":
                run.differs(
                    "They correct the sampler's mismatch with a weight for each response, and we for each token."
                )
        else:
            run.set("algo.mismatch.cap", cap if (cap := run.number("actor.tis_imp_ratio_cap", 0)) > 0 else None)
