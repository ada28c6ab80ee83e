# Aims at the 28 of gymnax's PPO baseline. It is ppo/breakout with PufferLib's 4,096 environments.
defaults: [/agent: ppo, /env: gymnax/breakout]
env: {num_envs: 4096}
policy:
  entropy_coeff: 0.15 # with less, it settles on a rally that scores 7
  update_epochs: 1
  normalize_reward: true
  model_cfg: {activation: relu}
train:
  total_timesteps: 100_000_000
  max_rollout_steps: 32
  batch_size: 16_384
  lr: 1e-2
  eval_interval: 100
  save_interval: 400
