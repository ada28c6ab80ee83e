# A step is one move, with a search of 32 positions. It has no peer: pgx's script is not packaged.
title: AlphaZero, Connect Four
scanrl:
  defaults: [/agent: alphazero, /env: pgx/connect_four]
  env: {num_envs: 128}
  cluster: {train_worker_num: auto}
  policy: {model_cfg: {hidden_sizes: [256, 128]}}
  train: {total_timesteps: 122880}
variants:
  alphazero-small:
    title: AlphaZero, tic-tac-toe
    scanrl:
      defaults: [/agent: alphazero, /env: pgx/tic_tac_toe]
      policy: {num_simulations: 16, model_cfg: {hidden_sizes: [64, 64]}}
      train: {total_timesteps: 409600}
