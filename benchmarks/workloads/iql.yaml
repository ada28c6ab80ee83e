# A step is an update. The data is 20,000 steps of random play.
title: IQL, Pendulum, 64×64
peers: [ajax/one thread]
other_peers: [ajax]
random_play: Pendulum-v1
scanrl:
  defaults: [/agent: offline, /env: gymnax/pendulum]
  policy:
    normalize_obs: false
    model_cfg: {hidden_sizes: [64, 64], activation: relu}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 6000, max_rollout_steps: 50, batch_size: 256, lr: 0.001}
ajax:
  algorithm: IQL
  config: {env_id: Pendulum-v1, buffer_size: 20000, batch_size: 256, value_learning_rate: 0.001}
  learning_rate: 0.001
  layers: [64, relu, 64, relu]
variants:
  iql-256:
    title: IQL, Pendulum, 256×256
    peers: [ajax]
    other_peers: [ajax/one thread]
    scanrl:
      policy: {model_cfg: {hidden_sizes: [256, 256]}}
      train: {total_timesteps: 700}
    ajax: {layers: [256, relu, 256, relu]}
