"""Hydra's own forms. Where stock Hydra can compose the same files, it must give the same values."""

import os
from pathlib import Path

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

from grpo_cli.config import sweep
from grpo_cli.config.compose import compose, resolved_settings
from grpo_cli.config.keys import flatten
from grpo_cli.config.presets import CONF, DEFAULT_PRESETS
from grpo_cli.errors import UsageError
from support.processes import GRPO, run

FILES = {
    "mine/main.yaml": "defaults: [common, {train: slow}, {optional site: here}, _self_]\nseed: 3\ntrain: {steps: 5}",
    "mine/common.yaml": "seed: 1\neval:\n  every: ${train.steps}\n  samples: 2",
    "mine/train/slow.yaml": "lr: 1.0e-6\nsteps: 900",
    "mine/train/quick.yaml": "lr: 1.0e-3",
    "mine/experiment/base.yaml": "# @package _global_\nrollout: {prompts: 16, group_size: 4}\nseed: 8",
    "mine/experiment/wide.yaml": "# @package _global_\n"
    "defaults: [base, {override /algo: dapo}, {override /reward: r1}]\n"
    "algo: {clip: {high: 0.4}}\nrollout: {prompts: 64}",
    "mine/cluster/big.yaml": "# @package _global_\ntrain: {save_every: 7}",
}
MINE = [Path("mine")]


@pytest.fixture(autouse=True)
def files(in_own_folder):
    for name, text in FILES.items():
        write(name, text)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "train=quick",
        "~train",
        "+experiment=wide",
        "+experiment=wide +cluster=big seed=4 seed=5 algo.clip.high=0.5",
        "+experiment=[base] model=smollm2-135m",
        "algo=gspo algo=dapo ++algo.clip={low:0.1} ++algo.kl={beta:0.5,estimator:k2}",
        "~eval.samples ~data.instruction ++train.warmup_steps=2",
        "+data@tasks.sums.data=arithmetic ~data",
    ],
)
def test_we_give_what_stock_hydra_gives(overrides):
    groups = [{group: name} for group, name in DEFAULT_PRESETS.items()]
    root = {"defaults": ["_self_", *groups, "main"], "hydra": {"searchpath": [f"file://{CONF}"]}}
    write("mine/stock.yaml", yaml.safe_dump(root))
    with hydra.initialize_config_dir(str(Path("mine").absolute()), version_base="1.3"):
        stock = flatten(OmegaConf.to_container(hydra.compose("stock", overrides.split()), resolve=True))
    ours = resolved_settings(compose(overrides.split(), config_dirs=MINE, config_name="main"))
    bare = {"defaults": [{"data": None}, {"algo": None}], "algo.name": ours["algo.name"]}
    spelt_out = write("stock.yaml", yaml.safe_dump(bare | stock))
    assert len(stock) > 12 and ours == resolved_settings(compose(files=[spelt_out]))


def test_a_file_includes_those_beside_it_in_any_of_our_forms():
    write("team.yaml", "train.warmup_steps: 1")
    write("a/base.yaml", "defaults: [../team]\nalgo: dapo\ndata: own.csv\nseed: 1\ndata.system_prompt: ${x")
    write("b/base.yaml", "eval: {every: 9}")
    first = write("a/my run.yml", "defaults: [base, _self_]\nseed: 2\nalgo: {clip: {low: 0.1}}")
    config = compose(files=[first, write("b/other.yaml", "defaults: [base]")])
    assert (config.seed, config.algo.collector, config.algo.clip.low, config.eval.every) == (2, "dynamic", 0.1, 9)
    assert (config.data.train, config.data.instruction, config.data.system_prompt) == ("own.csv", None, "${x")
    assert config.train.warmup_steps == 1
    assert compose(files=[write("a/last.yaml", "defaults: [_self_, base]\nseed: 2")]).seed == 1


def test_a_file_takes_groups_and_includes_from_a_config_dir_and_an_override_reaches_them():
    file = write("own.yaml", "defaults: [common, {train: slow}, {experiment: base}]")
    assert compose([], [file], MINE).eval.every == 900
    config = compose(["train=quick", "experiment=wide"], [file], MINE)
    assert (config.train.lr, config.algo.name, config.rollout.prompts) == (1e-3, "dapo", 64)


@pytest.mark.parametrize(
    ("text", "algo"),
    [
        ("defaults: [_self_, {algo: gspo}, {experiment: wide}]", "dapo"),
        ("defaults: [{algo: gspo}, {experiment: wide}, _self_]", "dapo"),
        ("defaults: [_self_, {experiment: wide}, {algo: gspo}]", "gspo"),
        ("defaults: [_self_, {experiment: wide}]\nalgo: gspo", "dapo"),
        ("defaults: [{experiment: wide}, _self_]\nalgo: gspo", "gspo"),
    ],
)
def test_the_last_choice_in_a_defaults_list_is_the_algorithm_that_runs_and_is_named(text, algo):
    write("mine/ordered.yaml", text)
    for config in compose([], [], MINE, config_name="ordered"), compose([], [write("own.yaml", text)], MINE):
        preset = compose([f"algo={algo}"]).algo
        assert (config.algo.name, config.algo.objective, config.algo.collector) == (
            algo,
            preset.objective,
            preset.collector,
        )


def test_own_data_takes_nothing_from_the_preset_of_a_recipe_that_includes_another():
    write("mine/recipe/longer.yaml", "defaults: [quickstart, {data: gsm8k}]")
    assert compose(["recipe=longer"], [], MINE).data.instruction
    data = compose(["recipe=longer", "data.train=own.csv"], [], MINE).data
    assert (data.instruction, data.eval) == (None, None)


def test_a_files_own_choice_discards_none_of_its_keys():
    file = write("own.yaml", "defaults: [_self_, common, {algo: dapo}]\nalgo: {clip: {low: 0.1}}")
    assert compose([], [file], MINE).algo.clip.low == 0.1


def test_an_experiment_stands_between_the_files_and_the_command_line():
    config = compose(["algo=grpo", "+experiment=wide", "recipe=quickstart"], [write("a.yaml", "seed: 2")], MINE)
    assert (config.seed, config.rollout.prompts, config.train.steps, config.algo.clip.high) == (8, 64, 12, 0.2)


def test_a_deleted_key_has_its_default_and_the_last_word_wins():
    assert compose(["algo=dapo", "~algo.clip.high"]).algo.clip.high == 0.2
    assert compose(["recipe=quickstart", "~rollout"]).rollout == compose().rollout
    assert [compose(each.split()).seed for each in ("seed=1 ~seed", "~seed seed=1", "~seed")] == [0, 1, 0]
    assert compose(["data=a.csv", "data.train=b.csv"]).data.train == "b.csv"
    assert compose(["algo.clip.low=0.3", "algo.clip={low:0.1,high:0.5}", "algo.clip.high=0.6"]).algo.clip.low == 0.1
    assert list(compose(["~tasks.b"], [write("a.yaml", "tasks: {a: {data: seeds}, b: {data: seeds}}")]).tasks) == ["a"]


def test_a_rewards_argument_is_replaced_whole():
    file = write("a.yaml", "reward: {fn: 'own.py:f', args: {f: {table: {a: 1}}}}")
    for text in "{b:2}", '{"b": 2}':
        assert compose([f"reward.args.f.table={text}"], [file]).reward.args == {"f": {"table": {"b": 2}}}


def test_sweeps_take_these_forms():
    jobs = sweep.expand(["+experiment=base,wide", "seed=1", "~data.eval", "algo.clip={low:0.1,high:0.3}", "seed=2"])
    assert [job.name for job in jobs] == ["experiment=base", "experiment=wide"]
    assert jobs[1].arguments == ["+experiment=wide", "~data.eval", "algo.clip={low:0.1,high:0.3}", "seed=2"]
    with pytest.raises(UsageError, match="List the options"):
        sweep.expand(["+experiment=glob(*)"])


def test_cfg_job_prints_settings_that_give_the_same_again(grpo):
    command = "-cd", "mine", "-cn", "main", "+experiment=wide", "data=absent.csv", "data.instruction=1e5", "run.dir=x"
    for name in "train", "eval", "rollout":
        printed = grpo(name, *command, "--cfg", "job").ok().out
    assert grpo("train", "--config", write("again.yaml", printed), "--cfg", "job").ok().out == printed
    assert yaml.safe_load(printed) == grpo("train", *command, "--cfg", "job", "--json").json["config"]
    assert yaml.safe_load(printed)["algo"]["clip"]["high"] == 0.4 and not Path("x").exists()
    assert "eval: null" in grpo("eval", "~data.eval", "--cfg", "job").ok().out


def test_cfg_job_keeps_a_text_whole_where_stdout_is_ascii():
    command = *GRPO, "train", "data.instruction=Réponds.", "--cfg", "job"
    printed = run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert yaml.safe_load(printed)["data"]["instruction"] == "Réponds."


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ("+experiment=narrow", "", "experiment/narrow.*\\s+Available options.*\\s+base\\s+headless\\s+idle\\s+wide"),
        ("experiment=wide", "", r"use \+experiment=wide"),
        ("", "defaults: [absent]", "own.yaml.*absent"),
        ("", "defaults: [own]", "circle"),
        ("", "defaults: [{override hydra/launcher: joblib}]", "hydra.. has no effect"),
        ("", "model: {name: '???'}", "Add model.name=VALUE"),
        ("", "seed: ${nothing}", "seed cannot be resolved"),
        ("run.dir=${", "", "run.dir cannot be resolved"),
        ("+experiment=base", "defaults: [{experiment: base}]", "more than once"),
        ("+train=typo", "", "typo.yaml: there is no setting train.stepz"),
        ("+experiment=headless", "", "headless.yaml: .*@package _global_"),
        ("~train.steps=9", "", "Write ~train.steps"),
        ("+experiment=idle", "", "idle.yaml sets rollout.max_turns"),
    ],
)
def test_a_mistake_names_its_file(arguments, text, message):
    write("mine/experiment/headless.yaml", "train: {steps: 1}")
    write("mine/train/typo.yaml", "stepz: 1")
    write("mine/experiment/idle.yaml", "# @package _global_\nrollout: {max_turns: 2}")
    with pytest.raises(UsageError, match=message) as error:
        compose(arguments.split(), [write("own.yaml", text)], MINE)
    assert "_level_" not in str(error.value)
