# RL Baselines3 Zoo's settings. On two cores, a million steps take over an hour.
defaults: [/agent: td3, /env: gymnasium/walker2d]
policy:
  learning_starts: 10_000
  model_cfg: {hidden_sizes: [400, 300]}
train:
  total_timesteps: 1_000_000
  lr: 1e-3
  eval_interval: 2500
  save_interval: 12_500
  eval_episodes: 10
