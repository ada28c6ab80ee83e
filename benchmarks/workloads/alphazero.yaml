# A step is one move, with a search of 32 positions. It has no peer: pgx's script is not packaged.
mflop_per_step: 4.16
scanrl:
  defaults: [/agent: alphazero, /env: pgx/connect_four]
  env: {num_envs: 128}
  cluster: {train_worker_num: auto}
  policy: {model_cfg: {hidden_sizes: [256, 128]}}
  train: {total_timesteps: 204800}
