title: SAC, Pendulum, 256×256
peers: [sbx, rejax]
other_peers: [ajax]
scanrl:
  defaults: [/agent: sac, /env: gymnax/pendulum]
  policy:
    updates_per_epoch: 8
    learning_starts: 96
    model_cfg: {hidden_sizes: [256, 256], activation: relu}
  buffer: {capacity: 1000000}
  train: {total_timesteps: &steps 720, max_rollout_steps: 8, batch_size: 256, lr: 0.001}
sbx:
  algorithm: SAC
  config:
    env: Pendulum-v1
    train_freq: 8
    gradient_steps: 8
    learning_starts: 96
    policy_kwargs: {net_arch: [256, 256]}
    buffer_size: 1000000
    batch_size: 256
    learning_rate: 0.001
rejax:
  algorithm: sac
  config:
    env: Pendulum-v1
    total_timesteps: *steps
    num_envs: 1
    num_epochs: 1
    polyak: 0.995
    fill_buffer: 96
    hidden_layer_sizes: [256, 256]
    buffer_size: 1000000
    batch_size: 256
    learning_rate: 0.001
ajax:
  algorithm: SAC
  config:
    env_id: Pendulum-v1
    learning_starts: 96
    buffer_size: 1000000
    batch_size: 256
    alpha_learning_rate: 0.001
  learning_rate: 0.001
  layers: [256, relu, 256, relu]
variants:
  sac-64: &small
    title: SAC, Pendulum, 64×64
    peers: [rejax/one thread]
    other_peers: [rejax, ajax/one thread]
    scanrl: &ours
      policy: {model_cfg: {hidden_sizes: [64, 64]}}
      buffer: {capacity: 10000}
      train: {total_timesteps: 10000, batch_size: 100}
    rejax: {config: {hidden_layer_sizes: [64, 64], buffer_size: 10000, batch_size: 100}}
    ajax: {config: {buffer_size: 10000, batch_size: 100}, layers: [64, relu, 64, relu]}
  sac-12:
    <<: *small
    title: SAC, Pendulum, 64×64, 12 seeds
    peers: [rejax/a device per core]
    other_peers: [rejax, ajax/a device per core]
    scanrl: {<<: *ours, num_seeds: 12, train: {total_timesteps: 1600, batch_size: 100}}
