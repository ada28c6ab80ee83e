# RL Baselines3 Zoo's Atari settings, with four environments. Unlike the Zoo's, episodes do not
# begin with FIRE or end at a lost life, and actions are sticky.
defaults: [/agent: dqn, /env: gymnasium/pong]
env: {num_envs: 4}
policy:
  huber: true
  learning_starts: 100_000
  target_period: 1000
  model_cfg: {encoder: nature, hidden_sizes: []}
  exploration_config: {final_epsilon: 0.01, epsilon_timesteps: 1_000_000}
train:
  total_timesteps: 10_000_000
  max_rollout_steps: 4
  batch_size: 32
  lr: 1e-4
  eval_interval: 31_250
  save_interval: 31_250
  eval_episodes: 8
