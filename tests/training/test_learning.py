"""Every algorithm learns, and only because of its advantages."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo_cli.config.compose import compose
from grpo_cli.training.micro_batches import MicroBatcher
from grpo_cli.training.trainer import Trainer
from support.plain import ALGORITHMS, WITH_CRITIC
from support.tiny import IDLE, read_jsonl, tokenizer, write_jsonl


@pytest.fixture
def train(train, models):
    return lambda *options: train(*options, *[f"algo.teacher={models.teacher}"] * ("algo=distill" in options))


def reward_gain(train, algo, *overrides):
    # The reward is for the first token. T-PPO's first window ends before it is paid, so all rests on its critic.
    pretrain, steps = (8, 20) if algo == "t_ppo" else (2, 12)
    pretraining = [f"algo.critic.pretrain_steps={pretrain}"] * (algo in ("vc_ppo", "vapo", "t_ppo"))
    updates = ["train.updates=2"] * (algo != "gpg")
    train(
        f"algo={algo}", f"train.steps={steps}", "train.lr=0.02", *updates, *pretraining, *overrides, "run.dir=run"
    ).ok()
    rewards = [row["reward"] for row in read_jsonl("run/metrics.jsonl")]
    return fmean(rewards[-2:]) - fmean(rewards[:2])


def critic_has_learnt():
    """A critic that stays at 0 has a loss of about half the mean reward."""
    late = read_jsonl("run/metrics.jsonl")[-3:]
    return fmean(row["critic/loss"] for row in late) < 0.3 * fmean(row["reward"] for row in late)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_reward_rises(algo, train):
    assert reward_gain(train, algo) > 0.3
    if algo in WITH_CRITIC:
        assert critic_has_learnt()


@pytest.mark.parametrize("algo", WITH_CRITIC)
def test_a_dead_critic_does_not_pass_for_one_that_has_learnt(algo, train):
    """The reward may rise all the same, since whitened returns are a baseline too."""
    reward_gain(train, algo, "algo.critic.lr=1e-30")
    assert not critic_has_learnt()


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_reward_does_not_rise_with_the_sign_flipped(algo, train, monkeypatch):
    def flipped(*arguments, prepare=Trainer.prepare):
        updates = prepare(*arguments)
        policy = [[replace(each, advantages=-each.advantages) for each in update] for update in updates.policy]
        return replace(updates, policy=policy)

    monkeypatch.setattr(Trainer, "prepare", flipped)
    assert reward_gain(train, algo) < 0.05


def test_the_critic_comes_to_explain_a_reward_that_it_can_see(train):
    """Every value but the one before the first token can know the reward."""
    train(
        "algo=vc_ppo", "algo.critic.pretrain_steps=35", "train.steps=35", "rollout.prompts=8", IDLE, "run.dir=run"
    ).ok()
    explained = [row["critic/explained_variance"] for row in read_jsonl("run/metrics.jsonl")]
    assert explained[0] < 0.05 and fmean(explained[-5:]) > 0.4


def test_the_value_head_follows_the_mean_reward_at_the_default_rate(train):
    """With the critic's own rate for its head, as stored runs keep it, 48 updates leave the values where they began."""
    Path("own.py").write_text(
        "def r(completions, trainer_state, **_):\n    return [0.6 if trainer_state.global_step else 0.01] * "
        "len(completions)\n"
    )
    options = "algo=ppo", "train.lr=1e-5", "train.steps=13", "train.warmup_steps=5", "reward.fn=own.py:r"
    for name, own in ("auto", []), ("shared", ["algo.critic.head_lr=null"]):
        train(*options, *own, f"run.dir={name}").ok()
    error = {name: (2 * read_jsonl(f"{name}/metrics.jsonl")[-1]["critic/loss"]) ** 0.5 for name in ("auto", "shared")}
    assert error["auto"] < 0.1 and error["shared"] > 0.4


@pytest.fixture(scope="module")
def counting_model(models, tmp_path_factory):
    """It goes on counting from 1 to 4 and round again, and slips in one token of seven."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(models["qwen2"])
    digits, optimizer = torch.tensor(tokenizer().encode("1234")), torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(150):
        right = (torch.randint(4, (32, 1)) + torch.arange(7)) % 4
        noisy = torch.where(torch.rand(32, 7) < 0.19, torch.randint(4, (32, 7)), right)
        ids = digits[torch.cat([right[:, :1], noisy[:, 1:]], dim=1)]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := shutil.copytree(models["qwen2"], tmp_path_factory.mktemp("models") / "counting"))
    return folder


@pytest.mark.parametrize("seed", [0, 1])
def test_t_ppo_learns_where_responses_move_in_lockstep(seed, train, counting_model):
    """As in recipe=reverse: every token counts, and none ends before the limit, so two steps in three pay nothing."""
    data = write_jsonl("rows.jsonl", [{"question": str(n), "answer": ("1234" * 3)[n : n + 6]} for n in (1, 2, 3, 4)])
    task = f"model.name={counting_model}", f"data.train={data}", "data.chat_template=false", "reward=own.py:right"
    Path("own.py").write_text("def right(completions, answer):\n    return list(map(str.__eq__, completions, answer))")
    options = "algo=t_ppo", "algo.critic.pretrain_steps=3", "train.steps=45", "train.updates=2", "train.lr=0.003"
    train(*task, *options, f"seed={seed}", "run.dir=run").ok()
    rewards = [row["reward"] for row in read_jsonl("run/metrics.jsonl") if row["reward"] is not None]
    assert rewards[0] < 0.4 and fmean(rewards[-4:]) > 0.5, rewards


def test_a_critic_of_pure_noise_explains_nothing(train, monkeypatch):
    """Against lambda-returns, which are made of the values, it would seem to explain most of a long response's."""
    generator = torch.Generator().manual_seed(0)

    def noise(self, sequences):
        return [3 * torch.randn(1, generator=generator).expand(len(each)).clone() for each in sequences]

    monkeypatch.setattr(MicroBatcher, "values", noise)
    train("algo=ppo", "algo.gae.lam=0.3", "rollout.max_new_tokens=40", "run.dir=run").ok()
    assert all(row["critic/explained_variance"] < 0 for row in read_jsonl("run/metrics.jsonl"))


@pytest.mark.parametrize("algo", WITH_CRITIC)
def test_the_quickstart_leaves_most_steps_to_the_policy(algo):
    config = compose(["recipe=quickstart", f"algo={algo}"])
    assert (config.algo.pretrain_steps, config.train.steps) == (0 if algo == "ppo" else 3, 12)
    assert compose(["recipe=quickstart", f"algo={algo}", "algo.critic.pretrain_steps=7"]).algo.pretrain_steps == 7
