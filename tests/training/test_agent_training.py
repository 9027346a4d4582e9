"""Training on ragged episodes: the transcription's gradient, returns that skip observations, and an exact resume."""

import shlex
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from grpo_cli.algorithms.gae import Gae
from grpo_cli.commands.build import build_group_baseline
from grpo_cli.config.compose import compose
from grpo_cli.records import Episode, Group, Problem, Score, Turn
from grpo_cli.training.critic import Critic
from grpo_cli.training.examples import Example
from support import plain
from support.agents import GAME, GAMES, assert_sound_episodes
from support.processes import run_forked
from support.runs import assert_identical, gradient
from support.tiny import STOPS, read_jsonl

WITHOUT_A_SECOND_MODEL = "grpo", "dr_grpo", "dapo", "cispo", "gspo", "sapo", "rloo", "reinforce_pp", "dppo", "maxrl"
CASES = [(algo, game) for algo in WITHOUT_A_SECOND_MODEL for game in ("Game", "Unruly")]
# Unruly's prompts differ from run to run. In a small run, a kind of episode that the checks need may not occur.
MANY_EPISODES = ("rollout.prompts=10",)


@pytest.mark.parametrize("algo, game", CASES)
def test_a_runs_gradient_is_the_transcriptions_over_the_sampled_tokens(algo, game, train, models):
    """From the run's folder alone. Every preset, on every split, is in test_fast_path.py and test_ranks.py."""
    options = "train.updates=1", "train.max_grad_norm=1e9", "train.save_every=1", "train.micro_batch_tokens=300"
    options += MANY_EPISODES if game == "Unruly" else ()
    train(f"algo={algo}", f"env={GAMES}:{game}", *GAME[1:], *options, "run.dir=run").ok()
    assert_sound_episodes("run", plain.PlainModel(models["qwen2"]))
    stock = plain.PlainModel(models["qwen2"], load_file("run/checkpoints/step-1/adapter_model.safetensors"))
    prompts, openings = {}, set()
    for row in (row for row in read_jsonl("run/samples/step-2.jsonl") if row["advantage"] is not None):
        first, *rest = row["prompt_ids"]  # to the formulas, the rest of a prompt is one more observation
        observed = [place for place, mask in enumerate([0] * len(rest) + row["loss_mask"]) if not mask]
        response = plain.Response(rest + row["completion_ids"], row["reward"], row["correct"], observed=observed)
        response.logprobs = [None] * len(rest) + row["logprobs"]
        prompts.setdefault(row["group"], plain.Prompt(row["group"], [first], [])).completions.append(response)
        openings.add(row["prompt"])
    assert game == "Unruly" or len(openings) == len(prompts)

    def tables(prompt, ids):
        return {"lp": stock.logprobs(prompt, ids)[0]}

    [loss], _ = plain.losses(algo, plain.Rollout(list(prompts.values())), tables, 1, 14, 2)
    weights = [weight for _, weight in sorted(stock.model.named_parameters()) if weight.requires_grad]
    plain.assert_equal_gradients(gradient("run", 2, "policy"), plain.gradient_of(loss, weights))


def group_with_observations(tokens, after):
    """One long episode, with an observation after each of these tokens, and two short ones."""
    turns = []
    for place, token in enumerate(tokens):
        turns += [Turn((token,), (-1.0,), 0), *[Turn((99, 98))] * (place in after)]
    short = Episode((Turn((1,), (-1.0,), 0),), "stop", score=Score(0.0))
    episodes = replace(short, turns=tuple(turns), score=Score(1.0)), short, short
    return Group(0, Problem("q", "1", {}, "f", 1), (0,), episodes)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.sets(st.integers(0, 7), min_size=1), st.booleans())
def test_an_inserted_observation_changes_no_return_and_no_advantage(tokens, after, adapts_lambda):
    """With gamma and lambda below 1, and also where the episode ends on the observation."""
    model = SimpleNamespace(values=lambda own: [torch.tensor([s.ids[t] / 10 for t in s.targets]) for s in own])
    model.model = SimpleNamespace(value_head=torch.nn.Linear(1, 1))
    critic = Critic(model, Gae(gamma=0.9, lam=0.5, length_alpha=1.0 if adapts_lambda else None), None, None, 0, None)
    found = []
    for group in group_with_observations(tokens, ()), group_with_observations(tokens, after):
        [example], [own] = critic.assess([Example.of(group, 0, 0)], None, 1)
        found.append([each.tolist() for each in (own.returns, own.value_targets, example.advantages)])
    assert found[0] == found[1]
    assert found[1][0] == pytest.approx([0.9**left for left in reversed(range(len(tokens)))])


def test_an_episode_counts_once_in_its_baseline_however_many_turns_it_has():
    baseline = build_group_baseline(compose(["algo=dr_grpo"]))
    advantages = baseline.advantages([group_with_observations([1, 2, 3, 4], {0, 1, 2})])
    assert list(advantages.values()) == pytest.approx([2 / 3, -1 / 3, -1 / 3])


WINDOWS = "algo=t_ppo algo.critic.pretrain_steps=1 algo.window=4"
# Small groups differ in their number of turns, so that some fill a batch while others are in mid-episode.
POOLED = "algo=dapo rollout.staleness=2 rollout.group_size=2 rollout.prompts=3"


@pytest.mark.parametrize("options", ["algo=dapo", WINDOWS, POOLED])
def test_a_killed_run_resumes_bit_for_bit(options, tiny):
    settings = {each.partition("=")[0]: each for each in (*GAME, *shlex.split(options))}.values()
    command = ["train", "--config", tiny, *settings, "train.steps=5", "train.save_every=1"]
    assert run_forked([*command, "run.dir=whole"]) == 0
    for hook in "grpo_cli.training.trainer:Trainer.update", "grpo_cli.training.trainer:Trainer.prepare":
        assert run_forked([*command, "run.dir=broken"], hook, 3) == -signal.SIGKILL
    assert run_forked([*command, "run.dir=broken"]) == 0
    assert_identical("whole", "broken", 5)
    assert_sound_episodes("broken")
    rows = [row for file in Path("broken/samples").iterdir() for row in read_jsonl(file)]
    assert options == "algo=dapo" or any("adapter_versions" in row and row["turns"] > 1 for row in rows)


def test_an_environment_keeps_its_state_and_its_rewards_through_pauses(train):
    train(*GAME, *WINDOWS.split(), "train.steps=4", "run.dir=run").ok()
    rows = [row for file in Path("run/samples").iterdir() for row in read_jsonl(file) if row["finish"] != "paused"]
    assert_sound_episodes("run")
    for row in rows:
        secret = row["prompt"].rstrip("!")[-1]
        said = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        is_cut = row["completion_ids"][-1] not in STOPS
        assert int(row["rewards"]["env"]) == sum(text.startswith(secret) for text in said[: len(said) - is_cut])
    assert any("adapter_versions" in row and row["rewards"]["env"] >= 1 for row in rows)


@pytest.mark.parametrize("options", [f"{WINDOWS} rollout.prompts=12", POOLED], ids=["windows", "pooled"])
@pytest.mark.parametrize("game", ["InAGlobal", "Unruly"])
def test_an_environment_keeps_its_process_through_a_pause_and_is_played_again_on_a_resume(options, game, train):
    """One whose observations differ when it is played again starts anew."""
    command = *GAME[1:], f"env={GAMES}:{game}", *options.split(), "train.needs_update=false", "run.dir=run"
    for steps in 3, 6:
        train(*command, f"train.steps={steps}").ok()
    rows = [row for file in Path("run/samples").iterdir() for row in read_jsonl(file)]
    assert any("adapter_versions" in row and row["turns"] > 1 for row in rows)
    assert not any(row["error"] for row in rows)
    assert_sound_episodes("run")


def test_a_reward_reads_the_environments_of_a_pool_that_was_resumed(train):
    Path("own.py").write_text("def turns(environments, **_):\n    return [each.turn for each in environments]")
    command = *GAME, "reward.fn=own.py:turns", *POOLED.split(), "reward.max_failure_rate=0", "run.dir=run"
    for steps in range(1, 5):
        train(*command, f"train.steps={steps}").ok()
    rows = [row for file in Path("run/samples").iterdir() for row in read_jsonl(file) if row["finish"] == "stop"]
    assert rows and all(row["rewards"]["turns"] == row["turns"] for row in rows)


def test_a_resume_notices_another_environment(train):
    Path("own.py").write_text(GAMES.read_text())
    options = *GAME[1:], "run.dir=run"
    train("env=own.py:Game", *options, "train.steps=1").ok()
    train("env=own.py:Unruly", *options).refused("env")
    Path("own.py").write_text(GAMES.read_text().replace('"ok', '"no'))
    train("env=own.py:Game", *options).refused("own.py")
