defaults: [/agent: ppo, /env: jumanji/knapsack]
env: {num_envs: 64}
policy:
  update_epochs: 2
  normalize_obs: true
  normalize_reward: true
train: {total_timesteps: 1_024_000, max_rollout_steps: 32, batch_size: 512, lr: 3e-3, eval_interval: 100, eval_episodes: 100, save_interval: 500}
