mflop_per_step: 536
scanrl:
  defaults: [/agent: sac, /env: gymnax/pendulum]
  policy:
    updates_per_epoch: 8
    learning_starts: 96
    model_cfg: {hidden_sizes: [256, 256], activation: relu}
  buffer: {capacity: 1000000}
  train: {total_timesteps: 4800, max_rollout_steps: 8, batch_size: 256, lr: 0.001}
sbx:
  algorithm: SAC
  steps: 4800
  config:
    env: Pendulum-v1
    train_freq: 8
    gradient_steps: 8
    learning_starts: 96
    policy_kwargs: {net_arch: [256, 256]}
    buffer_size: 1000000
    batch_size: 256
    learning_rate: 0.001
rejax_counted: # only compiled, by benchmarks.accelerator
  algorithm: sac
  config:
    env: Pendulum-v1
    total_timesteps: 4800
    num_envs: 1
    num_epochs: 1
    fill_buffer: 96
    hidden_layer_sizes: [256, 256]
    buffer_size: 1000000
    batch_size: 256
    learning_rate: 0.001
