defaults: [/agent: ppo, /env: gymnasium/halfcheetah]
env: {num_envs: 8}
policy:
  gamma: 0.98
  gae_lambda: 0.9
  clip_eps: 0.15
  entropy_coeff: 0
  update_epochs: 10
  normalize_obs: true
  normalize_reward: true
  # With wider noise at the start, it settles on a gait that scores under 2,000.
  model_cfg: {hidden_sizes: [128, 128], activation: relu, initial_log_std: -1.6}
train:
  total_timesteps: 1_000_000
  max_rollout_steps: 128
  lr: 2e-4
  eval_interval: 100
  eval_episodes: 10
