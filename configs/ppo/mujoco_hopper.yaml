defaults: [/agent: ppo, /env: gymnasium/hopper]
env: {num_envs: 8}
policy:
  gamma: 0.99
  gae_lambda: 0.95
  entropy_coeff: 0
  update_epochs: 10
  normalize_obs: true
  normalize_reward: true
train:
  total_timesteps: 1_000_000
  max_rollout_steps: 256
  lr: 5e-4
  eval_interval: 100
  eval_episodes: 10
