defaults: [/agent: alphazero, /env: pgx/connect_four]
env: {num_envs: 128}
policy:
  num_simulations: 16
  td_lambda: 0.9
  epsilon: 0.2 # or it never meets the positions that a weak opponent makes
  update_epochs: 2
  model_cfg: {hidden_sizes: [256, 256]}
cluster: {train_worker_num: auto}
train: {total_timesteps: 3_000_000, lr: 2e-3, eval_interval: 100, keep_interval: 150}
