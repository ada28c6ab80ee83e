defaults: [/agent: ppo, /env: jumanji/snake]
env: {num_envs: 64, max_episode_steps: 200, env_kwargs: {num_rows: 6, num_cols: 6}}
policy:
  gamma: 0.95
  gae_lambda: 0.8
  update_epochs: 2
  normalize_obs: true
  normalize_reward: true
  model_cfg: {activation: relu}
train: {total_timesteps: 1_024_000, max_rollout_steps: 32, batch_size: 256, lr: 3e-3, eval_interval: 100, eval_episodes: 100, save_interval: 500}
