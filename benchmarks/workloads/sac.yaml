scanrl:
  defaults: [/agent: sac, /env: gymnax/pendulum]
  policy:
    updates_per_epoch: 1
    learning_starts: 100
    model_cfg: {hidden_sizes: [256, 256], activation: relu}
  buffer: {capacity: 1000000}
  train: {total_timesteps: 1500, max_rollout_steps: 1, batch_size: 256, lr: 0.0003}
rejax:
  algorithm: sac
  seeds: 1
  config:
    env: Pendulum-v1
    total_timesteps: 1500
    num_envs: 1
    num_epochs: 1
    fill_buffer: 100
    polyak: 0.995
    hidden_layer_sizes: [256, 256]
    buffer_size: 1000000
    batch_size: 256
    learning_rate: 0.0003
