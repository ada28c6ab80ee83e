# It has no peer: the authors' code is not packaged.
title: FlashSAC, Pendulum, narrow
scanrl:
  defaults: [/agent: flashsac, /env: gymnax/pendulum]
  policy:
    learning_starts: 96
    model_cfg: {hidden_sizes: [32], critic_hidden_sizes: [48]}
  buffer: {capacity: 100000}
  train: {total_timesteps: 1200, batch_size: 128, lr: 0.002}
variants:
  flashsac-128:
    title: FlashSAC, Pendulum, 128×128
    scanrl:
      policy:
        learning_starts: 16
        model_cfg: {hidden_sizes: [128, 128], critic_hidden_sizes: [128, 128]}
      train: {total_timesteps: 128, batch_size: 256, lr: 0.0003}
