defaults: [/agent: ppo, /env: gymnax/pendulum]
env: {num_envs: 16}
policy:
  gamma: 0.95
  gae_lambda: 0.9
  clip_eps: 0.18
  entropy_coeff: 0.06
  normalize_obs: true
  normalize_reward: true
  model_cfg: {hidden_sizes: [32, 32], activation: swish, initial_log_std: -0.3}
train: {total_timesteps: 81_920, max_rollout_steps: 64, lr: 1.1e-2, eval_interval: 20}
