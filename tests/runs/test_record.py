"""A run knows its base and its own files, names any that is damaged, and deletes nothing that was not its own."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from grpo_cli.cli.app import run as run_command
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files
from grpo_cli.system.files import ScratchFolder, abandoned
from support import hub, processes
from support.processes import GRPO, run_forked
from support.runs import assert_identical
from support.tiny import edit_json, read_jsonl, write_jsonl

OPTIONS = "algo=ppo", "algo.kl.beta=0.1", "algo.kl.refresh_every=5", "eval.every=2", "train.save_every=1"


def nudge(weights):
    tensors = load_file(weights)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 0.01
    save_file(tensors, weights, metadata={"format": "pt"})


def as_an_earlier_release_left_it(run):
    info = json.loads(Path(run, "run.json").read_text())
    Path(run, "run.json").write_text(
        json.dumps({k: info[k] for k in info if k not in ("base_model", "reading", "folder")})
    )
    for file in *Path(run).glob(".*.copy"), *Path(run).rglob("checksums.json"):
        file.unlink()


def test_other_weights_or_another_template_at_the_same_path_are_refused(train, grpo, models):
    shutil.copytree(models["qwen2"], "base")
    command = "model.name=base", "run.dir=run"
    train(*command).ok()
    Path("base/chat_template.jinja").write_text("{{ messages[0].content }}")
    train(*command, "train.steps=3").refused("the chat template of")
    shutil.copy(models["qwen2"] / "chat_template.jinja", "base")
    edit_json("base/generation_config.json", eos_token_id=1)
    train(*command, "train.steps=3").refused("the tokenizer of")
    nudge("base/model.safetensors")
    for dry in [], ["--dry-run"]:
        train(*command, "train.steps=3", *dry).refused("the weights of")
    grpo("eval", "run").refused("trained on another base")
    grpo("export", "run", "--to", "exported").refused("trained on another base", "--base")
    grpo("export", "run", "--to", "exported", "--base", models["qwen2"]).ok()
    shutil.copytree("base", "other")
    assert "trained on another base" in grpo("eval", "run", "model.name=other").ok().err
    assert "Resuming" in train("run.dir=run", "train.steps=3").ok().err  # the same weights under another name


def test_a_run_stays_on_the_hubs_revision_that_it_began_with(tiny, models, tmp_path):
    shutil.copytree(models["qwen2"], "newer")
    nudge("newer/model.safetensors")
    repositories, newer = {"lab/tiny": models["qwen2"]}, "0" * 39 + "2"
    command = [*GRPO, "train", "--config", tiny, "model.name=lab/tiny"]
    with hub.serve_hub(repositories, tmp_path / "cache", later := {}) as environment:
        processes.run([*command, "run.dir=run", "train.steps=1"], env=environment)
        stored = json.loads(Path("run/run.json").read_text())["base_model"]
        assert stored["revision"] == hub.COMMIT and stored["weights"]
        later[newer] = {"lab/tiny": Path("newer")}
        shutil.rmtree("cache")
        processes.run([*command, "run.dir=run"], env=environment)
        assert json.loads(Path("run/run.json").read_text())["base_model"] == stored
        assert [path.name for path in Path("cache").glob("hub/*/snapshots/*")] == [hub.COMMIT]
        asked = [*map(str, command), "run.dir=run", "train.steps=3", "model.revision=main"]
        refused = subprocess.run(asked, env=environment, capture_output=True, text=True)
        assert refused.returncode == 2 and f"model.revision: {hub.COMMIT} -> {newer}" in refused.stderr
    assert json.loads(Path("run/checkpoints/step-2/adapter_config.json").read_text())["revision"] == hub.COMMIT


def test_a_run_that_moved_with_its_model_data_and_reward_goes_on(grpo, train, tiny, models):
    train("run.dir=whole", "train.steps=4").ok()
    shutil.copytree(models["qwen2"], "old/base")
    for name in "task.jsonl", "rewards.py":
        shutil.copy(tiny.with_name(name), "old")

    def paths(root):
        own = (
            "model.name={}/base",
            "data.train={}/task.jsonl",
            "reward.fn={}/rewards.py:starts_with_one",
            "run.dir={}/run",
        )
        return [argument.format(root) for argument in own]

    train(*paths("old")).ok()
    Path("old").rename("new")
    grpo("eval", "new/run").ok()
    grpo("export", "new/run", "--to", "exported").ok()
    described = json.loads(Path("exported/adapter_config.json").read_text())
    assert described["base_model_name_or_path"] == str(Path("new/base").absolute())
    grpo("train", "--config", "new/run/config.yaml", "run.dir=new/run", "train.steps=3").ok()
    Path("new").rename("newer")
    train(*paths("newer"), "train.steps=4").ok()
    for name in "adapter_model.safetensors", "state/optimizer.safetensors":
        assert (
            Path("newer/run/checkpoints/step-4", name).read_bytes()
            == Path("whole/checkpoints/step-4", name).read_bytes()
        )


def test_another_adapter_of_the_same_name_or_an_edited_scale_is_refused(train, grpo):
    train("run.dir=a").ok()
    shutil.copytree("a", "b")
    train("run.dir=run", "model.adapter=a/checkpoints/step-2").ok()
    train("run.dir=run", "model.adapter=b/checkpoints/step-2", "train.steps=3").refused("model.adapter: ")
    edit_json("a/checkpoints/step-2/adapter_config.json", base_model_name_or_path="elsewhere")
    grpo("eval", "a").ok()
    edit_json("a/checkpoints/step-2/adapter_config.json", lora_alpha=8)
    grpo("eval", "a").refused("adapter_config.json is damaged", code=1)
    assert "adapter_config.json was changed" in train("model.adapter=a/checkpoints/step-2", "--dry-run").ok().err


def test_an_evaluation_says_when_the_runs_data_or_last_checkpoint_is_not_what_it_was(train, grpo, tiny):
    shutil.copy(tiny.with_name("task.jsonl"), "task.jsonl")
    train("run.dir=run", "data=task.jsonl", "eval.every=1").ok()
    assert "warning" not in grpo("eval", "run").ok().err
    write_jsonl(
        "task.jsonl", [{"question": row["prompt"], "answer": "1"} for row in read_jsonl("run/samples/step-1.jsonl")]
    )
    shutil.rmtree("run/checkpoints/step-2")
    warnings = grpo("eval", "run").ok().err
    assert "overlap with the training set" in warnings and "step-2 is not there" in warnings


def test_a_key_that_a_stored_config_lacks_cannot_change_unseen(train):
    train("run.dir=run").ok()
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    del stored["rollout"]["temperature"], stored["rollout"]["stop"]
    Path("run/config.yaml").write_text(yaml.safe_dump(stored))
    changed = "rollout.temperature=0.5", "rollout.stop=1"
    train("run.dir=run", "train.steps=3", *changed).refused("rollout.temperature: 1.0 -> 0.5", "rollout.stop: None")
    train("run.dir=run", "train.steps=3").ok()


def test_rules_read_values_after_typing(train):
    train("algo.mismatch.reuse_logprobs=n", "algo.mismatch.cap=3", "--dry-run").ok()
    train("algo.mismatch.reuse_logprobs=y", "algo.mismatch.cap=3", "--dry-run").refused("takes its place")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    """A run of two steps, and the same one after a third."""
    folder = tmp_path_factory.mktemp("runs")
    for name, steps in ("start", 2), ("whole", 3):
        assert (
            run_command(["train", "--config", str(tiny), *OPTIONS, f"run.dir={folder / name}", f"train.steps={steps}"])
            == 0
        )
    return folder


def cut(file, share):
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])


def zeroed(file, share):
    content = file.read_bytes()
    file.write_bytes(content[: int(share * len(content))].ljust(len(content), b"\0"))


def removed(file, share):
    file.unlink()


FILES = ["run.json", ".run.json.copy", "config.yaml", ".config.yaml.copy", "metrics.jsonl", "samples/step-1.jsonl"]
FILES += [
    "trained-on.txt",
    "samples/step-2.jsonl",
    *(f"eval/step-{step}.json{end}" for step in (0, 2) for end in ("", "l")),
]
IN_A_CHECKPOINT = ["adapter_config.json", "adapter_model.safetensors", "state/checksums.json", "state/progress.json"]
IN_A_CHECKPOINT += [f"state/{name}.safetensors" for name in ("optimizer", "critic", "reference")]
FILES += [f"checkpoints/step-{step}/{name}" for step in (1, 2) for name in IN_A_CHECKPOINT]


def test_the_list_of_files_to_damage_is_whole(runs):
    assert {str(path.relative_to(runs / "start")) for path in (runs / "start").rglob("*") if path.is_file()} == {
        *FILES,
        ".lock",
    }


def damaged_in_each_way(names):
    """By default each file is damaged in one of the ways, which take turns."""
    ways = cut, zeroed, removed
    return list(itertools.product(names, ways))


@pytest.mark.parametrize(("name", "damage"), damaged_in_each_way(FILES))
@settings(max_examples=2)
@given(share=st.floats(0, 0.98))
def test_a_run_with_any_one_file_damaged_resumes_exactly_or_names_it(name, damage, share, runs, train):
    run = Path(tempfile.mkdtemp(dir=".")).absolute() / "run"
    shutil.copytree(runs / "start", run)
    if (damage is removed and share) or ("step-1/" in name and share):
        return  # nothing that the other example does not show
    damage(run / name, share)
    ran = train(*OPTIONS, f"run.dir={run}", "train.steps=3")
    assert "Traceback" not in ran.err
    if ran.code:
        ran.refused(str(run / name), "step-1 is whole", code=1)
        return
    for file in IN_A_CHECKPOINT:
        assert (run / "checkpoints/step-3" / file).read_bytes() == (
            runs / "whole/checkpoints/step-3" / file
        ).read_bytes()
    # Rows of verdicts are read, and so found damaged, when the result is shown.
    if str(run / name) not in ran.err:
        assert_identical(runs / "whole", run, 3)


@pytest.mark.parametrize(
    ("name", "damage"),
    damaged_in_each_way(
        ["run.json", "config.yaml", "metrics.jsonl", "samples/step-2.jsonl", "eval/step-2.json", "eval/step-0.jsonl"]
    ),
)
def test_an_older_run_with_a_damaged_file_names_it_and_its_checkpoints_stay_usable(name, damage, runs, grpo, train):
    shutil.copytree(runs / "start", "run")
    as_an_earlier_release_left_it("run")
    damage(Path("run", name), 0.0 if name == "config.yaml" else 0.5)
    exported = grpo("export", "run", "--to", "exported", "--json").ok().json
    assert exported["logit_change"] > 0 and exported["instruction"] is None
    reported, resumed = grpo("report", "run"), train(*OPTIONS, "run.dir=run", "train.steps=3")
    for ran in reported, resumed:
        assert f"run/{name}" in ran.err and "Traceback" not in ran.err
    assert (reported.code, resumed.code) == (2 * (name == "config.yaml"), 2 * (name in ("run.json", "config.yaml")))


def test_a_half_zeroed_checkpoint_is_found_and_the_one_before_is_offered(runs, train, grpo):
    shutil.copytree(runs / "start", "run")
    command = *OPTIONS, "run.dir=run", "train.steps=3"
    zeroed(Path("run/checkpoints/step-2/state/optimizer.safetensors"), 0.5)
    train(*command, "--dry-run").refused("checksum differs", "step-1 is whole", "adapter of step 2 is whole", code=1)
    grpo("eval", "run").ok()
    cut(Path("run/checkpoints/step-2/adapter_model.safetensors"), 0.5)
    grpo("export", "run", "--to", "exported").refused("adapter_model.safetensors", "--checkpoint 1", code=1)
    Path("run/checkpoints/step-2").rename("damaged")
    assert "Resuming from step 1" in train(*command).ok().err
    assert_identical(runs / "whole", "run", 3)
    assert (
        Path("run/set-aside/1/samples/step-2.jsonl").read_bytes() == (runs / "start/samples/step-2.jsonl").read_bytes()
    )


@pytest.mark.parametrize("status", ["finished", "interrupted", "failed", "running"])
def test_a_run_whose_checkpoints_were_moved_away_keeps_its_record(status, runs, train):
    shutil.copytree(runs / "start", "run")
    shutil.rmtree("run/checkpoints")
    edit_json("run/run.json", status=status)
    ran = train("run.dir=run", "train.steps=1")
    assert ran.code == (2 if status in ("finished", "interrupted") else 0)
    kept = Path("run" if ran.code else "run/set-aside/1")
    for name in "metrics.jsonl", "config.yaml", "samples/step-1.jsonl", "samples/step-2.jsonl", "eval/step-2.json":
        assert (kept / name).read_bytes() == (runs / "start" / name).read_bytes()


def test_what_a_user_put_into_a_run_is_never_deleted(train):
    train("run.dir=run", "train.save_every=1").ok()
    own = [
        Path("run", name)
        for name in ("checkpoints/step-1/notes.txt", "adapters/grpo-mine/a", "checkpoints/.step-notes/a")
    ]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert "notes.txt" in train("run.dir=run", "train.steps=3", "train.keep_checkpoints=1").ok().err
    assert all(file.exists() for file in own) and RunFolder(Path("run")).steps_in("checkpoints") == [1, 3]


def test_a_hang_up_saves_and_a_report_that_a_signal_stopped_is_written_by_the_next_call(train, tiny):
    command = ["train", "--config", tiny, "run.dir=run", "logger.report=true", "train.steps=3"]
    assert run_forked(command, "grpo_cli.training.trainer:Trainer.update", 2, number=signal.SIGHUP) == 75
    assert RunFolder(Path("run")).last_step() == 1
    assert run_forked(command, "grpo_cli.reporting.report.write_report", number=signal.SIGTERM) == 75
    assert not Path("run/report.html").exists()
    assert "Loading" not in train(*command[3:]).ok().err and Path("run/report.html").exists()


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_run_goes_on_without_its_stderr(redirection, tiny):
    Path("loud.py").write_text(
        "def r(completions, **_):\n    print('x' * 99999)\n    return [len(c) for c in completions]\n"
    )
    command = [*GRPO, "train", "--config", tiny, "reward.fn=loud.py:r", "run.dir=run", "--json"]
    assert json.loads(processes.run(["sh", "-c", f'"$@" {redirection}', "sh", *command]).stdout)["steps"] == 2
    assert [row["grading/failed"] for row in read_jsonl("run/metrics.jsonl")] == [0, 0]


def test_samples_do_not_repeat_a_large_cell_and_can_still_be_graded(train, grpo):
    Path("own.py").write_text(
        "def r(completions, tests, answer, **_):\n"
        "    return [len(c) + len(t) + len(a) for c, t, a in zip(completions, tests, answer)]\n"
    )
    rows = [{"question": f"Q{n}", "tests": "t" * 500_000, "answer": "a" * (400_000 + n), "id": n} for n in range(4)]
    train(f"data={write_jsonl('large.jsonl', rows)}", "reward=own.py:r", "run.dir=run", "train.steps=1").ok()
    saved = Path("run/samples/step-1.jsonl")
    assert saved.stat().st_size < 100_000 and {row["columns"]["id"] for row in read_jsonl(saved)} == {0, 1, 2, 3}
    grpo("eval", "run", "--completions", saved, "run.dir=again").ok()
    assert [row["reward"] for row in read_jsonl("again/samples.jsonl")] == [row["reward"] for row in read_jsonl(saved)]
    write_jsonl("large.jsonl", [row | {"tests": "u" * 500_000} for row in rows])
    grpo("eval", "run", "--completions", saved).refused("has changed")


@pytest.mark.parametrize(("hook", "nth"), [("grpo_cli.commands.export._logits", 3), ("pathlib:Path.rename", 4)])
def test_an_export_that_was_killed_can_be_repeated(hook, nth, runs, grpo):
    command = ["export", runs / "start", "--to", "exported"]
    assert run_forked(command, hook, nth) == -signal.SIGKILL and os.listdir("exported")
    grpo(*command).ok()
    assert not list(Path("exported").glob(".*"))
    grpo(*command).refused("is not empty")


def test_a_scratch_folder_is_abandoned_only_once_its_owner_is_gone(tmp_path):
    (tmp_path / "grpo-mine").mkdir()
    scratch = ScratchFolder(tmp_path, "grpo-")
    assert abandoned(tmp_path, "grpo-") == []
    scratch._lock.release()
    (scratch.files / "adapter").touch()
    [leftover] = abandoned(tmp_path, "grpo-")
    assert (leftover / "files/adapter").exists() and (tmp_path / "grpo-mine").exists()


@pytest.mark.parametrize("entries", [[], [".owner"], ["files"], [".owner", "files"]])
def test_a_scratch_folder_is_abandoned_wherever_a_kill_cut_its_making_or_removal(tmp_path, entries):
    folder = Path(tempfile.mkdtemp(prefix="grpo-", dir=tmp_path))
    for name in entries:
        (folder / name).mkdir() if name == "files" else (folder / name).touch()
    assert abandoned(tmp_path, "grpo-") == list(tmp_path.iterdir())


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_scratch_folder_that_is_swept_before_its_lock_is_taken_is_made_again(tmp_path, monkeypatch, moment):
    real, held = files.kernel_lock, []

    def swept_first(file):
        monkeypatch.setattr(files, "kernel_lock", real)
        held.append(real(file))
        held[0].acquire() if moment == "during" else shutil.rmtree(*abandoned(tmp_path, "grpo-"))
        return real(file)

    monkeypatch.setattr(files, "kernel_lock", swept_first)
    scratch = ScratchFolder(tmp_path, "grpo-")
    held[0].release()
    for leftover in abandoned(tmp_path, "grpo-"):
        shutil.rmtree(leftover)
    assert list(tmp_path.iterdir()) == [scratch.path] and scratch.files.stat().st_mode & 0o077 == 0


def test_a_scratch_folder_is_made_where_a_lock_fails_in_any_way(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert ScratchFolder(tmp_path, "grpo-").files.is_dir() and abandoned(tmp_path, "grpo-") == []


def test_the_dry_run_refuses_what_train_would(train, grpo, tiny, runs, models):
    shutil.copytree(runs / "start", "unfinished")
    edit_json("unfinished/run.json", status="interrupted")
    Path("file").write_text("")
    server = "sampler=vllm_server", "sampler.server.retries=0"
    refusals = {
        ("run.dir=file/run",): "cannot be written",
        (*OPTIONS, "run.dir=unfinished", "train.steps=1"): "is unfinished at step 2",
        ("algo=ppo", "model.lora.rank=8", f"algo.critic.init={runs}/start/checkpoints/step-2"): "does not fit",
        (*server, "sampler.server.urls=http://127.0.0.1:port"): "is no address",
        (*server, "sampler.server.adapter_dir=file/adapters"): "cannot be written",
    }
    for arguments, message in refusals.items():
        for dry in [], ["--dry-run"]:
            assert "Loading /" not in train(*arguments, *dry).refused(message).err
    train(*server, "train.fsdp=true", "model.fast_path=false", "--nproc", "2", "--dry-run").refused(
        "needs the fast path"
    )
    grpo("rollout", "--config", tiny, "run.dir=unfinished", "--dry-run").refused("holds the results of `grpo train`")
    with RunFolder(Path("unfinished")).locked():
        train(*OPTIONS, "run.dir=unfinished", "--dry-run").refused("Another run is writing")
    shutil.copytree(models["qwen2"], "base")
    cut(Path("base/model.safetensors"), 0.5)
    train("model.name=base", "--dry-run").refused("model.safetensors is cut off")
    train("model.name=base").refused("model.safetensors is cut off")
