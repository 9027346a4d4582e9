"""Every algorithm learns, and only because of its advantages."""

from dataclasses import replace
from statistics import fmean

import pytest

from grpo_cli.training.trainer import Trainer
from support.plain import ALGORITHMS, WITH_CRITIC
from support.tiny import read_jsonl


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
    train("algo=vc_ppo", "algo.critic.pretrain_steps=35", "train.steps=35", "rollout.prompts=8", "run.dir=run").ok()
    explained = [row["critic/explained_variance"] for row in read_jsonl("run/metrics.jsonl")]
    assert explained[0] < 0.05 and fmean(explained[-5:]) > 0.4
