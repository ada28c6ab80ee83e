defaults: [/agent: ppo, /env: brax/walker2d]
env: {num_envs: 64}
policy:
  # With wider noise and a shorter horizon, it settles on running until it falls.
  gamma: 0.995
  entropy_coeff: 0
  update_epochs: 5
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: swish, initial_log_std: -1.2}
train: {total_timesteps: 3_000_000, max_rollout_steps: 32, batch_size: 256, lr: 7e-4, eval_interval: 200, save_interval: 200}
