defaults: [/agent: ppo, /env: gymnax/pendulum]
env: {num_envs: 8}
policy:
  gamma: 0.95
  gae_lambda: 0.9
  clip_eps: 0.1
  entropy_coeff: 0
  update_epochs: 10
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: swish, initial_log_std: -0.7}
train: {total_timesteps: 100_000, lr: 2e-3, eval_interval: 20, eval_episodes: 100, save_interval: 100}
