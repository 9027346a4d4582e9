# VC-PPO: value pretraining and decoupled GAE.
defaults: [ppo, _self_]
gae: {critic_lam: 1.0}
critic: {pretrain_steps: 50}
