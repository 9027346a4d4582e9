"""`algo=distill` with a teacher in the process. test_vllm_server.py has one on a server."""

import shutil
from pathlib import Path

import pytest
from peft import PeftModel

from support.plain import PlainModel
from support.runs import assert_identical
from support.tiny import peft_adapter, random_model, read_jsonl, variant, words, write_jsonl


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_an_advantage_is_the_teachers_logprob_minus_the_students(kind, train, models):
    teacher, stock = models["qwen3"], PlainModel(models["qwen3"])
    if kind == "adapter":
        teacher = peft_adapter(teacher, "adapter")
        stock.model = PeftModel.from_pretrained(stock.model, teacher).eval()
    train("algo=distill", f"algo.teacher={teacher}", "rollout.temperature=0.8", "train.steps=1", "run.dir=run").ok()
    rows, [metrics], gaps = read_jsonl("run/samples/step-1.jsonl"), read_jsonl("run/metrics.jsonl"), []
    for row in rows:
        judged = stock.logprobs(row["prompt_ids"], row["completion_ids"])[0].tolist()
        own = [theirs - ours for theirs, ours in zip(judged, row["logprobs"], strict=True)]
        assert row["advantage"] == pytest.approx(sum(own) / len(own), abs=1e-4)
        gaps += own
    assert metrics["teacher/kl"] == pytest.approx(-sum(gaps) / len(gaps), abs=1e-4)
    assert metrics["teacher/tokens"] == len(gaps) + sum({row["group"]: len(row["prompt_ids"]) for row in rows}.values())


def test_it_needs_no_reward_no_answer_and_no_group(train, grpo, models):
    data = write_jsonl("prompts.jsonl", [{"question": f"Q{n}"} for n in range(40)])
    options = "algo=distill", f"algo.teacher={models.teacher}", f"data.train={data}", "reward.fn=[]"
    options += "rollout.group_size=1", "rollout.prompts=16", "train.lr=0.02", "eval.every=4", "logger.report=true"
    train(*options, "--dry-run").ok()
    ran = train(*options, "train.steps=8", "pace=fast", "run.dir=run").ok()
    divergences = [row["teacher/kl"] for row in read_jsonl("run/metrics.jsonl")]
    assert "score" not in ran.err and divergences[-1] < 0.5 * divergences[0]
    assert ran.err.count("no reward on") == 3
    for command in ["report", "run"], ["eval", "run"], ["rollout", "run"], ["export", "run", "--to", "out"]:
        grpo(*command).ok()
    assert "KL from the teacher" in Path("run/report.html").read_text()
    grpo("eval", "run", "--min-accuracy", "0.5").refused("--min-accuracy")
    grpo("eval", "run", "--checkpoint", "best").refused("no reward in its evaluations")
    train(f"data.train={data}", "reward.fn=[]").refused("reward.fn is empty")


def test_a_run_resumes_under_the_same_teacher_wherever_it_is_and_under_no_other(train, models):
    teacher = peft_adapter(models["qwen2"], "teacher")
    train("algo=distill", f"algo.teacher={teacher}", "run.dir=whole").ok()
    train("algo=distill", f"algo.teacher={teacher}", "train.steps=1", "run.dir=run").ok()
    train("algo=distill", f"algo.teacher={models['qwen2']}", "run.dir=run").refused("its adapter differs")
    train("algo=distill", f"algo.teacher={models['qwen3']}", "run.dir=run").refused("algo.teacher: the weights")
    train("algo=distill", f"algo.teacher={shutil.move(teacher, 'moved')}", "run.dir=run").ok()
    assert_identical("whole", "run", 2)


def test_a_teacher_that_cannot_teach_is_refused_by_a_dry_run(train, models):
    def refused(teacher, *options):
        return train("algo=distill", f"algo.teacher={teacher}", *options, "--dry-run").refused

    train("algo=distill", "--dry-run").refused("Set algo.teacher")
    train(f"algo.teacher={models.teacher}").refused("algo=grpo ignores", "Use algo=distill")
    refused("typo")("no such folder")
    refused("./nowhere")("algo.teacher=", "no such folder")
    refused("ftp://nowhere")("algo.teacher=ftp://nowhere is no address")
    refused(models.teacher, f"model.name={variant(models['qwen2'], 'own', words(special=['<x>']))}")("'<x>'")
    refused(variant(models["qwen2"], "short", max_position_embeddings=16))("reads 16 tokens at most")
    refused(models.teacher, "algo.overlong.factor=1")("do not read")
    Path("run").mkdir()
    Path("run/run.json").write_text("{}")
    refused("run")("checkpoints/step-N")


def test_the_memory_plan_leaves_room_for_the_teacher(train, models):
    wide = random_model(Path("wide"), "qwen2", intermediate_size=30_000)
    plans = [
        train(*own, "--dry-run", "--card", "a100-80", "--json").ok().json["gpu"]
        for own in ([], ["algo=distill", f"algo.teacher={wide}"])
    ]
    assert plans[0]["free_gib"] - plans[1]["free_gib"] == pytest.approx(2 * 3 * 64 * 30_000 * 2 / 2**30, abs=0.011)
