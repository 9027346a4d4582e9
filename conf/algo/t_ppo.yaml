# T-PPO: trains on windows of responses that are still being written.
defaults: [vc_ppo, _self_]
collector: windowed
clip: {high: 0.28}
critic: {clip: null}
kl: {placement: loss}
