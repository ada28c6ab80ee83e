defaults: [/agent: ppo, /env: playground/cartpole_balance]
env: {num_envs: 64}
policy:
  gamma: 0.99
  entropy_coeff: 0
  update_epochs: 8
  normalize_obs: true
  normalize_reward: true
train: {total_timesteps: 409_600, max_rollout_steps: 32, batch_size: 256, lr: 1e-3, eval_interval: 100, save_interval: 200}
