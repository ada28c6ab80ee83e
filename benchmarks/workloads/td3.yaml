title: TD3, Pendulum, 64×64
peers: [rejax/one thread]
other_peers: [rejax, ajax/one thread]
scanrl:
  defaults: [/agent: td3, /env: gymnax/pendulum]
  policy:
    updates_per_epoch: 8
    learning_starts: 96
    model_cfg: {hidden_sizes: [64, 64], activation: relu}
  buffer: {capacity: 10000}
  train: {total_timesteps: 10000, max_rollout_steps: 8, batch_size: 100, lr: 0.001}
rejax:
  algorithm: td3
  config:
    env: Pendulum-v1
    num_envs: 1
    fill_buffer: 96
    polyak: 0.995
    exploration_noise: 0.2 # of a torque of ±2
    target_noise: 0.4
    target_noise_clip: 1.0
    actor_kwargs: {activation: relu}
    critic_kwargs: {activation: relu}
    buffer_size: 10000
    batch_size: 100
    learning_rate: 0.001
ajax:
  algorithm: TD3
  config: {env_id: Pendulum-v1, learning_starts: 96, buffer_size: 10000, batch_size: 100}
  learning_rate: 0.001
  layers: [64, relu, 64, relu]
variants:
  td3-256:
    title: TD3, Pendulum, 256×256
    peers: [rejax]
    other_peers: [ajax]
    scanrl:
      policy: {model_cfg: {hidden_sizes: [256, 256]}}
      train: {total_timesteps: 1200, batch_size: 256}
    rejax: {config: {widths: [256, 256], batch_size: 256}}
    ajax: {config: {batch_size: 256}, layers: [256, relu, 256, relu]}
