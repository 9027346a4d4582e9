# VAPO: VC-PPO with length-adaptive GAE, clip-higher and a loss on correct responses.
defaults: [vc_ppo, _self_]
gae: {length_alpha: 0.05}
clip: {high: 0.28}
nll: 0.1
