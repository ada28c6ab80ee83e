# Rejax's PQN has no other networks than these.
title: PQN, CartPole
peers: [rejax/one thread]
other_peers: [rejax, ajax/one thread]
scanrl:
  defaults: [/agent: pqn, /env: gymnax/cartpole]
  env: {num_envs: 16}
  policy:
    update_epochs: 2
    model_cfg: {hidden_sizes: [64, 64], activation: relu}
    optim_cfg: {anneal_lr: false}
    exploration_config: {epsilon_timesteps: 256000}
  train: {total_timesteps: 1024000, max_rollout_steps: 32, batch_size: 128, lr: 0.0005}
rejax:
  algorithm: pqn
  config:
    env: CartPole-v1
    num_envs: 16
    num_steps: 32
    num_epochs: 2
    num_minibatches: 4
    td_lambda: 0.65
    eps_end: 0.05
    exploration_fraction: 0.25
    max_grad_norm: 10
    learning_rate: 0.0005
ajax:
  algorithm: PQN
  config:
    env_id: CartPole-v1
    n_envs: 16
    n_steps: 32
    n_epochs: 2
    num_minibatches: 4
    epsilon_decay_frac: 0.25
  learning_rate: 0.0005
  layers: [64, relu, 64, relu]
variants:
  pqn-minatar:
    title: PQN, MinAtar Breakout
    peers: [rejax, rejax/one thread]
    other_peers: [ajax]
    scanrl:
      defaults: [/agent: pqn, /env: gymnax/breakout]
      env: {num_envs: 128}
      policy: {exploration_config: {epsilon_timesteps: 128000}}
      train: {total_timesteps: 512000}
    rejax: {config: {env: Breakout-MinAtar, num_envs: 128, num_minibatches: 32}}
    ajax: {config: {env_id: Breakout-MinAtar, n_envs: 128, num_minibatches: 32}}
