"""A weighted mix of tasks, each with its own data, prompt and rewards."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from grpo_cli.config.compose import compose, resolved_settings, to_yaml
from grpo_cli.errors import UsageError
from grpo_cli.records import Problem
from grpo_cli.tasks.selection import Mix, Selector
from grpo_cli.tasks.task import Task
from support import plain
from support.runs import assert_identical, gradient
from support.tiny import read_jsonl, tokenizer, two_tasks, write_jsonl


@pytest.fixture
def mix(train, tiny):
    return lambda *arguments: train(*two_tasks(tiny), *arguments)


@given(
    st.lists(st.sampled_from([0, 0.01, 0.3, 1, 2, 7]), min_size=1, max_size=5).filter(any),
    st.integers(0, 300),
    st.integers(1, 200),
)
def test_every_stretch_of_the_mix_follows_the_weights(weights, start, length):
    order = Mix({str(task): weight for task, weight in enumerate(weights)})
    counts = Counter(order[position][0] for position in range(start, start + length))
    for task, weight in enumerate(weights):
        share = weight / sum(weights)
        assert abs(counts[str(task)] - length * share) <= (1 + len(weights) * share if weight else 0)


def test_each_task_goes_through_its_own_epochs():
    sizes = {"a": 20, "b": 7}
    tasks = [
        Task(name, 1, None, None, [Problem("", "", {}, "f", n, name) for n in range(size)], [])
        for name, size in sizes.items()
    ]
    selector = Selector(tasks, 0, {})
    drawn = [selector.problem(selector.next()) for _ in range(80)]
    for name, size in sizes.items():
        rows = [problem.row for problem in drawn if problem.task == name]
        assert rows[:size] != rows[size : 2 * size] and sorted(rows[:size]) == sorted(rows[size : 2 * size]) == list(
            range(size)
        )
    resumed = Selector(tasks, 0, {"position": 33})
    assert [resumed.problem(resumed.next()) for _ in range(47)] == drawn[33:]


def test_top_level_keys_are_each_tasks_defaults(caplog):
    arguments = [
        "reward=r1",
        "reward.timeout=3",
        "data.system_prompt=${S}",
        "tasks.b.data=b.csv",
        "tasks.b.reward=exact",
    ]
    arguments += [
        "tasks.a.data=gsm8k",
        "tasks.a.data.seed=${seed}",
        "seed=4",
        "tasks.c.weight=0",
        "tasks.c.data.eval=c.csv",
    ]
    config = compose([*arguments, "tasks.c.data.system_prompt=null"])
    a, b, c = config.mix.values()
    assert (a.data.eval, a.data.seed, a.reward) == ("openai/gsm8k:main@test", 4, config.reward) and a.data.instruction
    assert (b.data.train, b.data.eval, b.data.instruction, b.data.system_prompt) == ("b.csv", None, None, "${S}")
    assert (b.reward.fn, b.reward.weights, b.reward.timeout, b.weight) == (["exact"], None, 3, 1)
    assert c.data.system_prompt is None and list(config.trained_tasks) == ["a", "b"] and not caplog.text

    Path("saved.yaml").write_text(to_yaml(config))
    assert compose(files=[Path("saved.yaml")]).tasks == config.tasks
    assert [key for key in resolved_settings(config) if key.startswith("tasks.b")] == [
        "tasks.b.weight",
        "tasks.b.data.train",
        "tasks.b.reward.fn",
    ]
    assert compose(["reward.timeout=9"], [Path("saved.yaml")]).tasks["b"].reward.timeout == 9
    Path("idle.yaml").write_text("data: b.csv")
    assert compose(arguments, [Path("idle.yaml")]).data.train is None
    for idle in "data.train=x.csv", "data.train=b.csv":
        with pytest.raises(UsageError, match=r"Set tasks\.a\.data\.train"):
            compose([*arguments, idle])


def test_a_task_takes_only_the_defaults_that_fit_its_rewards():
    top = ["reward.fn=[regex,f.py:judge]", "reward.pattern=a", "reward.correct=judge", "reward.args.judge.n=1"]
    heir = "tasks.heir.weight=1"
    top.append(heir)
    tasks = compose(
        [*top, "tasks.a.reward.fn=exact", "tasks.b.reward.fn=f.py:judge", "tasks.b.reward.args.judge.m=2"]
    ).tasks
    assert (tasks["a"].reward.pattern, tasks["a"].reward.correct, tasks["a"].reward.args) == (None, "auto", {})
    assert (tasks["b"].reward.correct, tasks["b"].reward.args) == ("judge", {"judge": {"n": 1, "m": 2}})
    tasks = compose(["reward=length", heir, "tasks.a.reward=math", "tasks.b.reward.fn=f.py:style"]).tasks
    assert (tasks["a"].reward.correct, tasks["b"].reward.correct) == ("auto", None)
    assert (
        compose(["reward=r1", "reward.correct=1", heir, "tasks.a.reward.fn=[exact,length]"]).tasks["a"].reward.correct
        == "auto"
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("tasks.a.wieght=1", "Did you mean tasks.a.weight"),
        ("tasks.a.train.lr=1", "A task has a weight"),
        ("tasks.a.weight=-1", "tasks.a.weight=-1"),
        ("tasks.a/b.weight=1", "cannot name a task"),
        ("tasks.a.data=gsm8", "Did you mean gsm8k"),
        ("tasks=a", "Give each task a name"),
    ],
)
def test_a_mistake_in_a_task_is_refused(argument, message):
    with pytest.raises(UsageError, match=message):
        compose([argument])


def test_an_error_names_its_task(mix, train):
    mix("tasks.third.reward=exact").refused("In the task third", "There is no data")
    mix("tasks.twos.reward.correct=math").refused("In the task twos", "not in reward.fn")
    train("tasks.a.weight=0", "tasks.a.data=arithmetic", "data.train=null").refused("Every task has weight 0")


def test_each_task_has_its_own_prompt_rewards_and_figures(mix, grpo):
    test = write_jsonl("test.jsonl", [{"question": f"T{n}", "answer": "3"} for n in range(3)])
    extra = "tasks.unseen.weight=0", f"tasks.unseen.data.eval={test}", "tasks.unseen.reward=length"
    options = *extra, "eval.every=2", "eval.samples=2", "logger.report=true", "run.dir=run"
    plan = mix(*options, "--dry-run", "--json").ok().json
    assert {
        name: (task["share"], task["data"]["train"], task["data"]["eval"]) for name, task in plan["tasks"].items()
    } == {"ones": (0.75, 13, 1), "twos": (0.25, 4, 1), "unseen": (0, 0, 3)}
    assert (plan["data"]["train"], plan["data"]["eval"]) == (17, 5)
    assert "Task twos: 25% of the prompts" in mix(*options, "--dry-run").ok().out

    ran = mix(*options, "--json").ok()
    for step, metrics in enumerate(read_jsonl("run/metrics.jsonl"), 1):
        rows = read_jsonl(f"run/samples/step-{step}.jsonl")
        assert Counter(row["task"] for row in rows) == {"ones": 24, "twos": 8}
        for row in rows:
            is_two, text = row["task"] == "twos", row["completion"]
            assert ("Say 2." in tokenizer().decode(row["prompt_ids"])) == is_two == row["prompt"].startswith("Two")
            expected = (
                text.startswith("2") + 0.1 / len(row["completion_ids"]) if is_two else float(text.startswith("1"))
            )
            assert row["reward"] == pytest.approx(expected)
        for task, label in ("ones", "starts_with_one"), ("twos", "short"):
            own = [row for row in rows if row["task"] == task]
            assert metrics[f"tasks/{task}/accuracy"] == pytest.approx(fmean(row["correct"] for row in own))
            assert metrics[f"tasks/{task}/rewards/{label}/mean"] == pytest.approx(
                fmean(row["rewards"][label] for row in own)
            )
    after, verdicts = ran.json["eval_after"], read_jsonl("run/eval/step-2.jsonl")
    assert all(set(own) <= set(after) - {"tasks"} for own in after["tasks"].values())
    assert set(after["tasks"]["ones"]) == set(after) - {"tasks"} and after["tasks"]["unseen"]["accuracy"] is None
    assert after["accuracy"] == fmean(row["correct"] for row in verdicts if row["task"] != "unseen")
    assert "  twos: " in ran.err

    evaluated = grpo("eval", "run", "--json").ok().json
    assert evaluated["tasks"] == after["tasks"] and "Task unseen" in grpo("eval", "run").ok().out
    regraded = grpo("eval", "run", "--completions", "run/eval/step-2.jsonl", "--json").ok().json
    assert [own["reward"] for own in regraded["tasks"].values()] == [own["reward"] for own in after["tasks"].values()]
    grpo("eval", "run", f"data.eval={test}").refused("tasks.ones.data.eval=")
    assert "Task twos: 1 groups" in grpo("rollout", "run").ok().out
    assert "twos with this instruction: Say 2." in grpo("export", "run", "--to", "out").ok().out
    report, page = grpo("report", "run", "--json").ok().json, Path("run/report.html").read_text()
    assert report["tasks"]["twos"][0]["after"]["value"] == after["tasks"]["twos"]["accuracy"]
    assert report["runs"][0]["after"]["value"] == after["accuracy"]
    assert "Reward short by step" in page.partition("<h2>Task twos</h2>")[2].partition("<h2>")[0]


@pytest.mark.parametrize("algo", ["grpo", "dr_grpo", "ppo"])
def test_a_mixed_steps_gradient_equals_the_transcription(algo, mix, models):
    mix(f"algo={algo}", "train.updates=1", "train.max_grad_norm=1e9", "train.save_every=1", "run.dir=run").ok()
    groups, files = {}, {"policy": "adapter_model.safetensors", "critic": "state/critic.safetensors"}
    for row in read_jsonl("run/samples/step-2.jsonl"):
        group = groups.setdefault(row["group"], plain.Prompt(row["group"], row["prompt_ids"], []))
        group.completions.append(
            plain.Response(row["completion_ids"], row["reward"], row["correct"], logprobs=row["logprobs"])
        )
    roles = ["policy", "critic"] if algo == "ppo" else ["policy"]
    stock = {
        role: plain.PlainModel(models["qwen2"], load_file(f"run/checkpoints/step-1/{files[role]}")) for role in roles
    }

    def tables(prompt, ids):
        lp, values = (
            stock["policy"].logprobs(prompt, ids)[0],
            stock["critic"].values(prompt, ids) if algo == "ppo" else None,
        )
        row = {"lp": lp, "old": lp.detach(), "reference": lp.detach()}
        return row if values is None else row | {"values": values, "old_values": values.detach()}

    [loss], _ = plain.losses(algo, plain.Rollout(list(groups.values())), tables, 1, 6, 2)
    named = sorted(
        (name.replace(".default", ""), p) for name, p in stock["policy"].model.named_parameters() if p.requires_grad
    )
    plain.assert_equal_gradients(gradient("run", 2, "policy"), plain.gradient_of(loss, [p for _, p in named]))


def test_a_mix_resumes_only_as_the_same_mix(mix, train, tiny):
    mix("run.dir=whole", "train.steps=3").ok()
    mix("run.dir=run").ok()
    longer = "run.dir=run", "train.steps=3"
    train(*longer).refused("tasks.ones.weight: 3.0 -> (not set)")
    mix(*longer, "tasks.twos.weight=2").refused("tasks.twos.weight: 1.0 -> 2.0")
    mix(*longer, "data.system_prompt=S").refused("tasks.ones.data.system_prompt: None -> S")
    mix(*longer, "tasks.twos.reward.args.short.x=1").refused("tasks.twos.reward.args.short.x: (not set) -> 1")
    mix(*longer, "tasks.new.data=arithmetic").refused("tasks.new.weight: (not set) -> 1.0")
    other = write_jsonl("other.jsonl", [{"question": "Two", "answer": "2"}])
    train(*longer, *(a for a in two_tasks(tiny) if "twos.data.train" not in a), f"tasks.twos.data={other}").refused(
        "tasks.twos.data.train: its problems differ"
    )
    mix(*longer, "tasks.new.data=arithmetic", "tasks.new.weight=0", "tasks.twos.reward.concurrency=3").ok()
    assert_identical("whole", "run", 3)
    assert list(json.loads(Path("run/run.json").read_text())["tasks"]) == ["ones", "twos"]


def test_a_further_test_set_can_be_added_to_a_finished_run(mix, grpo, tiny):
    mix("run.dir=run").ok()
    before = grpo("eval", "run", "eval.samples=3", "--json").ok().json["tasks"]
    ran = grpo("eval", "run", "eval.samples=3", f"tasks.again.data.eval={tiny.with_name('task.jsonl')}", "--json").ok()
    assert "14 evaluation prompts of the task again overlap" in ran.err
    assert {name: ran.json["tasks"][name] for name in before} == before


def test_a_task_keeps_its_earlier_evaluations_when_another_is_added(train, grpo, tiny):
    command = [*two_tasks(tiny), "eval.every=2", "run.dir=run"]
    train(*command).ok()
    train(*command, "train.steps=4", "tasks.more.weight=0", f"tasks.more.data.eval={tiny.parent}/twos.jsonl").ok()
    tasks = grpo("report", "run", "--json").ok().json["tasks"]
    assert tasks["ones"][0]["gain"] is not None and tasks["more"][0]["before"] is None
