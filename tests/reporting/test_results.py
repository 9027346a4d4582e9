"""Warnings, the report, dashboards and export."""

import base64
import errno
import json
import os
import re
import shlex
import shutil
import struct
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from grpo_cli.errors import Interrupted
from grpo_cli.records import GAP
from grpo_cli.reporting.dashboards import _has_key
from grpo_cli.reporting.health import Circumstances, symptoms
from grpo_cli.training.trainer import Trainer
from support import processes
from support.hub import accept_uploads
from support.tiny import STOPS, read_jsonl, tokenizer, write_jsonl

HEALTHY = {"reward": 0.5, "reward_std": 0.5, "rewards/math/mean": 0.5, "entropy": 1.0, GAP: 0.02, "accuracy": 0.5}


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({}, None),
        ({"rewards/math/std": 0.0}, "reward.fn"),
        ({"reward": None, "grading/unscored": 8}, "not None"),
        ({"rewards/math/std": 0.0, "accuracy": 1.0, "frac_reward_zero_std": 1.0}, "harder"),
        ({"frac_reward_zero_std": 0.9}, "rollout.group_size"),
        ({"completions/clipped_ratio": 0.7}, "rollout.max_new_tokens"),
        ({"completions/clipped_ratio": 1.0}, None),  # and half are right all the same
        ({"entropy": 0.05}, "algo.entropy"),
        ({GAP: 0.08}, "train.lr"),
    ],
)
def test_each_warning_names_its_setting(change, setting):
    messages = [
        message
        for _, message in symptoms(
            [HEALTHY | {"entropy": None}] * 5 + [HEALTHY] * 5 + [HEALTHY | change] * 5, Circumstances()
        )
    ]
    assert len(messages) == bool(setting) and all(setting in message for message in messages)


def test_a_report_pools_seeds_pairs_problems_and_keeps_text_as_text(train, grpo):
    script = "<script>alert(1)</script>"
    data = write_jsonl("data.jsonl", [{"question": f"{script}{n}", "answer": "1"} for n in range(20)])
    sweep = "-m", "train.lr=1e-6,0.02", "seed=0,1", "train.steps=4", f"data.train={data}", "run.dir=sweep"
    accuracies = [
        train(*sweep, "eval.every=4", "eval.samples=4", "data.holdout=0.5", "--index", n, "--json")
        .ok()
        .json["eval_after"]["accuracy"]
        for n in range(4)
    ]
    slow, fast = "sweep/train.lr=1e-6,seed=", "sweep/train.lr=0.02,seed="
    result = grpo("report", f"{slow}0", f"{slow}1", f"{fast}0", f"{fast}1", "--json").ok().json
    assert result["differing_settings"] == {"train.lr": [1e-6, 0.02]}
    first, second = result["runs"]
    assert (first["label"], len(first["runs"]), second["against_first"]["problems"]) == ("train.lr=1e-06", 2, 10)
    assert second["against_first"]["value"] == pytest.approx((sum(accuracies[2:]) - sum(accuracies[:2])) / 2)
    assert second["against_first"]["low"] > 0
    assert second["seed_spread"] == pytest.approx(abs(accuracies[2] - accuracies[3]) / 2**0.5)
    page = Path(result["report"]).read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "Late, worst" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "against the first" in grpo("report", "sweep").ok().out and Path("sweep/report.html").exists()


def test_a_report_of_a_running_sweep_without_accuracy_uses_one_step(train, grpo):
    options = "reward.correct=null", "eval.every=1"
    train(*options, "run.dir=sweep/a").ok()
    train(*options, "run.dir=sweep/b", "seed=1", "train.micro_batch_tokens=99", "train.steps=2").ok()
    Path("sweep/b/eval/step-2.json").unlink()
    [row] = grpo("report", "sweep", "--to", "sweep/a", "--json").ok().json["runs"]
    assert (row["eval_step"], row["after"]) == (1, None) and None not in row["reward"]
    assert "Evaluation reward" in Path("sweep/a/report.html").read_text()


def test_a_report_of_a_run_in_the_middle_of_a_write(train, grpo):
    train("run.dir=run").ok()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    assert grpo("report", "run", "--json").ok().json["runs"][0]["steps"] == 2
    grpo("report", "nowhere").refused("no training run")


def test_a_long_curve_is_thinned_and_its_band_keeps_a_spike(train, grpo, monkeypatch):
    train("run.dir=run").ok()
    first, bands = read_jsonl("run/metrics.jsonl")[0], []
    write_jsonl("run/metrics.jsonl", [first | {"step": n, "reward": 9.0 * (n == 777)} for n in range(1, 3001)])
    monkeypatch.setattr("matplotlib.axes.Axes.fill_between", lambda _, x, low, high, **__: bands.append(high))
    grpo("report", "run").ok()
    assert len(bands[0]) == 300 and [place for place, high in enumerate(bands[0]) if high == 9] == [77]


def test_fewer_groups_in_the_sample_log_change_nothing_else(train):
    train("run.dir=all").ok()
    train("run.dir=few", "logger.sample_groups=2").ok()
    every, few = (read_jsonl(f"{run}/samples/step-2.jsonl") for run in ("all", "few"))
    assert few == every[: len(few)] and len({row["group"] for row in few}) == 2 < len({row["group"] for row in every})
    rewards = [[row["reward"] for row in read_jsonl(f"{run}/metrics.jsonl")] for run in ("all", "few")]
    assert rewards[0] == rewards[1]


def test_wandb_is_one_run_across_resumes_and_never_asks_to_log_in(train, monkeypatch, wandb_home, dead_url):
    monkeypatch.setenv("WANDB_BASE_URL", dead_url)
    train("logger=wandb", "run.dir=run", "eval.every=2").ok()
    assert "no key" in train("logger=wandb", "logger.wandb.mode=online", "run.dir=run", "train.steps=3").ok().err
    identity = json.loads(Path("run/run.json").read_text())["wandb_id"]
    logs = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{identity}.wandb"}
    stored = b"".join(log.read_bytes() for log in logs)
    assert all(name in stored for name in (b"grad_norm", b"eval/accuracy", b"group_size"))
    assert repr(read_jsonl("run/metrics.jsonl")[2]["grad_norm"]).encode() in stored
    [table] = Path("run/wandb").glob("offline-run-*/files/media/table/*")
    assert len(json.loads(table.read_text())["data"]) == 32


def test_wandb_is_told_of_a_resume_a_stop_and_the_users_name_and_id(train, monkeypatch, wandb_home):
    from wandb.proto.wandb_internal_pb2 import Record

    def records(file):
        """wandb's log is LevelDB's: a header, and then blocks of 32 KiB with the pieces of records."""
        data, place, record = file.read_bytes(), 7, b""
        while place + 7 <= len(data):
            if (left := -place % 32768) and left < 7:
                place += left
                continue
            length, kind = struct.unpack_from("<HB", data, place + 4)
            record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""

    monkeypatch.setenv("WANDB_NAME", "my name")
    monkeypatch.setenv("WANDB_RUN_ID", "my-id")
    prepare = Trainer.prepare

    def stopped_in_step_2(trainer, batch, step, backlog):
        if step == 2:
            raise Interrupted("stopped by SIGUSR1")
        return prepare(trainer, batch, step, backlog)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "prepare", stopped_in_step_2)
        assert train("logger=wandb", "run.dir=run").code == 75
    monkeypatch.delenv("WANDB_NAME")
    time.sleep(1)  # a log's folder is named after the second
    train("logger=wandb", "run.dir=run").ok()
    first, second = (list(records(file)) for file in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")))
    for part, exit_code in (first, 75), (second, 0):
        [run, *_] = (each.run for each in part if each.HasField("run"))
        assert (run.display_name, run.run_id, run.resume) == ("my name", "my-id", True)
        assert [each.exit.exit_code for each in part if each.HasField("exit")] == [exit_code]
        assert any(each.HasField("preempting") for each in part) == bool(exit_code)


def test_wandbs_key_is_found_for_a_server_that_its_settings_file_names(monkeypatch, wandb_home):
    monkeypatch.delenv("WANDB_BASE_URL", raising=False)
    Path(".netrc").write_text(f"machine 127.0.0.1:9 login user password {'k' * 40}")
    Path(".netrc").chmod(0o600)
    assert not _has_key()
    Path("settings").write_text("[default]\nbase_url = http://127.0.0.1:9\n")
    assert _has_key()


def test_a_finished_run_waits_for_wandbs_upload_and_a_failed_one_does_not(train, monkeypatch, wandb_home):
    import wandb

    limits, link, finish = [], threading.Event(), wandb.Run.finish

    def slow_finish(run, exit_code):
        limits.append(run.settings.finish_timeout)
        link.wait(60 if exit_code else 0.3)
        finish(run, exit_code=exit_code)

    monkeypatch.setattr(wandb.Run, "finish", slow_finish)
    monkeypatch.setattr("grpo_cli.system.exiting.EXIT_SECONDS", 0.1)
    assert "wandb sync" not in train("logger=wandb").ok().err and limits[0] >= 600
    monkeypatch.setattr("grpo_cli.training.actor.GAP_LIMIT", -1)
    threads = set(threading.enumerate())
    train("logger=wandb").refused("`wandb sync` uploads the rest", code=1)
    link.set()
    for thread in set(threading.enumerate()) - threads:
        if "call" in thread.name:
            thread.join(60)


def test_a_run_without_matplotlib_ends_well_without_its_report(train, monkeypatch):
    for name in [name for name in sys.modules if name.endswith(("tracking.report", "tracking.charts"))]:
        monkeypatch.delitem(sys.modules, name)
    for name in ["matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert "There is no report" in train("logger.report=true").ok().err


def test_a_wandb_failure_never_stops_training(train, monkeypatch, wandb_home):
    import wandb

    monkeypatch.setattr(wandb.Run, "log", lambda *_: 1 / 0)
    assert train("logger=wandb").ok().err.count("wandb failed") == 1


LOAD_WITH_STOCK_LIBRARIES = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
ids = torch.tensor([json.loads(sys.argv[1])])
for folder in sys.argv[2:]:
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, :-1]
    logprobs = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    print(json.dumps([logprobs, AutoTokenizer.from_pretrained(folder).chat_template, stops]))
"""


def test_an_export_is_the_trained_policy_under_stock_libraries(train, grpo, models):
    train("run.dir=run", "train.steps=3", "train.save_every=1", "train.lr=0.02").ok()
    adapter = grpo("export", "run", "--to", "an adapter", "--checkpoint", "2", "--json").ok().json
    assert (
        shlex.split(adapter["serve"])[-1] == f"policy={Path('an adapter').absolute()}" and adapter["logit_change"] > 0.1
    )
    said = grpo("export", "run", "--to", "merged", "--merge", "--checkpoint", "2").ok().out
    assert "merged --host 127.0.0.1 --dtype float32" in said and "--host 127.0.0.1" in adapter["serve"]
    grpo("export", "run", "--to", "merged").refused("not empty")
    grpo("export", "run", "--to", "merged/README.md/x").refused("cannot be made")
    assert str(models.root) not in Path("merged/README.md").read_text()
    grpo("export", "run", "--to", "half", "--merge", "--dtype", "bfloat16").ok()
    assert "algo=grpo" in Path("merged/README.md").read_text() and not Path("merged/adapter_config.json").exists()

    row = read_jsonl("run/samples/step-3.jsonl")[0]  # sampled by the policy of checkpoint 2
    ids = json.dumps(row["prompt_ids"] + row["completion_ids"])
    output = processes.run(
        [sys.executable, "-c", LOAD_WITH_STOCK_LIBRARIES, ids, "an adapter", "merged", models["qwen2"]]
    )
    *exports, base = map(json.loads, output.stdout.splitlines())
    tail = -len(row["logprobs"])
    for logprobs, template, stops in exports:
        assert logprobs[tail:] == pytest.approx(row["logprobs"], abs=1e-4)
        assert (template, stops) == (tokenizer().chat_template, STOPS)
    assert not torch.allclose(torch.tensor(base[0][tail:]), torch.tensor(row["logprobs"]), atol=0.01)


def test_an_export_that_loads_differently_is_not_written(train, grpo, monkeypatch):
    from peft import LoraModel

    train("run.dir=run", "train.lr=0.02").ok()
    monkeypatch.setattr(LoraModel, "merge_and_unload", LoraModel.unload)
    grpo("export", "run", "--to", "merged", "--merge").refused("differs from the policy", code=1)
    assert not list(Path("merged").iterdir())


def test_an_export_is_pushed_whole_and_in_private_and_a_failed_push_keeps_it(train, grpo, monkeypatch, dead_url):
    def hub_at(url):
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    train("run.dir=run").ok()
    hub_at(dead_url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", "no-token")
    grpo("export", "run", "--to", "kept", "--push", "me/model").refused("hf auth login")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    grpo("export", "run", "--to", "kept", "--push", "a/b/c").refused("OWNER/NAME")
    grpo("export", "run", "--to", "kept", "--public").refused("Add --push")
    grpo("export", "run", "--to", "kept", "--push", "me/model").refused("grpo push", "kept me/model", code=1)
    assert Path("kept/adapter_model.safetensors").exists()
    ours = "Upload an export of grpo"
    theirs = [{"files": [name], "commits": ["Mine", ours]} for name in ("model.safetensors", "pytorch_model.bin")]
    for refusal, repository in ("is public", {"private": False}), *(("did not push", each) for each in theirs):
        with accept_uploads(**repository) as (url, received):
            hub_at(url)
            grpo("push", "kept", "me/model").refused(refusal, "was not pushed")
        assert len(received) == 1  # the request to make it, and no commit
    with accept_uploads(["model.safetensors", "notes.txt"], commits=["Edit the card", ours], of_files=ours) as (
        url,
        received,
    ):
        hub_at(url)
        result = grpo("export", "run", "--to", "sent", "--push", "me/model", "--json").ok().json
    created, *changes = received
    assert result["pushed_to"] == f"{url}/me/model" and created["visibility"] == "private"
    files = {each["value"]["path"]: each["value"]["content"] for each in changes if each["key"] == "file"}
    files = {name: base64.b64decode(content) for name, content in files.items()}
    assert not any(str(Path.cwd().parent).encode() in content for content in files.values())
    assert files.keys() == set(os.listdir("sent"))
    assert all(content == Path("sent", name).read_bytes() for name, content in files.items() if "config" not in name)
    assert [each["value"]["path"] for each in changes if each["key"] == "deletedFile"] == ["model.safetensors"]


def test_tensorboard_has_each_step_once_across_resumes(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = "eval.every=2", "train.save_every=2", "run.dir=run"
    train(*options).ok()
    train(*options, "logger=tensorboard", "train.steps=4").ok()
    shutil.rmtree("run/checkpoints/step-4")  # as if it was killed before that one
    train(*options, "logger=tensorboard", "train.steps=4").ok()
    events = EventAccumulator("run/tensorboard").Reload()
    expected = [(row["step"], pytest.approx(row["reward"])) for row in read_jsonl("run/metrics.jsonl")]
    assert [(each.step, each.value) for each in events.Scalars("reward")] == expected and len(expected) == 4
    assert [each.step for each in events.Scalars("eval/accuracy")] == [0, 2, 4]


def test_a_report_on_a_read_only_run_names_another_place(train, grpo, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    train("run.dir=run").ok()
    monkeypatch.setattr("grpo_cli.system.files.write_text", read_only)
    grpo("report", "run").refused("Read-only", "--to")
