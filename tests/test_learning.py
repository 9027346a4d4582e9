"""Every algorithm learns, and only because of its advantages."""

from statistics import fmean

import pytest

from grpo_cli.training import loop
from support.plain import ALGORITHMS
from support.tiny import read_jsonl


def reward_gain(train, algo):
    # The reward is for the first token. T-PPO's first window ends before it is paid, so all rests on its critic.
    pretrain, steps = (8, 20) if algo == "t_ppo" else (2, 12)
    pretraining = [f"algo.critic.pretrain_steps={pretrain}"] * (algo in ("vc_ppo", "vapo", "t_ppo"))
    updates = ["train.updates=2"] * (algo != "gpg")
    train(f"algo={algo}", f"train.steps={steps}", "train.lr=0.02", *updates, *pretraining, "run.dir=run").ok()
    rewards = [row["reward"] for row in read_jsonl("run/metrics.jsonl")]
    return fmean(rewards[-2:]) - fmean(rewards[:2])


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_reward_rises(algo, train):
    assert reward_gain(train, algo) > 0.3


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_reward_does_not_rise_with_the_sign_flipped(algo, train, monkeypatch):
    def flipped(*arguments, estimate=loop.estimate):
        plan = estimate(*arguments)
        for row in (row for update in plan.policy for row in update):
            row.advantages = -row.advantages
        return plan

    monkeypatch.setattr(loop, "estimate", flipped)
    assert reward_gain(train, algo) < 0.05


def test_the_critic_comes_to_explain_a_reward_that_it_can_see(train):
    """Every value but the one before the first token can know the reward."""
    train("algo=vc_ppo", "algo.critic.pretrain_steps=35", "train.steps=35", "rollout.prompts=8", "run.dir=run").ok()
    explained = [row["critic/explained_variance"] for row in read_jsonl("run/metrics.jsonl")]
    assert explained[0] < 0.05 and fmean(explained[-5:]) > 0.4
