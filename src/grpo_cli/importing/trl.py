"""Converts TRL's settings where a value does not simply carry over, with what Unsloth and open-r1 add to them."""

import math
import re
from typing import Any

from grpo_cli.config.advice import other_trainers
from grpo_cli.config.keys import MISSING_VALUE
from grpo_cli.importing.source import Source, Unknown, shown
from grpo_cli.importing.translation import Imported, Translation, Undetermined, as_number
from grpo_cli.settings import as_list

_LOSSES = {  # our objective and our reduction
    "grpo": ("clipped", "sequence_mean"),
    "dapo": ("clipped", "token_mean"),
    "bnpo": ("clipped", "token_mean"),
    "dr_grpo": ("clipped", "constant"),
    "luspo": ("clipped", "sequence_sum"),
    "cispo": ("clipped_weight", "token_mean"),
    "sapo": ("soft_gate", "sequence_mean"),
}
_SCHEDULES = {
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
}
_SCALES = {"group": "group", "true": "group", "batch": "batch", "none": "none", "false": "none"}
_CISPO_CAP = 5.0
_REWARDS_FILE = "rewards.py"
_IN_TRL_0_18 = {
    "loss_type": "loss_type is bnpo",
    "beta": "beta is 0.04: for that penalty add algo.kl.beta=0.04 algo.kl.estimator=k3",
}


def from_trl(source: Source) -> Imported:
    _unfold_model_arguments(source.values)
    is_old = "max_prompt_length" in source.values and not {"unsloth", "rloo"} & set(source.layers)
    source.layers += ["old_trl"] if is_old else []
    run = Translation(source)
    if "unsloth" in source.layers:
        _as_unsloth_overrides(run)
    elif is_old and (then := [text for name, text in _IN_TRL_0_18.items() if name not in run.given]):
        run.differs(
            "max_prompt_length shows that the file is for an earlier TRL. The defaults here are TRL 1.21's, but for "
            f"the KL estimator. In 0.18, which open-r1 pins, {', and '.join(then)}."
        )
    for convert in _model, _adapter, _data, _rewards, _sampling:
        convert(run)
    _schedule(run, updates_per_step := _batch(run))
    _evaluation(run, updates_per_step)
    for convert in (_rloo,) if "rloo" in source.layers else (_advantage, _objective, _mismatch):
        convert(run)
    _kl(run, updates_per_step)
    run.logger("report_to")
    return run.finished()


def _unfold_model_arguments(values: dict[str, Any]) -> None:
    """`model_init_kwargs` holds settings that also have names of their own."""
    if isinstance(values.get("model_init_kwargs"), dict):
        for name, value in values.pop("model_init_kwargs").items():
            values.setdefault("model_revision" if name == "revision" else name, value)


def _as_unsloth_overrides(run: Translation) -> None:
    """Unsloth replaces some values, even those that the recipe gives."""
    if run.peek("loss_type") == "dapo":
        run.given |= {"mask_truncated_completions": True, "epsilon_high": 0.28}
    if run.peek("loss_type") == "dr_grpo" and run.peek("scale_rewards") is True:
        run.given["scale_rewards"] = False
    if "warmup_steps" in run.given:
        run.defaults["warmup_ratio"] = 0.0


def _model(run: Translation) -> None:
    if run.peek("model_revision") == "main":  # as by default, and a local copy of the model would refuse it
        del run.given["model_revision"]
        run.result.without_effect.append("model_revision")
    with run.making("model.dtype"):
        dtype = run.peek("dtype") or run.peek("torch_dtype")
        if dtype == "bfloat16" or (dtype == "float32" and run.peek("bf16") is False):
            run.set("model.dtype", run.first("dtype", "torch_dtype"))
        elif dtype not in (None, "auto"):
            run.mention("dtype", "torch_dtype")
            run.differs(f"Their weights are in {shown('', dtype)}. Ours are in bfloat16, on a GPU that has it.")
    with run.making("model.quantization"):
        if run.flag("load_in_4bit"):
            run.set("model.quantization", run.choice("bnb_4bit_quant_type", {"nf4": "nf4"}))
    if run.peek("optim") in ("adamw_torch_fused", "adamw_torch", "adamw_hf"):
        run.result.machinery += ["optim"] if "optim" in run.given else []
        run.mention("optim")
    else:
        run.given["optim"] = run.peek("optim")  # so that it is listed even where it is their default


def _adapter(run: Translation) -> None:
    with run.making("model.lora.rank", "model.lora.alpha", "model.lora.targets"):
        if not run.flag("use_peft"):
            run.all_weights()
            return
        if dropout := run.peek("lora_dropout"):
            run.given["lora_dropout"] = dropout  # so that it is listed even where it is their default
        run.set("model.lora.rank", rank := run.count("lora_r"))
        alpha = run.number("lora_alpha") * (math.sqrt(rank) if run.flag("use_rslora") else 1)
        run.set("model.lora.alpha", round(alpha))
        if alpha % 1:
            run.differs(f"Their scale would need model.lora.alpha={alpha:.2f}, and ours is a whole number.")
        run.set("model.lora.targets", (targets := run.get("lora_target_modules")) or ["q_proj", "v_proj"])
        if not targets:
            run.differs(
                "PEFT picks the adapter's layers by the model's family. These are its choice for Llama and Qwen."
            )


def _data(run: Translation) -> None:
    with run.making("data.train"):
        run.set("data.train", _data_set(run, "train_dataset", "dataset_train_split"))
    run.set("data.duplicates", "keep", "they keep every row")
    limit = run.peek("max_prompt_length")
    if limit and not isinstance(limit, Unknown):
        with run.making("data.max_prompt_tokens"):
            run.set("data.max_prompt_tokens", run.count("max_prompt_length"))
            run.differs("They cut a prompt that is over max_prompt_length, or in TRL 1 keep it whole. We leave it out.")
    else:
        run.mention("max_prompt_length")
        theirs = f"Their max_prompt_length is {shown('', limit)}" if limit else "They keep prompts of any length"
        run.differs(f"{theirs}. We leave out those over data.max_prompt_tokens, and say how many.")
    if not _is_open_r1(run):
        run.differs(
            "If the prompts are plain text and not messages, they use no template: add data.chat_template=false."
        )
    run.template_arguments("chat_template_kwargs")


def _is_open_r1(run: Translation) -> bool:
    """By the settings with which it makes messages of the prompts."""
    return bool({"dataset_prompt_column", "system_prompt"} & run.given.keys())


def _data_set(run: Translation, argument: str, split: str) -> str:
    """A hub's data set as we name it, or the file in which to save one that a script builds."""
    if isinstance(built := run.given.get(argument), Unknown):
        run.mention(argument)
        run.result.to_give.append(
            f"{argument}.jsonl: their code builds the data. Save it there, as with "
            f'{shown("", built)}.to_json("{argument}.jsonl").'
        )
        return f"{argument}.jsonl"
    if argument in run.given:
        return str(run.get(argument))
    name, config = run.get("dataset_name"), run.get("dataset_config")
    return f"{name}{f':{config}' if config else ''}@{run.get(split)}"


def _rewards(run: Translation) -> None:
    with run.making("reward.fn"):
        model = run.get("reward_model_name_or_path")
        theirs = [str(each) for each in ([model] if model else []) + as_list(run.get("reward_funcs") or [])]
        if not theirs and _is_open_r1(run):
            theirs = ["accuracy", "format", "tag_count"]  # open-r1's default
        weights = as_list(run.peek("reward_weights") or [])
        ours = [_reward(run, name, weights[at : at + 1] != [0]) for at, name in enumerate(theirs)]
        if not any(ours):
            raise Undetermined("the file has no reward that we have too. Name yours as file.py:name")
        run.set("reward.fn", [each for each in ours if each])
        if "model" in ours:
            run.set("reward.model", theirs[ours.index("model")])
        if "math" in ours:
            run.set("reward.require_stop", False, "they grade a response that was cut off")
        if own := [name[1:] for name in theirs if name.startswith(":")]:
            run.result.to_give.append(
                f"{_REWARDS_FILE}: copy {', '.join(own)} there unchanged, with what they call. "
                "For an accuracy, name the one that says what is right as reward.correct."
            )
        in_file = [each.partition(":")[2] for each in ours if each and each.startswith(f"{_REWARDS_FILE}:")]
        if lacking := [name for name in in_file if name not in own]:
            if _is_open_r1(run):
                run.set("reward.completions", "chat", "open-r1's rewards read messages")
            run.result.to_give.append(
                f"{_REWARDS_FILE}: define {', '.join(lacking)} there, which we do not have. open-r1's are in its "
                "rewards.py, where get_reward_funcs shows how each is made, and need reward.completions=chat. "
                "If you give reward.fn on the command line instead, give reward.weights too: this file's are discarded."
            )
    with run.making("reward.weights"):
        if (weights := run.get("reward_weights")) and run.result.settings["reward.fn"] != MISSING_VALUE:
            if len(as_list(weights)) != len(ours):
                raise Undetermined(f"reward_weights does not have one weight for each of the {len(ours)} rewards")
            run.set("reward.weights", [weight for weight, each in zip(as_list(weights), ours, strict=True) if each])
        elif weights:
            run.differs(f"Give your rewards their weights, as reward.weights: {shown('', weights)}.")


def _reward(run: Translation, name: str, has_weight: bool) -> str | None:
    """Ours for a recipe's reward. A script's own function comes as `:name`, and an imported one as `module:name`."""
    module, colon, function = name.rpartition(":")
    if (not colon or module.startswith("trl.")) and (ours := other_trainers()["rewards"].get(function)):
        if ":" not in ours:
            run.differs(f"Their reward {function} becomes our `{ours}`, which may judge an unusual response otherwise.")
        return ours
    if colon:
        return f"{module or _REWARDS_FILE}:{function}"
    if "/" in name:
        return "model"
    if re.fullmatch(r"\w+(\.\w+)+", name):  # TRL's command line imports it
        return ":".join(name.rsplit(".", 1))
    if has_weight:  # without it the run would train for something else
        return f"{_REWARDS_FILE}:" + re.sub(r"\W", "_", name)
    run.result.no_equivalent.append(f"The reward {shown('', name)}, whose weight is 0.")
    return None


def _sampling(run: Translation) -> None:
    with run.making("rollout.max_new_tokens"):
        limit, context = run.peek("max_completion_length"), run.peek("max_seq_length")
        if isinstance(limit, Unknown) and isinstance(context, int):
            run.mention("max_completion_length")
            run.set("rollout.max_new_tokens", run.count("max_seq_length"))
            run.differs(
                f"Their length limit is {shown('', limit)}, which only running the file would tell. "
                "rollout.max_new_tokens is its upper bound: take the prompt's length from it."
            )
        else:
            run.set("rollout.max_new_tokens", run.count("max_completion_length"))
    run.truncated_sampling("top_p", "top_k")


def _batch(run: Translation) -> int | None:
    """Sets the batch, and gives how many of their steps, which are updates, make one of ours."""
    with run.making("rollout.prompts", "train.updates"):
        group, accumulated = run.count("num_generations"), run.count("gradient_accumulation_steps")
        per_device, passes = run.count("per_device_train_batch_size"), run.count("num_iterations")
        responses = run.get("generation_batch_size") and run.count("generation_batch_size")
        slices = run.get("steps_per_generation") and run.count("steps_per_generation")
        gpus = run.source.gpus or 1
        if "unsloth" in run.source.layers and not (responses or slices) and per_device * accumulated * gpus % group:
            run.given["per_device_train_batch_size"] = per_device = group
        if not run.source.gpus:
            if not responses:  # the fewest with which TRL would start
                gpus = group // math.gcd(group, per_device * (slices or accumulated))
            run.differs(
                f"Their batch depends on the number of GPUs, which the file does not give. This is for {gpus}. With k "
                f"times as many, {'divide train.updates' if responses else 'multiply rollout.prompts'} by k."
            )
        slices = max(responses // (per_device * gpus), 1) if responses else slices or accumulated
        # An update over several generations is one larger batch, since the policy is the same for all of them.
        prompts, rest = divmod(per_device * gpus * max(slices, accumulated), group)
        if rest:
            raise Undetermined(f"their batch does not hold whole groups of {group}")
        if max(slices, accumulated) % min(slices, accumulated) or (slices < accumulated and passes > 1):
            run.differs("Their updates straddle the batches that they sample, and ours do not.")
        run.set("rollout.prompts", prompts)
        run.updates(updates := math.ceil(slices / accumulated), prompts)
        if updates > 1:
            run.differs("They shuffle a batch's responses over its updates. We keep groups whole.")
        return updates * passes
    return None


def _in_our_steps(run: Translation, name: str, updates_per_step: int | None) -> int:
    """A number of their steps. Below 1 it is a share of the run."""
    steps = run.number(name)
    if updates_per_step is None:
        raise Undetermined(f"{name}={steps} counts updates, and it is not known how many a batch has")
    if 0 < steps < 1:
        steps *= run.count("max_steps")
    return math.ceil(steps / updates_per_step)


def _schedule(run: Translation, updates_per_step: int | None) -> None:
    with run.making("train.steps"):
        if run.number("max_steps", -1) > 0:
            run.set("train.steps", _in_our_steps(run, "max_steps", updates_per_step))
        else:
            run.set("train.epochs", run.number("num_train_epochs"))
    with run.making("train.schedule"):
        run.set("train.schedule", shape := run.choice("lr_scheduler_type", _SCHEDULES))
        arguments = dict(run.mapping("lr_scheduler_kwargs"))
        floor, share = arguments.pop("min_lr", None), arguments.pop("min_lr_rate", None)
        if floor or share:
            run.set("train.min_lr", floor or as_number("min_lr_rate", share) * run.number("learning_rate"))
        if arguments:
            run.result.no_equivalent.append(f"lr_scheduler_kwargs has {shown('', arguments)}.")
        if shape != "constant" and (updates_per_step or 1) > 1:
            run.differs("Their rate changes with each update, and ours with each step.")
    with run.making("train.warmup_steps"):
        if run.peek("lr_scheduler_type") == "constant":  # which ignores a warm-up
            run.warmup(0, 0)
        elif (steps := run.number("warmup_steps", 0)) >= 1:
            run.warmup(_in_our_steps(run, "warmup_steps", updates_per_step), 0)
        else:
            run.warmup(0, steps or run.number("warmup_ratio", 0))
    with run.making("train.betas"):
        if {"adam_beta1", "adam_beta2"} & run.given.keys():
            run.set("train.betas", [run.number("adam_beta1"), run.number("adam_beta2")])
    with run.making("train.save_every"):
        if run.get("save_strategy") != "steps":
            run.differs("We save every train.save_every steps, whatever their save_strategy.")
        elif "save_steps" in run.given:
            run.set("train.save_every", _in_our_steps(run, "save_steps", updates_per_step))


def _evaluation(run: Translation, updates_per_step: int | None) -> None:
    with run.making("eval.every"):
        strategy = run.first("eval_strategy", "evaluation_strategy")
        if strategy in ("no", False, None):  # YAML reads a bare `no` as false
            run.set("eval.every", 0)
            return
        if strategy == "steps":
            name = "eval_steps" if run.peek("eval_steps") else "logging_steps"
            run.set("eval.every", _in_our_steps(run, name, updates_per_step))
        else:
            run.differs("We evaluate every eval.every steps, and they after each epoch.")
        samples = run.count("num_generations_eval" if run.peek("num_generations_eval") else "num_generations")
        run.evaluation_sampling(samples, run.number("temperature"), "top_p", "top_k")
    with run.making("data.eval"):
        run.set("data.eval", _data_set(run, "eval_dataset", "dataset_test_split"))


def _advantage(run: Translation) -> None:
    with run.making("algo.advantage"):
        by_reward = run.choice("multi_objective_aggregation", {"sum_then_normalize": False, "normalize_then_sum": True})
        scale = "group" if by_reward else run.choice("scale_rewards", _SCALES)
        run.set("algo.advantage", "standardised" if scale == "group" else "centred")
        if by_reward:
            run.set("algo.per_reward", True)
        if by_reward or scale == "batch":
            run.set("algo.whiten", True)
        if scale == "batch":
            run.differs("They divide by the deviation of the batch's rewards, and we by that of its advantages.")
        if scale == "group":
            run.set("algo.std", "sample", "as theirs")
            run.differs("They add 1e-4 to a group's deviation, and we 1e-6. That matters only for tiny rewards.")


def _objective(run: Translation) -> None:
    objective = None
    with run.making("algo.objective", "algo.reduction"):
        objective, reduction = run.choice("loss_type", _LOSSES)
        if run.choice("importance_sampling_level", {"token": False, "sequence": True}):
            if objective != "clipped":
                run.differs("Their ratio is one for each response, and that of our objective one for each token.")
            objective = "sequence_clipped" if objective == "clipped" else objective
        run.set("algo.objective", objective)
        if run.peek("loss_type") == "bnpo" and run.peek("per_device_train_batch_size") == 1:
            reduction = "sequence_mean"  # the mean over a micro-batch's tokens is then one response's
        elif run.peek("loss_type") == "bnpo" and (run.peek("gradient_accumulation_steps") != 1 or run.source.gpus):
            run.differs("Their bnpo loss averages the tokens of each micro-batch, and ours those of the whole update.")
        run.set("algo.reduction", reduction)
    if objective == "clipped_weight":
        with run.making("algo.clip.low", "algo.clip.high"):
            run.set("algo.clip.low", 1.0, "their CISPO has no lower bound")
            run.set("algo.clip.high", run.number("epsilon_high", _CISPO_CAP) - 1)
    elif objective != "soft_gate":
        _clip(run)
        with run.making("algo.clip.dual"):
            if run.get("delta") is not None:
                run.set("algo.clip.dual", run.number("delta"))


def _clip(run: Translation) -> None:
    with run.making("algo.clip.low", "algo.clip.high"):
        run.set("algo.clip.low", run.number("epsilon"))
        run.set("algo.clip.high", run.number("epsilon" if run.get("epsilon_high") is None else "epsilon_high"))


def _rloo(run: Translation) -> None:
    with run.making("algo.whiten"):
        for key, value in {"name": "rloo", "advantage": "leave_one_out", "reduction": "sequence_sum"}.items():
            run.set(f"algo.{key}", value, "RLOO")
        run.set("algo.mismatch.cap", None, "RLOO")
        run.set("algo.whiten", run.flag("normalize_advantages"))
    _clip(run)
    if run.result.settings.get("train.updates") != 1 or run.peek("num_iterations") != 1:
        run.differs("They clip the ratio of a whole response, and we each token's.")


def _kl(run: Translation, updates_per_step: int | None) -> None:
    with run.making("algo.kl.beta"):
        run.set("algo.kl.beta", beta := run.number("beta"))
        if not beta:
            return
        if "rloo" in run.source.layers:
            run.set("algo.kl.estimator", "k2", "RLOO")
            run.differs("They take the KL penalty from the reward. Without a critic ours is in the loss.")
        else:  # k3 times the ratio has k2's gradient where the ratio is 1
            run.set("algo.kl.estimator", "k2" if run.flag("use_bias_correction_kl") else "k3")
            if run.peek("use_bias_correction_kl") and updates_per_step != 1:
                run.differs("After a batch's first update they weight the KL penalty by the ratio, and we do not.")
        if run.flag("sync_ref_model"):
            run.set("algo.kl.refresh_every", _in_our_steps(run, "ref_model_sync_steps", updates_per_step))
            if (share := run.number("ref_model_mixup_alpha")) != 1:
                run.differs(f"Their reference moves {share:g} of the way to the policy, and ours all the way.")


def _mismatch(run: Translation) -> None:
    with run.making("algo.mismatch.cap"):
        if not (run.flag("use_vllm") and run.flag("vllm_importance_sampling_correction")):
            run.set("algo.mismatch.cap", None)
            return
        run.set("algo.mismatch.cap", run.first("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"))
        if (mode := run.get("vllm_importance_sampling_mode")) != "token_truncate":
            run.differs(f"They correct the sampler's mismatch by {shown('', mode)}. We cap each token's weight.")
