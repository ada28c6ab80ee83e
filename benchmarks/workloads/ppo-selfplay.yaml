# A step is one move, by either player. It has no peer: pgx's PPO example is for one player.
title: PPO by self-play, Connect Four
scanrl:
  defaults: [/agent: ppo_selfplay, /env: pgx/connect_four]
  env: {num_envs: 256}
  cluster: {train_worker_num: auto}
  policy: {model_cfg: {hidden_sizes: [256, 256], activation: relu}}
  train: {total_timesteps: 409600, batch_size: 1024}
variants:
  ppo-selfplay-small:
    title: PPO by self-play, Kuhn poker
    scanrl:
      defaults: [/agent: ppo_selfplay, /env: pgx/kuhn_poker]
      policy: {update_epochs: 1, model_cfg: {hidden_sizes: [64, 64], activation: tanh}}
      train: {total_timesteps: 4096000}
