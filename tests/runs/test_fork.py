"""`grpo train --from`: a resume into a new folder, under other settings."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.plain import PlainModel
from support.processes import run_forked
from support.runs import POOL
from support.tiny import read_jsonl, two_tasks, write_jsonl

METHODS = Path(__file__).parents[2] / "examples/methods"
STEP_2 = "parent/checkpoints/step-2"
KEEP_ALL = "train.save_every=1", "train.keep_checkpoints=9"


@pytest.fixture
def parent(train):
    return lambda *arguments: train("run.dir=parent", "train.steps=4", *KEEP_ALL, *arguments).ok()


@pytest.fixture
def fork(grpo):
    return lambda *arguments, at=STEP_2, to="fork": grpo("train", "--from", at, f"run.dir={to}", *arguments)


def prompts(run, step, task=None):
    rows = read_jsonl(f"{run}/samples/step-{step}.jsonl")
    return list({row["group"]: row["prompt"] for row in rows if task in (None, row["task"])}.values())


def evaluated(run, step):
    return {row["prompt"] for row in read_jsonl(f"{run}/eval/step-{step}.jsonl")}


def contents(run, *patterns):
    paths = (path for pattern in patterns for path in Path(run).glob(pattern) if path.is_file())
    return {str(path.relative_to(run)): path.read_bytes() for path in paths}


def questions(file, numbers):
    return write_jsonl(file, [{"question": f"N{n}", "answer": "1"} for n in numbers])


@pytest.mark.parametrize(
    "arguments",
    [
        ("eval.every=3", "train.schedule=cosine", "train.passes=2"),
        ("algo=dapo", "algo.kl.beta=0.1", "algo.kl.refresh_every=2", *POOL),
        ("algo=t_ppo", "algo.critic.pretrain_steps=1"),
        ("algo=c3po", f"rollout.selector._target_={METHODS}/pass_rate.py:PassRate", *POOL),
    ],
    ids=["cosine", "pool", "t_ppo", "selector"],
)
def test_with_nothing_changed_it_ends_bit_for_bit_as_its_parent(parent, fork, arguments):
    parent(*arguments)
    before = contents("parent", "**/*")
    result = fork("--json").ok().json
    assert (result["steps"], result["new_steps"]) == (4, 2) and contents("parent", "**/*") == before
    compared = "checkpoints/step-4/**/*", "samples/step-[34].*", "eval/step-[034].*"
    assert contents("fork", *compared) == contents("parent", *compared) != {}
    own, parents = (
        [{name: value for name, value in row.items() if "time" not in name} for row in read_jsonl(file)]
        for file in ("fork/metrics.jsonl", "parent/metrics.jsonl")
    )
    assert own == parents[2:]


def test_with_a_new_rate_it_sees_its_parents_next_prompts_and_outlives_it(parent, fork, grpo):
    parent("eval.every=2")
    command = "train.lr=1e-4", "train.steps=3"
    fork(*command).ok()
    [row] = read_jsonl("fork/metrics.jsonl")
    assert (row["step"], row["learning_rate"]) == (3, 1e-4) and evaluated("fork", 3) == evaluated("parent", 0)
    moments = load_file("fork/checkpoints/step-3/state/optimizer.safetensors")
    taken = sum(each["updates/taken"] for each in [*read_jsonl("parent/metrics.jsonl")[:2], row])
    assert {int(value) for name, value in moments.items() if name.endswith("/step")} == {taken}
    expected = [prompts("parent", step) for step in (3, 4)]
    shutil.rmtree("parent")
    ran = fork(*command, "train.steps=4", "--json").ok()  # as a requeued job would
    assert ran.json["new_steps"] == 1 and "lacks" not in ran.err and "eval_before" in ran.json
    assert [prompts("fork", step) for step in (3, 4)] == expected
    assert grpo("eval", "fork", "--json").ok().json["held_out"] is True
    grpo("export", "fork", "--checkpoint=last", "--to", "exported").ok()
    assert "warning" not in grpo("report", "fork").ok().err


@pytest.mark.parametrize("reference", ["base", "first adapter", "refreshed"])
def test_a_kl_term_that_it_adds_is_to_its_parents_reference(train, parent, fork, models, reference):
    if reference == "first adapter":
        train("run.dir=first").ok()
    own = {
        "base": [],
        "first adapter": ["model.adapter=first/checkpoints/step-2"],
        "refreshed": ["algo.kl.beta=0.01", "algo.kl.refresh_every=2"],
    }
    parent(*own[reference])
    changes = "algo.kl.beta=0.1", "algo.kl.refresh_every=0", "train.updates=1"
    fork(*changes, at="parent/checkpoints/step-3").ok()
    file = {"first adapter": "first/checkpoints/step-2", "refreshed": STEP_2}.get(reference)
    plain = PlainModel(models["qwen2"], file and load_file(f"{file}/adapter_model.safetensors"))
    rows = read_jsonl("fork/samples/step-4.jsonl")
    gaps = torch.cat(
        [plain.logprobs(r["prompt_ids"], r["completion_ids"])[0] - torch.tensor(r["logprobs"]) for r in rows]
    )
    assert read_jsonl("fork/metrics.jsonl")[0]["kl"] == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-3)
    if reference == "first adapter":
        shutil.rmtree("first")
        fork(*changes, to="other").refused("The reference is the adapter that the run began with")
        fork("train.steps=5", at="fork").refused("no fork of")
        fork("train.steps=5", at="fork", to="next").ok()  # which has it in its checkpoint


def test_a_curriculum_begins_new_data_at_its_start_and_never_trains_on_an_earlier_test(parent, fork):
    easy, hard, both = (
        questions("easy.jsonl", range(20)),
        questions("hard.jsonl", range(12, 40)),
        questions("all.jsonl", range(40)),
    )
    parent(f"data.train={easy}", "data.shuffle=false", "data.holdout=0.3", "eval.every=9", "train.steps=2")
    first_test = evaluated("parent", 0)
    assert prompts("parent", 1) + prompts("parent", 2) == [f"N{n}" for n in range(20) if f"N{n}" not in first_test][:8]

    second = fork(f"data.train={hard}", "train.epochs=1", "--json").ok().json
    second_test = evaluated("fork", 2)
    rest = [f"N{n}" for n in range(12, 40) if f"N{n}" not in second_test]
    assert second["steps"] == 2 + len(rest) // 4 and second["eval_before"]["held_out"] is True
    assert [each for step in range(3, 8) for each in prompts("fork", step)] == rest
    assert not first_test & set(rest) and len(second_test) == 8

    last = fork(f"data.train={both}", "train.epochs=null", "train.steps=8", at="fork", to="third")
    assert evaluated("third", 8) == first_test | second_test and "overlap" not in last.ok().err


@pytest.mark.parametrize("change", ["data.seed=5", "data.prompt_template=Now {question}"])
def test_no_later_fork_trains_on_an_ancestors_test_under_another_seed_or_prompt(parent, fork, change):
    parent(f"data.train={questions('a.jsonl', range(12))}", "data.holdout=0.4", "eval.every=9", "train.steps=2")
    fork(f"data.train={questions('b.jsonl', range(20, 30))}", "train.steps=3").ok()
    more = f"data.train={questions('c.jsonl', range(13))}", f"data.eval={questions('d.jsonl', [50])}"
    fork(*more, change, "train.steps=5", at="fork", to="third").ok()
    trained = {each.removeprefix("Now ") for step in (4, 5) for each in prompts("third", step)}
    assert trained == {f"N{n}" for n in range(13)} - evaluated("parent", 0)


def test_a_parent_that_kept_no_hashes_of_its_test_shows_them_in_its_evaluations(parent, fork):
    parent(f"data.train={questions('a.jsonl', range(12))}", "data.holdout=0.4", "eval.every=9", "train.steps=2")
    info = json.loads(Path("parent/run.json").read_text())
    Path("parent/run.json").write_text(json.dumps({key: info[key] for key in info if not key.startswith("held_out_")}))
    fork(f"data.train={questions('c.jsonl', range(13))}", "eval.every=0", "train.steps=4").ok()
    assert {*prompts("fork", 3), *prompts("fork", 4)} == {f"N{n}" for n in range(13)} - evaluated("parent", 0)


def test_a_reference_that_has_moved_outlasts_a_fork_without_kl_and_a_lost_one_is_not_made_up(train, parent, fork):
    parent("algo.kl.beta=0.1", "algo.kl.refresh_every=2", "train.steps=2")
    fork("algo.kl.beta=0", "train.steps=3").ok()
    kept = Path("fork/checkpoints/step-3/state/reference.safetensors")
    assert kept.read_bytes() == Path(STEP_2, "state/reference.safetensors").read_bytes()
    train(f"model.adapter={STEP_2}", "run.dir=begun").ok()
    shutil.rmtree("parent")
    objective = f"algo.objective._target_={METHODS}/high_entropy.py:high_entropy"
    fork(objective, "train.steps=3", at="begun", to="own").ok()
    fork("algo.kl.beta=0.1", "train.steps=4", at="own", to="last").refused("The reference is the adapter")


def test_a_selector_starts_anew_on_another_list_and_a_warm_up_does_not(parent, fork):
    selector = f"rollout.selector._target_={METHODS}/pass_rate.py:PassRate"
    parent(selector, "~train.warmup_steps", "train.warmup_ratio=0.9", "train.steps=2")
    fork("eval.every=9", "data.holdout=0.5", "train.steps=4").ok()
    [saved] = read_jsonl("fork/checkpoints/step-4/state/progress.json")
    tried = saved["collector"]["selectors"][""]["tried"]
    assert (len(tried), sum(tried)) == (7, 2 * 32)
    assert [row["learning_rate"] for row in read_jsonl("fork/metrics.jsonl")] == [5e-3] * 2


def test_under_new_weights_each_task_goes_on_where_it_was(parent, fork, tiny):
    parent(*two_tasks(tiny), "~data.train", "data.shuffle=false")
    fork("tasks.ones.weight=1", "train.steps=3").ok()
    assert prompts("fork", 3, "twos") == ["Two 2", "Two 3"]
    assert prompts("fork", 3, "ones") == prompts("parent", 3, "ones")[:2]
    for steps in 3, 4:  # the same command resumes it
        fork("~tasks.twos", f"train.steps={steps}", to="alone").ok()


def test_a_lone_task_keeps_its_place_and_its_test_in_a_mix(parent, fork, tiny):
    parent("eval.every=9")
    fork(*two_tasks(tiny), "train.steps=3").ok()
    assert prompts("fork", 3, "ones") == prompts("parent", 3)[:3]
    changed = json.loads(Path("fork/run.json").read_text())["forked_from"]["changed"]
    assert [key for key in changed if not key.startswith("tasks")] == []
    assert {each for each in evaluated("fork", 3) if each.startswith("Q")} == evaluated("parent", 0)


def test_a_new_prompt_keeps_the_same_rows_held_out(parent, fork):
    parent("eval.every=9", "data.holdout=0.4")
    fork("data.prompt_template=Now {question}", "train.steps=3").ok()
    assert evaluated("fork", 3) == {f"Now {each}" for each in evaluated("parent", 0)}
    assert not Path("fork/eval/step-0.json").exists()


def test_a_longer_limit_drops_the_groups_that_were_begun_under_the_shorter(parent, fork):
    parent(*POOL, "rollout.max_new_tokens=6")
    [saved] = read_jsonl(f"{STEP_2}/state/progress.json")
    fork("rollout.max_new_tokens=12", "rollout.group_size=3").ok()
    rows = read_jsonl("fork/samples/step-3.jsonl")
    assert saved["collector"]["pool"]["groups"] and min(row["group"] for row in rows) >= saved["collector"]["position"]
    assert max(len(row["completion_ids"]) for row in rows) > 6
    assert set(Counter(row["group"] for row in rows).values()) == {3}


def test_another_algorithm_may_add_a_critic_or_drop_it(parent, fork):
    parent()
    fork("algo=ppo", "train.steps=3").ok()
    assert json.loads(Path("fork/run.json").read_text())["critic_head_lr"]
    assert read_jsonl("fork/metrics.jsonl")[0]["critic/grad_norm"] > 0
    fork("algo=gpg", "train.steps=4", at="fork", to="third").ok()
    assert not Path("third/checkpoints/step-4/state/critic.safetensors").exists()


def test_what_cannot_be_forked_is_refused_before_anything_is_written(parent, fork, train, models):
    parent()
    fork("model.lora.rank=8").refused("model.lora.rank=4")
    fork("model.lora.alpha=8").refused("model.lora.alpha=4")
    fork(f"model.name={models['gpt2']}").refused("does not fit")
    fork(at="parent/checkpoints/step-4").refused("Set train.steps above 4")
    fork(at="parent/checkpoints/step-7").refused("has the steps 1, 2, 3, 4")
    fork("algo=vc_ppo", "algo.critic.pretrain_steps=2").refused("Set it to 4, or to 0")
    fork(at="nowhere").refused("no checkpoint of a run")
    fork(to="parent").refused("holds a run")
    assert fork("--dry-run", "--json").ok().json["resumes_from"] == 2
    train("run.dir=parent", "train.lr=1").refused("--from")
    Path(f"{STEP_2}/state/optimizer.safetensors").write_text("")
    fork().refused("is damaged", code=1)
    assert not Path("fork").exists()


@pytest.mark.parametrize("hook", ["grpo_cli.runs.forking.write_checksums", "grpo_cli.commands.train.build_trainer"])
def test_a_fork_that_is_killed_as_it_begins_is_made_by_the_same_command(parent, fork, hook):
    parent("eval.every=2")
    assert run_forked(["train", "--from", STEP_2, "run.dir=fork"], hook) == -9
    fork().ok()
    assert contents("fork", "checkpoints/step-4/**/*", "eval/*") == contents(
        "parent", "checkpoints/step-4/**/*", "eval/*"
    )


def test_a_fork_that_learns_nothing_fails_and_other_weights_are_not_dropped_in_silence(parent, fork):
    parent("reward.weights=[2]", "train.steps=2")
    idle = "reward.fn=[regex]", "reward.pattern=never", "train.steps=3"
    fork(*idle).refused("has not updated the policy once", "discards reward.weights=[2", code=1)
    fork(*idle, "train.needs_update=false", to="meant").ok()


def test_only_a_fork_that_trains_otherwise_has_its_patience_back(parent, fork):
    stopped = parent("eval.every=1", "eval.patience=1", "train.lr=1e-9", "--json").json["steps"]
    at = f"parent/checkpoints/step-{stopped}"
    assert fork("--json", at=at).ok().json["new_steps"] == 0
    assert fork("train.lr=2e-9", "--json", at=at, to="other").ok().json["new_steps"] == 1
