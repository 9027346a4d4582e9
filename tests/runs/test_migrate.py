"""Today's code against what format 1's two releases gave and stored. Each folder's make.py says how that was made."""

import base64
import json
import pickle
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from grpo_cli.config.checks import only_read
from grpo_cli.config.compose import compose, resolved_settings
from grpo_cli.config.keys import DEFAULTS, flatten, nest
from grpo_cli.data import cells
from grpo_cli.runs import history, migrate
from grpo_cli.runs.folder import RunFolder
from grpo_cli.tasks.dialogue import Dialogue
from grpo_cli.training import trainer
from grpo_cli.training.critic import Critic
from support.first_readings import COMMANDS, write_inputs
from support.plain import ALGORITHMS
from support.processes import TESTS
from support.tiny import TURN_END, edit_json, read_jsonl, write_jsonl

RELEASED, EARLY = TESTS / "data/format-1", TESTS / "data/first-release"
CASES, EARLY_CASES = (json.loads((folder / "cases.json").read_text()) for folder in (RELEASED, EARLY))
ADAPTER = "adapter_model.safetensors"


def unpack(archive, folder, **places):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    for file in Path(folder).rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml", ".copy"):
            text = file.read_text()
            for name, place in places.items():
                text = text.replace(f"/{name}", str(place))
            file.write_text(text)
    return Path(folder).absolute()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The runs of commit 5241963, with their model, data and rewards."""
    folder = tmp_path_factory.mktemp("released")
    return unpack(RELEASED / "runs.tar.xz", folder, ROOT=folder)


@pytest.fixture(scope="module")
def early(tmp_path_factory, models, tiny):
    return unpack(EARLY / "runs.tar.xz", tmp_path_factory.mktemp("early"), ROOT=models.root)


@pytest.fixture
def train_as_released(grpo, released, monkeypatch):
    run = Path("run").absolute()

    def train(name, *arguments):
        with monkeypatch.context() as inside:
            inside.chdir(released)
            command = *CASES["shared"], *CASES["runs"][name].split(), *arguments
            return grpo("train", "--config", "tiny.yaml", *command, f"run.dir={run}")

    return train


@pytest.fixture(autouse=True)
def without_the_mends(monkeypatch):
    """Undoes the three that change a run's numbers, to show that nothing else has."""
    separator = Dialogue.separator

    def with_a_second_end(dialogue, problem, observation, last_id):
        return separator(dialogue, problem, observation, last_id if last_id == TURN_END else -1)

    monkeypatch.setattr(Dialogue, "separator", with_a_second_end)
    monkeypatch.setattr(Critic, "_start_at_mean_reward", lambda *_: None)
    monkeypatch.setattr(trainer, "whitened", lambda own, over_tokens, whitened=trainer.whitened: whitened(own, True))


def early_command(name):
    return [*EARLY_CASES["shared"], *EARLY_CASES["runs"][name].split(), "run.dir=run"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_as_released(whole, resumed_from=0):
    """The same tokens. Numbers may differ by another processor's rounding, which AdamW magnifies.

    T-PPO now trains otherwise, so it has the same tokens only until its first update here.
    """
    if "windowed" in Path("run/config.yaml").read_text():
        for step, expected in enumerate(
            json.loads((whole / "samples.json").read_text())[: max(resumed_from, 1) + 1], 1
        ):
            rows = read_jsonl(f"run/samples/step-{step}.jsonl")
            assert [[row["group"], row["completion_ids"]] for row in rows] == [row[:2] for row in expected]
        assert step > resumed_from and len(read_jsonl("run/metrics.jsonl")) == 4
        return
    for step, expected in enumerate(json.loads((whole / "samples.json").read_text()), 1):
        rows = read_jsonl(f"run/samples/step-{step}.jsonl")
        assert [[row["group"], row["completion_ids"]] for row in rows] == [row[:2] for row in expected]
        assert [row["advantage"] for row in rows] == pytest.approx([row[2] for row in expected], abs=1e-4)
    for ours, theirs in zip(read_jsonl("run/metrics.jsonl"), read_jsonl(whole / "metrics.jsonl"), strict=True):
        theirs = {name: value for name, value in theirs.items() if "time" not in name.replace("timed", "")}
        if ours["accuracy"] is None and "no_accuracy" in Path("run/run.json").read_text():
            theirs = {
                name: value for name, value in theirs.items() if not re.search("accuracy|mixed|wrong|no_answer", name)
            }
        theirs.pop("critic/explained_variance", None)  # it was measured against the critic's own targets
        for name, value in theirs.items():
            assert ours[name] == (None if value is None else pytest.approx(value, rel=1e-3, abs=1e-5)), name
    ours, theirs = load_file(f"run/checkpoints/step-4/{ADAPTER}"), load_file(whole / ADAPTER)
    assert ours.keys() == theirs.keys()
    for matrix in ("lora_A", "lora_B"):  # apart, since A's random start would hide a change in B
        found, expected = (torch.cat([t[key].flatten() for key in theirs if matrix in key]) for t in (ours, theirs))
        assert expected.any() and (found - expected).norm() <= 1e-4 * expected.norm()


def test_all_nineteen_released_presets_are_stored():
    assert len(set(ALGORITHMS) & set(CASES["runs"])) == 19


@pytest.mark.parametrize("name", CASES["runs"])
def test_a_run_samples_the_released_tokens_and_reaches_the_same_adapter(name, train_as_released, released):
    train_as_released(name).ok()
    assert_as_released(released / "whole" / name)


@pytest.mark.parametrize("name", CASES["stopped"])
def test_an_unfinished_run_resumes_under_its_command_and_is_written_in_todays_format(name, train_as_released, released):
    shutil.copytree(released / "stopped" / name, "run")
    checkpoint = contents("run/checkpoints/step-2")
    assert "Resuming from step 2" in train_as_released(name).ok().err
    assert_as_released(released / "whole" / name, resumed_from=2)
    info = json.loads(Path("run/run.json").read_text())
    assert (
        info["format_version"] == 2 and "reading" not in info and "overlap" not in Path("run/config.yaml").read_text()
    )
    assert contents("run/checkpoints/step-2") in (checkpoint, {})  # unless it was pruned


@pytest.mark.parametrize("name", CASES["finished"])
def test_a_finished_run_is_left_alone_and_can_be_extended_from_its_config(name, train_as_released, grpo, released):
    shutil.copytree(released / "finished" / name, "run")
    before = contents("run")
    assert "already has 4 steps" in train_as_released(name).ok().err and contents("run") == before
    assert (
        grpo("train", "--config", "run/config.yaml", "run.dir=run", "train.steps=5", "--json").ok().json["steps"] == 5
    )


def test_runs_are_evaluated_reported_and_exported_without_a_change_to_them(grpo, released, early):
    runs = sorted([*released.glob("stopped/*"), *released.glob("finished/*"), *early.glob("stopped/*")])
    before = [contents(run) for run in runs]
    report = grpo("report", *runs, "--json").ok().json
    assert sorted(path for row in report["runs"] for path in row["runs"]) == list(map(str, runs))
    names = "stopped/t_ppo", "stopped/tools", "stopped/env-pool", "stopped/mix", "finished/ppo", "finished/pool"
    for number, run in enumerate(
        [*(released / name for name in names), early / "stopped/dapo", early / "stopped/t_ppo"]
    ):
        evaluated, then = grpo("eval", run, "--json").ok().json, json.loads(max(run.glob("eval/*.json")).read_text())
        for ours, theirs in (
            (evaluated, then),
            *((evaluated["tasks"][name], own) for name, own in then.pop("tasks", {}).items()),
        ):
            assert {name: ours[name] for name in theirs} == theirs
        assert grpo("export", run, "--to", number, "--json").ok().json["logit_change"] > 0
    assert [contents(run) for run in runs] == before


def test_presets_examples_and_the_manuals_configs_resolve_as_they_did(released, monkeypatch):
    monkeypatch.chdir(released)
    for name, value in CASES["environment"].items():
        monkeypatch.setenv(name, value)
    stored = json.loads((released / "resolved.json").read_text())
    for command, then in stored.items():
        file = command.partition("--config ")[2]
        now = resolved_settings(compose(files=[Path(file)]) if file else compose(command.split()))
        assert then.pop("sampler.server.overlap") is False
        then = only_read(migrate.run_settings(then | {"sampler.server.overlap": False}, {}, None))
        if "data=math" in command and "tasks." in command:
            assert now.pop("tasks.2b.max_new_tokens") == 2048
        if now.get("reward.judge_url") == "${oc.env:JUDGE_URL}":
            now["reward.judge_url"] = CASES["environment"]["JUDGE_URL"]
        if (now["eval.samples"], then["eval.samples"]) == (None, 1):  # which is 1 unless a test repeats its problems
            now["eval.samples"] = 1
        if "own-task" in command:
            now["reward.correct"] = "auto"  # the example now names its first reward
        assert {key: value for key, value in now.items() if key in then or value != DEFAULTS.get(key)} == then, command
    assert len(stored) > 80


def test_a_copy_of_a_runs_config_opens_with_its_unread_keys_and_its_overlap(grpo, released):
    def resolved(changes, text=None):
        stored = flatten(yaml.safe_load((released / "finished/grpo/config.yaml").read_text()))
        Path("copy.yaml").write_text(text or yaml.safe_dump(nest(stored | changes)))
        return flatten(grpo("train", "--config", "copy.yaml", "--cfg", "job", "--json").ok().json["config"])

    idle = {"sampler.server.overlap": True, "rollout.max_turns": 2, "reward.credit": "share"}
    assert resolved(idle) == resolved({}) and resolved({})["rollout.staleness"] == 0
    assert resolved(idle | {"sampler.engine": "vllm_server"})["rollout.staleness"] == 1
    assert resolved({}, "sampler: vllm_server\nsampler.server.overlap: true")["rollout.staleness"] == 1
    grpo("train", "sampler=vllm_server", "sampler.server.overlap=true").refused("write rollout.staleness=1")


def test_a_pickle_in_a_stored_checkpoint_is_never_loaded(train_as_released, released):
    class Planted:
        def __reduce__(self):
            return open, (str(Path("ran").absolute()), "w")

    state = Path(shutil.copytree(released / "stopped/env-windows", "run"), "checkpoints/step-2/state")
    planted = f'"state": "{base64.b64encode(pickle.dumps(Planted())).decode()}"'
    text, count = re.subn(r'"state": "[^"]+"', planted, (state / "progress.json").read_text())
    (state / "progress.json").write_text(text)
    (state / "checksums.json").unlink()
    train_as_released("env-windows").ok()
    assert count and not Path("ran").exists()


def test_a_stored_run_resumes_whether_or_not_an_earlier_default_is_typed(train_as_released, released):
    shutil.copytree(released / "stopped/dapo", "run")
    train_as_released("dapo", "reward.require_stop=false", "train.steps=3").ok()
    train_as_released("dapo").refused("reward.require_stop: False -> None")


def test_a_released_run_whose_data_was_edited_is_refused(train_as_released, released):
    shutil.copytree(released / "stopped/dapo", "run")
    Path("more.jsonl").write_text((released / "task.jsonl").read_text() + '{"question": "New", "answer": "1"}\n')
    train_as_released("dapo", f"data.train={Path('more.jsonl').absolute()}").refused("its problems differ")


@pytest.mark.parametrize("name", [name for name in EARLY_CASES["runs"] if name not in CASES["runs"]])
def test_further_mixes_of_settings_give_the_first_releases_tokens(name, train, early):
    train(*early_command(name)).ok()
    assert_as_released(early / "whole" / name)


@pytest.mark.parametrize("name", EARLY_CASES["stopped"])
def test_an_early_run_resumes_under_its_command(name, train, early):
    """One for each collector, two of them with a critic."""
    shutil.copytree(early / "stopped" / name, "run")
    assert "Resuming from step 2" in train(*early_command(name)).ok().err
    assert_as_released(early / "whole" / name, resumed_from=2)


@pytest.fixture
def early_readings(models):
    write_inputs(models["qwen2"])
    return unpack(EARLY / "readings.tar.xz", "stored", ROOT=models.root, INPUTS=Path.cwd())


@pytest.mark.parametrize("name", COMMANDS)
def test_an_early_run_goes_on_from_its_config_under_todays_reading(name, grpo, early_readings):
    run = early_readings / name
    command = "train", "--config", run / "config.yaml", f"run.dir={run}"
    is_reread = name in ("columns", "turns", "answers")
    assert ("reads it otherwise" in grpo("rollout", run).ok().err) == is_reread
    assert grpo(*command, "train.steps=2").ok().err.count("reads it otherwise") == is_reread
    if name in ("thinking", "beside", "critic"):
        found = [[row["prompt_ids"], row["completion_ids"]] for row in read_jsonl(run / "samples/step-2.jsonl")]
        assert found == json.loads(run.with_suffix(".json").read_text())
    again = grpo(*command, "train.steps=3").ok().err
    assert "Resuming from step 2" in again and "reads it otherwise" not in again
    grpo("eval", run).ok()


def test_a_changed_preset_meets_the_refusal_that_names_the_stored_config(train, early_readings):
    ran = train(*COMMANDS["critic"], "run.dir=stored/critic")
    ran.refused("algo.critic.pretrain_steps: 50 -> 3", f"--config {early_readings}/critic/config.yaml")


def rows_in(run, pattern):
    return {row["row"] for file in Path(run).glob(pattern) for row in read_jsonl(file)}


def test_an_early_runs_held_out_rows_stay_out_of_training_and_an_edit_is_still_refused(train, early_readings):
    command, held = (*COMMANDS["columns"], "run.dir=stored/columns"), rows_in("stored/columns", "eval/step-0.jsonl")
    text = Path("columns.jsonl").read_text()
    Path("columns.jsonl").write_text(text.replace('"S"', '"T"'))
    train(*command).refused("its problems differ")
    Path("columns.jsonl").write_text(text)
    for steps in 3, 6:
        train(*command, f"train.steps={steps}").ok()
    assert rows_in("stored/columns", "eval/*.jsonl") == held
    assert rows_in("stored/columns", "samples/*") == set(range(1, 10)) - held


@pytest.mark.parametrize("options", ["algo=t_ppo algo.critic.pretrain_steps=0", "pace=fast rollout.max_new_tokens=20"])
def test_a_later_reading_keeps_a_runs_held_out_rows_and_drops_its_unfinished_groups(options, train, grpo, monkeypatch):
    command = *options.split(), "eval.every=2", "data.holdout=0.4", "run.dir=run"
    train(*command).ok()
    held, prompt = rows_in("run", "eval/*.jsonl"), cells.RowReader._prompt
    [progress] = read_jsonl("run/checkpoints/step-2/state/progress.json")
    unfinished = progress["collector"].get("carried") or progress["collector"]["pool"]["groups"]
    monkeypatch.setattr(cells.RowReader, "_prompt", lambda *given: (prompt(*given)[0] + "!", ()))
    train(*command, "train.steps=4", "data.max_prompt_tokens=99").refused("its problems differ")
    assert "may have trained" not in grpo("eval", "run", "run.dir=evaluated").ok().err
    assert "reads it otherwise" in train(*command, "train.steps=4").ok().err
    train(*command, "train.steps=8").ok()
    assert rows_in("run", "eval/*.jsonl") == held == rows_in("evaluated", "samples.jsonl")
    assert rows_in("run", "samples/*") == set(range(1, 15)) - held
    assert not {each["group"] for each in unfinished} & {row["group"] for row in read_jsonl("run/samples/step-3.jsonl")}


def test_an_early_adapter_keeps_its_router_and_loses_its_vision_tower():
    layers = "layers.0.mlp.gate", "layers.0.self_attn.q_proj", "vision_tower.fc1"
    stored = {f"base_model.model.{layer}.lora_A.weight": torch.zeros(1) for layer in layers}
    save_file(stored, "adapter")
    assert list(migrate.tensors(stored, ["q_proj"])) == list(stored)[:2]
    assert migrate.run_settings({}, {"format_version": 1}, Path("adapter")) == {
        "model.lora.targets": ["gate", "q_proj"]
    }
    assert migrate.run_settings({}, {"format_version": 1, "reading": 2}, Path("adapter")) == {}


def test_a_later_format_is_refused(train, grpo):
    train("run.dir=run").ok()
    edit_json("run/run.json", format_version=3)
    for command in ["eval", "run"], ["report", "run"], ["train", "--config", "run/config.yaml", "run.dir=run"]:
        grpo(*command).refused("has format 3", "Upgrade grpo")


@pytest.mark.parametrize(
    ("means", "named", "is_kept"),
    [
        ({"tagged": 1, "right": 0}, "auto", False),
        ({"think_format": 1, "math": 0}, "auto", False),
        ({"stars": 3}, "auto", False),
        ({"tagged": 1, "right": 1}, "right", True),
        ({"right": 1, "length": -1}, "auto", True),
        ({"math": 1, "tagged": 1}, "auto", True),
    ],
)
def test_a_stored_accuracy_that_was_a_guess_is_void(means, named, is_kept):
    stored = {"accuracy": 1.0, "pass@1": 1.0, "intervals": {"accuracy": [0, 1], "pass@1": [0, 1]}, "rewards": means}
    found = migrate.summary(stored, {}, lambda: {"reward.correct": named}, None)
    assert (found["accuracy"], "pass@1" in found, found["rewards"]) == (1.0 if is_kept else None, is_kept, means)


@pytest.mark.parametrize(("run", "prefix"), [("dapo", ""), ("mix", "tasks/ones/")])
def test_a_stored_training_accuracy_that_was_a_guess_is_void(run, prefix, released):
    folder = RunFolder(Path(shutil.copytree(released / "stopped" / run, "run")))
    rows = read_jsonl(folder.metrics_file)
    assert [row[f"{prefix}accuracy"] for row in history.metrics(folder)] == [row[f"{prefix}accuracy"] for row in rows]
    assert all(row[f"{prefix}accuracy"] is not None for row in rows)
    rows[-1][f"{prefix}rewards/starts_with_one/mean"] = 3
    write_jsonl(folder.metrics_file, rows)
    assert {row[name] for row in history.metrics(folder) for name in ("accuracy", f"{prefix}accuracy")} == {None}
