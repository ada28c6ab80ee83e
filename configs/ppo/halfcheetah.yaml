defaults: [/agent: ppo, /env: brax/halfcheetah]
env: {num_envs: 128}
policy:
  gamma: 0.98
  gae_lambda: 0.9
  entropy_coeff: 0
  update_epochs: 8
  normalize_obs: true
  normalize_reward: true
train: {total_timesteps: 409_600, max_rollout_steps: 16, batch_size: 256, lr: 1.5e-3, eval_interval: 200, save_interval: 200}
