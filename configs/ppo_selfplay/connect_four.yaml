defaults: [/agent: ppo_selfplay, /env: pgx/connect_four]
env: {num_envs: 256}
policy:
  gae_lambda: 0.8
  update_epochs: 1
  model_cfg: {hidden_sizes: [128, 128], activation: relu}
train: {total_timesteps: 10_000_000, lr: 2e-3, eval_interval: 100, keep_interval: 120}
