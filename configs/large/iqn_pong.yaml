# The learner's settings of Beyond The Rainbow (Clark et al., 2025), on the Nature network in place
# of its Impala encoder. env.task names another game, such as ALE/Breakout-v5.
defaults: [/agent: iqn, /env: gymnasium/pong]
env: {num_envs: 64, num_workers: 8}
policy:
  gamma: 0.997
  n_step: 3
  dueling: true
  noisy: true
  munchausen: true
  updates_per_epoch: 1
  learning_starts: 200_000
  target_period: 32_000
  model_cfg: {encoder: nature, hidden_sizes: [], head_sizes: [512]}
  optim_cfg: {eps: 1.95e-5}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 2_000_000}
buffer:
  capacity: 1_048_576
  sampler: {type: prioritized, alpha: 0.2}
train:
  total_timesteps: 50_000_000
  max_rollout_steps: 1
  batch_size: 256
  lr: 1e-4
  eval_interval: 15_625
  save_interval: 15_625
  eval_episodes: 32
