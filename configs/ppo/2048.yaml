defaults: [/agent: ppo, /env: pgx/2048]
env: {num_envs: 64}
policy:
  normalize_reward: true
  gae_lambda: 0.8
  update_epochs: 2
  model_cfg: {hidden_sizes: [128, 128], activation: relu}
train: {total_timesteps: 150_000, max_rollout_steps: 32, batch_size: 256, lr: 1e-3, eval_interval: 25, save_interval: 250}
