# It has no peer: neither Ajax's DQN nor Stable-Baselines3's has a memory.
title: R2D2, CartPole
scanrl:
  defaults: [/agent: r2d2, /env: gymnax/cartpole]
  env: {num_envs: 16}
  policy:
    updates_per_epoch: 2
    learning_starts: 256
    sequence_length: 16
    burn_in: 8
    n_step: 5
    model_cfg: {hidden_sizes: [64], memory_size: 64}
  buffer: {capacity: 100000}
  train: {total_timesteps: 76800, max_rollout_steps: 16, batch_size: 32, lr: 0.001}
variants:
  r2d2-256:
    title: R2D2, CartPole, width 256, sequences of 40 + 80
    scanrl:
      policy:
        updates_per_epoch: 1
        sequence_length: 80
        burn_in: 40
        model_cfg: {hidden_sizes: [256], memory_size: 256}
      train: {total_timesteps: 6144, batch_size: 64}
