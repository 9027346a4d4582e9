import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_cli.config import sweep
from grpo_cli.config.advice import other_trainers
from grpo_cli.config.checks import check_training
from grpo_cli.config.compose import compose, resolved_settings, to_yaml
from grpo_cli.config.keys import SETTINGS, nest
from grpo_cli.config.presets import GROUPS, presets
from grpo_cli.errors import UsageError
from support.plain import ALGORITHMS


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def test_every_setting_has_a_description():
    assert [key for key, setting in SETTINGS.items() if not setting.help] == []
    assert set(presets("algo")) == set(ALGORITHMS)


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in GROUPS for name in presets(group)])
def test_every_preset_composes_and_its_saved_config_repeats_it(choice):
    needed = {"algo=distill": ["algo.teacher=some/model"], "reward=env": ["env=calculator"]}
    config = compose([choice, *needed.get(choice, [])])
    check_training(config)
    assert resolved_settings(compose(files=[write("saved.yaml", to_yaml(config))])) == resolved_settings(config)


def test_precedence_does_not_depend_on_the_order_of_arguments():
    first, second = write("a.yaml", "train: {lr: 1e-3, steps: 7}\nseed: 3"), write("b.yaml", "train.steps: 8")
    for arguments in (["seed=5", "recipe=quickstart"], ["recipe=quickstart", "seed=5"]):
        config = compose(arguments, [first, second])
        assert (config.seed, config.train.steps, config.train.lr, config.rollout.max_new_tokens) == (5, 8, 1e-3, 16)
    assert compose(["algo.clip.high=0.5", "algo=dapo"]).algo.clip.high == 0.5


def test_another_reward_leaves_the_recipes_pattern_behind():
    for choice in "reward.fn=[]", "reward=own.py:mine":
        assert compose(["recipe=reverse", choice]).reward.pattern is None
    assert compose(["recipe=reverse", "reward.fn=[regex,length]"]).reward.pattern


@pytest.mark.parametrize("option", ["algo.overlong.factor=1", "reward.fn=[math,length]"])
def test_maxrl_refuses_what_gives_negative_rewards(option):
    with pytest.raises(UsageError, match="no negative rewards"):
        check_training(compose(["algo=maxrl", option]))


def test_a_pace_wins_over_a_stored_config_and_a_key_over_the_pace():
    exact, fast = (write(f"{pace}.yaml", to_yaml(compose([f"pace={pace}"]))) for pace in ("exact", "fast"))
    assert (compose(["pace=fast"], [exact]).rollout.staleness, compose(["pace=exact"], [fast]).rollout.staleness) == (
        1,
        0,
    )
    assert (
        compose([], [fast]).rollout.staleness,
        compose(["rollout.staleness=4", "pace=fast"], [exact]).rollout.staleness,
    ) == (1, 4)


def test_naming_a_group_discards_what_lower_levels_set_under_it(caplog):
    file = write("a.yaml", "defaults: [{algo: dapo}, _self_]\nalgo: {clip: {low: 0.1}}\ntrain: {steps: 3}")
    assert (compose(files=[file]).algo.collector, compose(files=[file]).algo.clip.low) == ("dynamic", 0.1)
    config = compose(["algo=grpo"], [file])
    assert config.algo == compose().algo and config.train.steps == 3
    assert "algo=grpo discards algo.clip.low from a.yaml" in caplog.text


def test_an_algorithm_sets_nothing_else_but_the_default_of_updates():
    def outside(name):
        return {k: v for k, v in resolved_settings(compose([f"algo={name}"])).items() if not k.startswith("algo.")}

    assert outside("vapo") == outside("grpo") == outside("gpg") | {"train.updates": 4}
    assert compose(["rollout.prompts=2"]).updates == 2


def test_users_presets_win_and_can_build_on_ours():
    write("mine/algo/wide.yaml", "defaults: [dapo, _self_]\nclip: {high: 0.4}")
    write("mine/model/qwen-0.5b.yaml", "name: my/mirror")
    write("mine/recipe/night.yaml", "algo: wide\ntrain: {steps: 9}")
    config = compose(["recipe=night"], config_dirs=[Path("mine")])
    assert (config.algo.collector, config.algo.clip.high, config.model.name) == ("dynamic", 0.4, "my/mirror")
    assert compose(files=[write("saved.yaml", to_yaml(config))]).algo == config.algo


def test_shorthands_and_the_empty_data_preset():
    config = compose(["model=org/name", "data=my.csv", "reward=r.py:score"])
    assert (config.model.name, config.data.train, config.reward.fn) == (
        "org/name",
        "my.csv",
        [f"{Path.cwd()}/r.py:score"],
    )
    assert (config.data.eval, config.data.instruction) == (None, None)
    assert compose(["data=gsm8k", "data.train=my.csv"]).data.instruction
    assert compose(["data.eval=my.csv"]).data.train == "openai/gsm8k:main@train"
    assert compose(["reward=r1", "reward.fn=exact"]).reward.weights is None


@pytest.mark.parametrize(
    "text",
    ["Think, then answer.", r"Use \boxed{}", "请逐步推理", "${HOME} and ${", "x#1", "2025_01", "a=b", "[red]x", "true"],
)
def test_typed_text_arrives_intact(text):
    config = compose([f"data.instruction={text}"])
    assert config.data.instruction == text
    assert compose(files=[write("saved.yaml", to_yaml(config))]).data.instruction == text


def test_typed_paths_arrive_intact(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = compose(["data.train=~/x.jsonl", "run.dir=my runs/lr=1,2", "logger=wandb", "logger.wandb.name=2025_01"])
    assert (config.data.train, config.run.dir) == (f"{tmp_path}/x.jsonl", f"{tmp_path}/my runs/lr=1,2")
    assert config.logger.wandb.name == "2025_01"
    assert compose(["reward.fn=[math, length]", "reward.weights=[1,0.5]"]).reward.weights == [1, 0.5]
    assert compose(["run.dir=/x/${seed}", "seed=4"]).run.dir == "/x/4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.step=3", "Did you mean train.steps"),
        ("+train.stepz=3", "Did you mean train.steps"),
        ("reward_fn=math", "Did you mean reward.fn"),
        ("lr=3", "Did you mean train.lr"),
        ("num_generations=3", "rollout.group_size"),
        ("algo=dapoo", "Did you mean dapo"),
        ("model=qwen-0.5", "Did you mean qwen-0.5b"),
        ("algo.collector=dynamc", "Did you mean dynamic"),
        ("train.schedule=cosine_with_restarts", "Did you mean cosine"),
        ("model.quantization=none", "write null"),
        ("eval.patience=None", "write null"),
        ("model.lora.targets=[]", "at least 1 item"),
        ("train.epochs=2 train.steps=3", "Set train.epochs=null"),
        ("train.lr=-1", "train.lr=-1: it should be greater than 0"),
        ("train.lr=nan", "finite"),
        ("train.steps=many", "integer"),
        ("rollout.top_p=0.9", "eval.top_p"),
        ("zzzz=1", "no setting zzzz. A group of your own needs --config-dir"),
        ("~train.stepz", "Did you mean train.steps"),
        ("algo.clip={lo:0.1}", "Did you mean algo.clip.low"),
        ("seed=1,2", "-m"),
        ("reward.fn=math,length", "brackets"),
        ("hydra.run.dir=x", "docs/configuration.md"),
        ("hydra/launcher=joblib", "docs/configuration.md"),
        ("steps", "KEY=VALUE"),
        ("algo.critic.lr=1e-4", "ignores.*algo.advantage=gae.*train.lr"),
        ("algo=gpg algo.clip.high=0.3", "ignores"),
        ("algo=dppo algo.clip.high=0.3", "ignores.*algo.max_shift"),
        ("algo.kl.estimator=k2", "algo.kl.beta"),
        ("algo.objective.cap=2", "_target_"),
        ("rollout.group_size=1", "group_size"),
        ("algo=gpg train.updates=2", "no ratio"),
        ("algo=gspo algo.mismatch.reuse_logprobs=true", "narrower"),
        ("algo.collector=windowed", "needs a critic"),
        ("algo.reduction=budget", "algo.collector=budget"),
        ("algo=ppo algo.objective=sequence_clipped", "per response"),
        ("algo.kl.beta=0.1 algo.kl.placement=reward", "needs a critic"),
        ("train.updates=33", "group of its own"),
        ("algo=c3po algo.budget.tokens=9 algo.budget.share=0.1", "takes its place"),
        ("algo=dapo algo.rescale=true", "keeps none"),
        ("algo=t_ppo algo.window=9999", "below 512"),
        ("train.fsdp=true", "vllm_server"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(arguments, message):
    with pytest.raises(UsageError, match=message):
        check_training(compose(arguments.split()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "twice"),
        ("- a", "mapping"),
        ("a: [", "line"),
        ("trian: {lr: 1}", "train.lr"),
        ("seed: yes", "true-or"),
    ],
)
def test_a_broken_file_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        compose(files=[write("bad.yaml", text)])


def test_an_idle_clip_warns(caplog):
    check_training(compose(["algo=ppo", "rollout.group_size=1"]))
    assert not caplog.text
    check_training(compose(["algo=dapo", "train.updates=1"]))
    assert "cannot act" in caplog.text


@pytest.mark.parametrize(
    ("setting", "idle", "read"),
    [
        ("reward.judge_model=m", "reward=math", "reward=judge"),
        ("reward.credit=share", "reward=math", "reward.fn=[length,code]"),
        ("reward.format=strict", "reward=exact", "reward=r1"),
        ("reward.completions=chat", "reward=math", "reward=own.py:mine"),
        ("rollout.max_turns=3", "", "tools=calculator"),
        ("rollout.tool_timeout=3", "tasks.a.data=seeds", "tasks.a.data=seeds tasks.a.env=calculator"),
        ("sandbox.seconds=3", "tools=calculator", "tools=[calculator,python]"),
        ("sandbox.isolation=none", "reward=math", "reward=reasoning_gym"),
        ("sampler.vllm.sleep=true", "sampler=transformers", "sampler=auto"),
        ("sampler.max_rows=3", "sampler=vllm", "sampler=transformers"),
        ("sampler.server.urls=http://a", "algo=distill algo.teacher=http://b", "sampler=vllm_server"),
        ("sampler.server.retries=3", "algo=distill algo.teacher=a/b", "algo=distill algo.teacher=http://b"),
        ("logger.wandb.project=p", "logger=tensorboard", "logger=wandb"),
        ("data.chat_template_kwargs.x=1", "data.chat_template=false", ""),
        ("data.prompt_column=q", "data.prompt_template={q}", ""),
        ("tasks.a.reward.credit=share", "tasks.b.reward=code", "tasks.a.reward=code"),
        ("reward.credit=share", "tasks.a.reward=exact", "tasks.a.reward=exact tasks.b.reward=code"),
    ],
)
def test_a_setting_that_nothing_reads_is_refused_and_one_that_is_read_is_stored(setting, idle, read):
    key = setting.partition("=")[0]
    file = write(
        "own.yaml",
        "".join("{}: '{}'\n".format(*each.split("=", 1)) for each in (setting, *idle.split())).replace(
            "'false'", "false"
        ),
    )
    for arguments, files in ([setting, *idle.split()], []), ([], [file]):
        with pytest.raises(UsageError, match=f"sets {key}, which this run ignores|{key} would not be read"):
            compose(arguments, files)
    config = compose([setting, *read.split()])
    assert key in resolved_settings(config) and compose(files=[write("saved.yaml", to_yaml(config))]).mix == config.mix


def test_a_file_may_spell_out_an_unread_default_or_set_what_a_later_level_leaves_unread():
    assert compose(files=[write("a.yaml", "rollout: {max_turns: 8}\nreward: {credit: all}")]) == compose()
    assert "rollout.max_turns" not in resolved_settings(compose(["recipe=calculator", "env=null"]))


def test_sweeps_expand_as_in_hydra():
    jobs = sweep.expand(["algo=grpo,dapo", "seed=range(0,2)", "data.instruction=a, b", "reward.fn=[math,length]"])
    assert [job.name for job in jobs] == [f"algo={algo},seed={seed}" for algo in ("grpo", "dapo") for seed in (0, 1)]
    assert jobs[3].arguments == ["algo=dapo", "seed=1", "data.instruction=a, b", "reward.fn=[math,length]"]
    names = [job.name for job in sweep.expand(["model=a/b,a_b"])]
    assert len(set(names)) == 2 and "/" not in names[0]


def test_help_and_mistakes_need_no_torch():
    script = "from grpo_cli.cli.app import run; import sys\n"
    script += "print(run(['--help']), run(['train', 'x=1']), 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.endswith("0 2 False\n") and "reinforce_pp" in output and "quickstart" in output


@pytest.mark.parametrize(
    "arguments", [["train", "x=1"], ["train", "--no-such-option"], ["eval", "--min-accuracy", "50"]]
)
def test_json_is_one_object_on_failure_too(arguments, grpo):
    result = grpo(*arguments, "--json").refused().json
    assert result["status"] == "failed" and result["error"]


def test_the_maths_presets_leave_room_for_their_solutions():
    limits = [compose([f"data={name}"]).rollout.max_new_tokens for name in ("gsm8k", "math", "dapo-math")]
    assert limits == [512, 2048, 4096]
    assert compose(["data=math", "rollout.max_new_tokens=100"]).rollout.max_new_tokens == 100
    assert compose(["data=math", "data.train=my.csv"]).data.eval == "HuggingFaceH4/MATH-500@test"


@pytest.mark.parametrize(
    ("key", "answer"),
    [
        ("beta", "algo.kl.beta"),
        ("train.num_train_epochs", "train.epochs"),
        ("lora_target_modules", "model.lora.targets"),
        ("lr_scheduler_type", "train.schedule"),
        ("epsilon_high", "algo.clip.high"),
        ("actor_rollout_ref.rollout.n", "rollout.group_size"),
        ("actor_rollout_ref.actor.optim.lr", "train.lr"),
        ("critic.optim.lr", "algo.critic.lr"),
        ("data.train_files", "data.train"),
        ("trainer.total_epochs", "train.epochs"),
        ("critic.lr", "algo.critic.lr"),
        ("critic.model.path", "not supported"),
        ("actor_rollout_ref.ref.model.path", "not supported"),
        ("processing_class", "model.name"),
        ("rollout_func", "not supported"),
        ("train.temperature", "rollout.temperature"),
        ("rollout.top_p", "bias the gradient"),
        ("actor.optim.lr", "use train.lr"),
        ("warmup_ratio", "train.warmup_ratio"),
        ("num_iterations", "train.passes"),
        ("lora_rank", "model.lora.rank"),
        ("actor_rollout_ref.actor.clip_ratio_c", "algo.clip.dual"),
        ("critic.optim.weight_decay", "not supported"),
        ("rollout.min_p", "not supported"),
        ("data.truncation", "data.max_prompt_tokens"),
        ("actor_rollout_ref.actor.ulysses_sequence_parallel_size", "not supported"),
    ],
)
def test_a_setting_of_trl_or_verl_is_answered_with_ours_and_not_with_a_look_alike(key, answer):
    Path("theirs.yaml").write_text(json.dumps(nest({key: 1})))
    for arguments, files in ([f"{key}=1"], []), ([], [Path("theirs.yaml")]):
        with pytest.raises(UsageError, match=re.escape(answer)) as error:
            compose(arguments, files)
        assert "Did you mean" not in str(error.value)


def test_all_foreign_keys_are_answered_at_once_and_with_the_way_to_import_them():
    Path("theirs.yaml").write_text("learning_rate: 1e-6\ntrain: {steps: 3}\nmin_p: 0.1")
    with pytest.raises(UsageError) as error:
        compose(["actor_rollout_ref.rollout.n=5", "data.train_files=a", "train.stepz=2"], [Path("theirs.yaml")])
    expected = [
        "theirs.yaml.* learning_rate.* train.lr",
        "theirs.yaml.* min_p.* not supported",
        "command line.*rollout.n.* rollout.group_size",
        "command line.* data.train_files.* data.train",
        "command line.* Did you mean train.steps",
        "grpo import FILE",
    ]
    assert all(re.search(*pair) for pair in zip(expected, str(error.value).splitlines(), strict=True))
    with pytest.raises(UsageError) as error:
        compose(["train.stepz=2"])
    assert "import" not in str(error.value)


def test_every_setting_that_such_an_answer_names_exists():
    named = re.findall(
        r"\b(?:algo|model|data|reward|sampler|rollout|train|eval|logger|run)\.[a-z_.]*[a-z]\b(?!\.)",
        " ".join(entry["ours"] for entry in other_trainers()["equivalents"]),
    )
    assert len(named) > 60 and not set(named) - set(SETTINGS)


@pytest.mark.parametrize("recipe", presets("recipe"))
def test_every_algorithm_runs_on_every_recipe_and_leaves_steps_for_the_policy(recipe):
    for algo in presets("algo"):
        config = compose([f"recipe={recipe}", f"algo={algo}", *(["algo.teacher=a/b"] if algo == "distill" else [])])
        check_training(config)
        assert config.algo.pretrain_steps <= config.train.steps / 2


@pytest.mark.parametrize("recipe", ["reverse", "calculator"])
def test_a_short_recipe_takes_two_updates(recipe):
    assert compose([f"recipe={recipe}", "algo=vapo"]).updates == 2


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("train algo=GRPO", "Did you mean grpo?"),
        ("train mine.yaml", "--config mine.yaml"),
        ("rollout mine.yaml", "--config mine.yaml"),
        ("train old", "grpo train --config old/config.yaml run.dir=old"),
        ("train --steps 3", "train.steps=VALUE"),
        ("train model.adapter=old/checkpoints/step-9", "no such folder. Beside it are: step-2."),
        ("eval old/checkpoints/step-2", "model.adapter=old/checkpoints/step-2"),
        ("eval merged", "model.name=merged"),
        ("export old", "See grpo export --help."),
    ],
)
def test_a_newcomers_mistake_is_answered_with_what_to_write(arguments, advice, grpo):
    for file in "mine.yaml", "old/config.yaml", "old/checkpoints/step-2/adapter_config.json", "merged/config.json":
        write(file, "{}")
    grpo(*arguments.split()).refused(advice)


@pytest.mark.parametrize(
    ("setting", "is_idle"),
    [("reward=math", True), ("reward.fn=[math,length]", True), ("reward.timeout=3", False), ("train.steps=3", False)],
)
def test_a_top_level_key_that_no_task_takes_is_refused(setting, is_idle):
    with pytest.raises(UsageError, match="no task takes it") if is_idle else contextlib.nullcontext():
        compose([*(f"tasks.{name}.{own}" for name in "ab" for own in ("data=arithmetic", "reward=exact")), setting])
