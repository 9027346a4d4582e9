"""A wrong default or conversion trains slightly wrong with no error, so each is pinned to its value."""

import re
from pathlib import Path

import pytest

import grpo_cli.importing
from grpo_cli.config.advice import other_trainers, their_settings
from grpo_cli.config.checks import check_training
from grpo_cli.config.keys import SETTINGS


def test_verls_defaults_are_filled_in(verl):
    config = verl().says("differs", "train all weights", "data_source").composed()
    algo, train, rollout = config.algo, config.train, config.rollout
    assert (algo.clip.low, algo.clip.high, algo.clip.dual) == (0.2, 0.2, 3)
    assert (algo.std, algo.reduction, algo.mismatch.cap, algo.kl.beta) == ("sample", "token_mean", None, 0)
    assert (train.lr, train.warmup_steps, train.weight_decay, train.schedule) == (1e-6, 0, 0.01, "constant")
    assert (rollout.prompts, train.updates, train.epochs, rollout.max_new_tokens) == (1024, 4, 30, 512)
    assert (config.data.max_prompt_tokens, config.data.duplicates, config.eval.every) == (512, "keep", 0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "data.train_batch_size=96 A.actor.ppo_mini_batch_size=32 A.actor.ppo_epochs=2 data.shuffle=False",
            {"rollout.prompts": 96, "train.updates": 3, "train.passes": 2, "data.shuffle": False},
        ),
        ("A.model.lora_rank=8", {"model.lora.rank": 8, "model.lora.alpha": 16}),
        ("A.model.lora.rank=8", {"model.lora.rank": 8, "model.lora.alpha": 32}),
        ("A.actor.kl_loss_coef=0.5", {"algo.kl.beta": 0}),
        ("A.actor.use_kl_loss=True", {"algo.kl.beta": 0.001, "algo.kl.estimator": "k3"}),
        ("A.actor.use_kl_loss=True A.actor.kl_loss_type=k3+", {"algo.kl.estimator": "k2"}),
        ("A.actor.clip_ratio=0.1 A.actor.clip_ratio_high=null", {"algo.clip.low": 0.2, "algo.clip.high": 0.1}),
        (
            "algorithm.norm_adv_by_std_in_grpo=False A.actor.loss_agg_mode=seq-mean-token-sum-norm",
            {"algo.advantage": "centred", "algo.std": "absent", "algo.reduction": "constant"},
        ),
        (
            "A.actor.policy_loss.loss_mode=gspo",
            {"algo.objective": "sequence_clipped", "algo.reduction": "sequence_mean", "algo.clip.dual": "absent"},
        ),
        ("A.actor.policy_loss.loss_mode=cispo A.actor.clip_ratio_low=10", {"algo.clip.low": 1}),
        ("A.actor.policy_loss.loss_mode=sapo A.actor.tau_neg=1.2", {"algo.gate.tau_negative": 1.2}),
        (
            "algorithm.adv_estimator=gae algorithm.use_kl_in_reward=True trainer.critic_warmup=10",
            {"algo.gae.lam": 1, "algo.critic.clip": 0.5, "algo.critic.lr": 1e-5, "algo.critic.pretrain_steps": 9}
            | {"algo.whiten": True, "algo.kl.placement": "reward", "algo.kl.beta": 0.001},
        ),
        (
            "A.actor.optim.warmup_style=cosine A.actor.optim.min_lr_ratio=0.1 A.actor.optim.lr_warmup_steps_ratio=0.05",
            {"train.schedule": "cosine", "train.min_lr": 1e-7, "train.warmup_ratio": 0.05},
        ),
        ("A.actor.optim.betas=[0.9,0.95] critic.optim.weight_decay=0.3", {"train.betas": [0.9, 0.95]}),
        ("trainer.test_freq=5", {"eval.temperature": 0, "eval.samples": "absent"}),
        ("trainer.total_training_steps=70", {"train.steps": 70, "train.epochs": "absent"}),
        ("algorithm.rollout_correction.rollout_is=token", {"algo.mismatch.cap": 2}),
        (
            "algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=5 "
            "data.gen_batch_size=2048 trainer.total_epochs=1",
            {"algo.collector": "dynamic", "algo.rounds.max": 10, "train.epochs": 0.5},
        ),
        (
            "reward.custom_reward_function.path=mine.py +reward.custom_reward_function.reward_kwargs.bonus=2",
            {"reward.fn": "mine.py:compute_score", "reward.args.compute_score.bonus": 2},
        ),
        (
            "+data.apply_chat_template_kwargs.enable_thinking=False",
            {"data.chat_template_kwargs.enable_thinking": False},
        ),
        (
            "trainer.test_freq=7 A.rollout.val_kwargs.n=4 A.rollout.val_kwargs.temperature=0.6 "
            "A.rollout.val_kwargs.top_p=0.9",
            {"eval.every": 7, "eval.samples": 4, "eval.temperature": 0.6, "eval.top_p": 0.9},
        ),
    ],
)
def test_verls_settings_are_converted(overrides, expected, verl):
    check_training(verl(overrides).has(expected).composed())


@pytest.mark.parametrize("section", ["reward_model.overlong_buffer", "+reward.reward_kwargs.overlong_buffer_cfg"])
@pytest.mark.parametrize(("data", "factor"), [("sums", 1), ("dapo-math", 0.5)])
def test_the_length_penalty_suits_the_rewards_scale(section, data, factor, verl):
    overrides = f"{section}.enable=True {section}.len=128 {section}.penalty_factor=1.0 data.train_files={data}.parquet"
    verl(overrides).has({"algo.overlong.factor": factor, "algo.overlong.start": 0.75})


def test_nothing_of_theirs_is_dropped_in_silence(verl):
    ours = verl("A.rollout.top_p=0.9 algorithm.new_trick=7 A.actor.kl_loss_coef=0.5 A.ref.fsdp_config.param_offload=1")
    assert [each.partition(". ")[0] for each in ours.result["no_equivalent"]] == [
        "rollout.top_p=0.9",
        "algorithm.new_trick=7.",
    ]
    assert ours.result["without_effect"] == ["actor.kl_loss_coef"]
    assert ours.result["machinery"] == ["ref.fsdp_config.param_offload"]
    assert all(name in ours.result["yaml"] for name in ("top_p", "new_trick", "kl_loss_coef", "param_offload"))


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("algorithm.adv_estimator=remax", "algo.advantage"),
        ("A.actor.optim.lr=fast", "train.lr"),
        ("data.train_batch_size=0", "rollout.prompts"),
        ("A.rollout.n=1", "rollout.group_size"),
    ],
)
def test_what_we_cannot_follow_is_left_to_the_user(override, key, verl):
    verl(override).has({key: "???"}).says("to_give", key, override.partition("=")[0].removeprefix("A."))


def test_trls_defaults_are_filled_in(trl):
    config = trl().says("differs", "number of GPUs", "train all weights").composed()
    algo, train = config.algo, config.train
    assert (algo.std, algo.reduction, algo.mismatch.cap, algo.clip.dual) == ("sample", "token_mean", None, None)
    assert (train.lr, train.warmup_steps, train.schedule, train.epochs, train.updates) == (1e-6, 0, "linear", 3, 1)
    assert (config.rollout.prompts, config.rollout.group_size, config.seed, config.eval.every) == (1, 8, 42, 0)
    assert (config.data.train, config.reward.fn) == ("org/sums@train", ["math"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--num_processes 4 --gradient_accumulation_steps 2", {"rollout.prompts": 8, "train.updates": 1}),
        ("--per_device_train_batch_size 2", {"rollout.prompts": 1}),
        (
            "--steps_per_generation 8 --gradient_accumulation_steps 2 --num_iterations 2 --max_steps 800 "
            "--warmup_steps 80 --save_steps 160",
            {"rollout.prompts": 8, "train.updates": 4, "train.passes": 2}
            | {"train.steps": 100, "train.warmup_steps": 10, "train.save_every": 20},
        ),
        ("--generation_batch_size 64 --num_processes 2", {"rollout.prompts": 8, "train.updates": 4}),
        ("--steps_per_generation 2 --gradient_accumulation_steps 4", {"rollout.prompts": 4, "train.updates": 1}),
        ("--warmup_steps 0.05", {"train.warmup_ratio": 0.05, "train.warmup_steps": "absent"}),
        ("--warmup_steps 20 --lr_scheduler_type constant", {"train.warmup_steps": 0}),
        ("""--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr": 2e-7}'""", {"train.min_lr": 2e-7}),
        ("""--lr_scheduler_kwargs '{"min_lr_rate": "0.1"}'""", {"train.min_lr": 1e-7}),
        ("--adam_beta2 0.99 --adam_epsilon 1e-15", {"train.betas": [0.9, 0.99], "train.eps": 1e-15}),
        ("--loss_type dr_grpo --scale_rewards none", {"algo.reduction": "constant", "algo.advantage": "centred"}),
        ("--loss_type cispo", {"algo.objective": "clipped_weight", "algo.clip.low": 1, "algo.clip.high": 4}),
        (
            "--loss_type grpo --importance_sampling_level sequence --epsilon 3e-4",
            {"algo.objective": "sequence_clipped", "algo.reduction": "sequence_mean", "algo.clip.high": 3e-4},
        ),
        ("--delta 2.5", {"algo.clip.dual": 2.5}),
        ("--beta 0.04", {"algo.kl.beta": 0.04, "algo.kl.estimator": "k2"}),
        ("--beta 0.04 --use_bias_correction_kl false", {"algo.kl.estimator": "k3"}),
        ("--use_vllm", {"algo.mismatch.cap": 3}),
        ("--multi_objective_aggregation normalize_then_sum", {"algo.per_reward": True, "algo.whiten": True}),
        ("--use_peft", {"model.lora.rank": 16, "model.lora.alpha": 32, "model.lora.targets": ["q_proj", "v_proj"]}),
        ("--use_peft --use_rslora --lora_alpha 8", {"model.lora.alpha": 32}),
        ("--eval_strategy steps --eval_steps 25", {"eval.every": 25, "eval.samples": 8, "data.eval": "org/sums@test"}),
    ],
)
def test_trls_settings_are_converted(flags, expected, trl):
    check_training(trl(flags).has(expected).composed())


def test_rloo_has_defaults_of_its_own(trl):
    expected = {"algo.advantage": "leave_one_out", "algo.reduction": "sequence_sum", "algo.kl.beta": 0.05}
    trl(program="trl rloo").has(expected | {"rollout.group_size": 2, "rollout.prompts": 4}).composed()


def test_the_table_promises_only_what_the_importer_does():
    """A name that no converter reads would be reported as having no effect."""
    code = "".join(file.read_text() for file in Path(grpo_cli.importing.__file__).parent.glob("*.py"))
    # The first two are read by a built name. verl's own evaluation goes by the temperature alone.
    elsewhere = "actor.clip_ratio_low", "actor.clip_ratio_high", "rollout.val_kwargs.do_sample"
    for trainer in "trl", "verl":
        for name, setting in their_settings(trainer).items():
            ending = re.sub(r".*\.(lora_)?", "", name)
            assert setting.how != "convert" or re.search(rf'{ending}"', code) or name in elsewhere, name
    assert all(entry["ours"] in SETTINGS for entry in other_trainers()["equivalents"] if entry["how"] == "copy")


OLD_VERL = "A.actor.fsdp_config.grad_offload=False", "data.val_batch_size=64", "+trainer.val_before_train=False"


@pytest.mark.parametrize("sign", OLD_VERL)
def test_an_old_verl_script_gets_the_defaults_of_its_time(sign, verl):
    ours = verl(f"{sign} algorithm.adv_estimator=gae algorithm.kl_ctrl.kl_coef=0.02 A.actor.clip_ratio=0.3")
    ours.has({"algo.kl.beta": 0.02, "algo.kl.placement": "reward", "algo.entropy": 0.001, "algo.clip.dual": "absent"})
    ours.has({"algo.clip.low": 0.3, "algo.clip.high": 0.3}).says("differs", sign.partition("=")[0].removeprefix("A."))
    assert not ours.result["without_effect"]
    check_training(ours.composed())
    in_loss = verl(f"{sign} A.actor.use_kl_loss=True").has({"algo.kl.beta": 0.001, "algo.kl.placement": "loss"})
    assert "as well as" not in in_loss.result["yaml"]


@pytest.mark.parametrize(
    "overrides",
    [
        "A.actor.megatron.grad_offload=True",
        "trainer.val_before_train=False",
        "++trainer.val_before_train=False",
        "data.val_batch_size=64 algorithm.use_kl_in_reward=False",
        "data.val_batch_size=64 A.model.lora_rank=8",
    ],
)
def test_a_recent_verl_script_is_not_taken_for_old(overrides, verl):
    verl(overrides).has({"algo.kl.beta": 0, "algo.entropy": "absent", "algo.clip.dual": 3})


def test_what_only_old_verl_read_is_told_with_its_override(verl):
    ours = verl("A.actor.clip_ratio=0.3 algorithm.kl_ctrl.kl_coef=0.02").has({"algo.clip.low": 0.2, "algo.kl.beta": 0})
    ours.says("differs", "algo.clip.low=0.3 algo.clip.high=0.3", "algo.kl.beta=0.02")
    assert not ours.result["without_effect"]


@pytest.mark.parametrize("flags", ["--max_prompt_length 64", "--max_prompt_length 64 --loss_type grpo"])
def test_an_old_trl_recipe_keeps_its_own_penalty(flags, trl):
    assert "0.04" not in trl(f"{flags} --beta 0.002").has({"algo.kl.estimator": "k3"}).result["yaml"]
    trl(flags).has({"algo.kl.beta": 0}).says("differs", "algo.kl.beta=0.04 algo.kl.estimator=k3")


def test_a_script_reads_the_column_that_trl_reads(imported):
    script = "GRPOTrainer('org/base', [solves], GRPOConfig(%s), rows)"
    imported(script % "", "a.py").has({"data.prompt_column": "prompt"})
    imported(script % "dataset_prompt_column='problem'", "a.py").has({"data.prompt_column": "problem"})


def test_a_reward_that_we_lack_keeps_its_place_and_its_weight(trl):
    ours = trl("--system_prompt Think --reward_funcs format cosine length --reward_weights 1 2 0")
    ours.has({"reward.fn": ["think_format", "rewards.py:cosine"], "reward.weights": [1, 2]})
    ours.says("to_give", "define cosine", "reward.weights too").says("no_equivalent", "length")
    assert ours.composed().reward.completions == "chat"
    ours = trl("--reward_funcs cosine mine.scores.brevity").says("to_give", "reward.completions=chat")
    ours.has({"reward.fn": ["rewards.py:cosine", "mine.scores:brevity"], "reward.completions": "absent"})


def test_a_value_that_cannot_be_printed_is_left_to_the_user(verl):
    ours = verl("A.model.path=$ROOT/base data.train_files=[a.parquet,$ROOT/b]", "WANDB_API_KEY=FILL_ME; ROOT=FILL_ME")
    ours.has({"model.name": "???", "data.train": "???"}).says("to_give", "model.name", "data.train")
