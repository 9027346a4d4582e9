"""The settings that published recipes need: passes, the optimiser's, a template, the data's order and its repeats."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer, get_scheduler

from grpo_cli.commands.build import build_trainer
from grpo_cli.training.micro_batches import MicroBatcher
from support import plain
from support.tiny import CPU, END_OF_TEXT, IDLE, load, read_jsonl, tokenizer, variant, words, write_jsonl

TEMPLATE = "{% for m in messages %}«{{ m.role }}, ${x}» {{ m.content }}<|im_end|>\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}«assistant, ${x}» {% endif %}\n"


@pytest.mark.parametrize("dual", [None, 1.5])
def test_each_gradient_of_several_passes_equals_the_transcriptions_under_adamw(tiny, models, dual):
    """The transcription takes its own steps, with Adam written out, so that its ratios move as ours must."""
    options = "train.passes=3", "train.updates=2", "train.betas=[0.8,0.9]", "train.eps=1e-3", "train.lr=0.01"
    config, model = load(tiny, *options, f"algo.clip.dual={dual or 'null'}", "train.max_grad_norm=1e9")
    policy, rollout, old = (
        plain.PlainModel(models["qwen2"], model.weights("policy")),
        plain.random_rollout(3, "grpo"),
        {},
    )
    for group in rollout.kept:
        for each in group.completions:
            old[tuple(each.ids)] = policy.logprobs(group.prompt_ids, each.ids)[0].detach()
            each.logprobs = old[tuple(each.ids)].tolist()

    trainer, ours = build_trainer(config, MicroBatcher(model, CPU, 16)), []
    optimiser = trainer.actor.optimiser
    optimiser.adamw.register_step_pre_hook(
        lambda *_: ours.append([(p.detach().clone(), p.grad.clone()) for p in optimiser.parameters])
    )
    metrics = trainer.update(trainer.prepare(plain.as_batch(rollout), 1), 1)
    assert metrics["updates/taken"] == len(ours) == 6

    def tables(prompt, ids):
        return {"lp": policy.logprobs(prompt, ids)[0], "old": old[tuple(ids)]}

    mean = square = 0
    flat, has_dual_acted = torch.nn.utils.parameters_to_vector, False
    for number, taken in enumerate(ours):
        weights, gradient = (flat(part) for part in zip(*taken, strict=True))
        assert torch.allclose(weights, flat(policy.parameters()), atol=2e-6)
        torch.nn.utils.vector_to_parameters(weights, policy.parameters())  # so that rounding does not add up
        expected, without_dual = (
            plain.gradient_of(
                plain.losses("grpo", rollout, tables, 2, 6, 1, dual=own, is_first_pass=False)[0][number % 2],
                policy.parameters(),
            )
            for own in (dual, None)
        )
        plain.assert_equal_gradients(gradient, expected)
        has_dual_acted |= not torch.equal(expected, without_dual)
        mean, square = 0.8 * mean + 0.2 * expected, 0.9 * square + 0.1 * expected**2
        move = mean / (1 - 0.8 ** (number + 1)) / ((square / (1 - 0.9 ** (number + 1))).sqrt() + 1e-3)
        torch.nn.utils.vector_to_parameters(weights - 0.01 * move, policy.parameters())
    assert has_dual_acted == bool(dual) and metrics["clip_ratio/region_mean"] > 0


def test_a_critic_takes_the_passes_too(train):
    train("algo=ppo", "train.passes=2", "train.updates=2", "train.steps=1", "run.dir=run").ok()
    moments = load_file("run/checkpoints/step-1/state/optimizer.safetensors")
    assert {(key.split("/")[0], int(value)) for key, value in moments.items() if key.endswith("/step")} == {
        ("policy", 4),
        ("critic", 4),
    }


def test_a_floor_and_a_share_of_warm_up_give_the_rates_of_transformers(train):
    options = "train.schedule=cosine", "train.min_lr=1e-3", "train.warmup_ratio=0.3", "~train.warmup_steps"
    train(*options, "train.steps=7", "rollout.prompts=1", "run.dir=run").ok()
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=5e-3)
    theirs = get_scheduler("cosine_with_min_lr", optimiser, 3, 7, {"min_lr": 1e-3}).lr_lambdas[0]
    rates = [row["learning_rate"] / 5e-3 for row in read_jsonl("run/metrics.jsonl")]
    assert rates == pytest.approx([theirs(step) for step in (1, 2, 3, 3, 4, 5, 6)])  # their first step has the rate 0


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("train.min_lr=1e-6", "train.schedule=linear or cosine"),
        ("train.min_lr=1 train.schedule=linear", "below train.lr"),
        ("train.warmup_ratio=0.1 train.warmup_steps=3", "takes its place"),
        ("train.betas=[0.9]", "train.betas"),
        ("algo=gpg train.passes=2", "train.passes=1"),
        ("algo=cispo algo.clip.dual=3", "algo.objective=clipped"),
        ("data.chat_template=nowhere.jinja", "cannot be read"),
        ("data.chat_template=chatml", "data.chat_template"),
        ("data.chat_template={%if%}", "not valid Jinja"),
        ("data.chat_template={{bos_token}}", "does not show the user's message"),
        ("data.chat_template_kwargs.chat_template=x", "Write data.chat_template=FILE.jinja"),
    ],
)
def test_what_could_not_act_is_refused(train, options, phrase):
    train(*options.split(), "--dry-run").refused(phrase)


def test_a_template_from_a_file_prompts_stops_and_exports_a_base_model(train, grpo, models):
    bare = tokenizer(template=False)
    bare.eos_token = "<|endoftext|>"
    base = variant(models["qwen2"], "base", bare, eos_token_id=END_OF_TEXT)
    (base / "generation_config.json").unlink()
    Path("own.jinja").write_bytes(b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode())
    command = f"model.name={base}", "data.chat_template=own.jinja", "run.dir=run"
    train(*command).ok()
    rows, theirs = read_jsonl("run/samples/step-1.jsonl"), words(TEMPLATE)

    def ids(own, row):
        chat = [{"role": "user", "content": row["prompt"]}]
        return own.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    assert all(row["prompt_ids"] == ids(theirs, row) for row in rows)
    ends = [
        row["completion_ids"].index(theirs.eos_token_id) - len(row["completion_ids"])
        for row in rows
        if theirs.eos_token_id in row["completion_ids"]
    ]
    assert set(ends) == {-1}
    Path("own.jinja").write_text(TEMPLATE + "!")
    train(*command, "train.steps=3").refused("data.chat_template: ")
    grpo("train", "--from=run", "data.chat_template=own.jinja", "train.steps=3", "run.dir=fork").ok()
    grpo("train", "--from=run", "data.chat_template=true", "train.steps=3", IDLE, "run.dir=plain").ok()
    assert grpo("eval", "plain", "--checkpoint=2", "--json").ok().json["first_prompt"].startswith("User: ")
    Path("own.jinja").unlink()
    assert "«user, ${x}»" in grpo("eval", "run", "--json").ok().json["first_prompt"]
    assert (
        "«user"
        in grpo(
            "eval",
            "model.adapter=run/checkpoints/step-2",
            "data=arithmetic",
            "eval.limit=1",
            "eval.max_new_tokens=1",
            "--json",
        )
        .ok()
        .json["first_prompt"]
    )
    for to, *merge in ("adapter",), ("merged", "--merge"):
        grpo("export", "run", "--to", to, *merge).ok()
        assert ids(AutoTokenizer.from_pretrained(to), rows[0]) == rows[0]["prompt_ids"]
        assert theirs.eos_token_id in json.loads(Path(to, "generation_config.json").read_text())["eos_token_id"]


def test_an_end_of_turn_that_is_no_token_draws_a_warning(train):
    assert "set rollout.stop" in train(f"data.chat_template={TEMPLATE.replace('im_end', 'end')}", "--dry-run").ok().err
    assert "rollout.stop" not in train(f"data.chat_template={TEMPLATE}", "--dry-run").ok().err


def test_a_stored_run_that_had_its_template_as_a_keyword_exports_it(train, grpo):
    train("run.dir=run").ok()
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    stored["data"]["chat_template_kwargs"] = {"chat_template": TEMPLATE}
    Path("run/config.yaml").write_text(yaml.safe_dump(stored))
    grpo("export", "run", "--to", "exported").ok()
    assert AutoTokenizer.from_pretrained("exported").chat_template == TEMPLATE


def test_without_shuffling_each_epoch_is_in_the_files_order(train):
    train("data.shuffle=false", "train.steps=4", "rollout.group_size=2", IDLE, "run.dir=run").ok()
    rows = [row["row"] for step in range(1, 5) for row in read_jsonl(f"run/samples/step-{step}.jsonl")[::2]]
    assert rows == [*range(1, 15), 1, 2]


def test_one_prompt_may_be_repeated_for_a_reward_that_draws_the_puzzle(train):
    options = f"data.train={write_jsonl('same.jsonl', [{'prompt': 'Solve', 'answer': 0}] * 30)}", "eval.every=2"
    train(*options).refused("set data.duplicates=keep")
    result = train(*options, "data.duplicates=keep", "--json").ok().json
    assert (result["eval_after"]["problems"], result["eval_after"]["held_out"]) == (3, False)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_test_that_repeats_each_problem_means_so_many_samples(grpo, tiny, suffix):
    import pandas

    rows = [{"question": f"T{n}", "answer": "1"} for n in range(3)]
    once, uneven = write_jsonl("once.jsonl", rows), write_jsonl("uneven.jsonl", [*rows, rows[0]])
    write_jsonl("many.jsonl", rows * 8)
    pandas.DataFrame(rows * 8).to_parquet("many.parquet")

    def evaluated(file, *options):
        return grpo("eval", "--config", tiny, f"data.eval={file}", "run.dir=run", *options, "--json").ok().json

    expected = evaluated(once, "eval.samples=8")
    assert evaluated(f"many.{suffix}") == evaluated(f"many.{suffix}", "data.duplicates=keep") == expected
    others = (
        evaluated(f"many.{suffix}", "eval.samples=2"),
        evaluated(f"many.{suffix}", "eval.temperature=0"),
        evaluated(uneven),
    )
    assert [(each["problems"], each["samples"]) for each in others] == [(3, 2), (3, 1), (3, 1)]


def test_repeats_decide_the_samples_of_their_own_file_alone_and_only_if_they_are_copies(train, grpo):
    rows = [{"question": f"T{n}", "answer": "1", "cap": cap} for n in range(2) for cap in (1, 3, 9)]
    many, once = write_jsonl("many.jsonl", rows), write_jsonl("once.jsonl", rows[::3])
    assert train(f"data.eval={many}", "eval.every=2", "run.dir=run", "--json").ok().json["eval_after"]["samples"] == 3
    assert grpo("eval", "run", f"data.eval={once}", "--json").ok().json["samples"] == 1
    Path("own.py").write_text("def capped(completions, cap):\n    return [each / 10 for each in cap]")
    result = grpo("eval", "run", "reward=own.py:capped", "data.duplicates=keep", "--json").ok().json
    assert (result["problems"], result["reward"]) == (6, pytest.approx(1.3 / 3))
