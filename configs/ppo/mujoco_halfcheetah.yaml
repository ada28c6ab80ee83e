defaults: [/agent: ppo, /env: gymnasium/halfcheetah]
env: {num_envs: 8}
policy:
  gamma: 0.98
  gae_lambda: 0.9
  entropy_coeff: 0
  update_epochs: 10
  normalize_obs: true
  normalize_reward: true
train:
  total_timesteps: 500_000
  max_rollout_steps: 256
  lr: 7e-4
  eval_interval: 100
  eval_episodes: 10
