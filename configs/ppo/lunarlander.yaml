defaults: [/agent: ppo, /env: gymnasium/lunarlander]
env: {num_envs: 16}
policy:
  gamma: 0.999
  gae_lambda: 0.98
  update_epochs: 8
  normalize_obs: true
  normalize_reward: true
train: {total_timesteps: 600_000, max_rollout_steps: 256, lr: 1e-3, eval_interval: 50}
