# Aims at the 28 of gymnax's PPO baseline. It is ppo/breakout at sizes that fill a GPU.
defaults: [/agent: ppo, /env: gymnax/breakout]
env: {num_envs: 32_768}
policy:
  entropy_coeff: 0.15 # with less, it settles on a rally that scores 7
  update_epochs: 1
  normalize_reward: true
  model_cfg: {activation: relu}
train:
  total_timesteps: 300_000_000
  max_rollout_steps: 16
  batch_size: 65_536
  lr: 1e-2
  eval_interval: 100
  save_interval: 400
