# The Atari settings of Schulman et al. (2017), but for their annealed clipping.
defaults: [/agent: ppo, /env: gymnasium/pong]
env: {num_envs: 8}
policy:
  clip_eps: 0.1
  update_epochs: 3
  model_cfg: {encoder: nature, hidden_sizes: [], activation: relu}
train:
  total_timesteps: 10_000_000
  batch_size: 256
  lr: 2.5e-4
  eval_interval: 500
  save_interval: 500
  eval_episodes: 8
