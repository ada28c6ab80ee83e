title: DQN, CartPole
peers: [rejax/one thread]
other_peers: [rejax, ajax/one thread]
scanrl:
  defaults: [/agent: dqn, /env: gymnax/cartpole]
  env: {num_envs: 10}
  policy:
    updates_per_epoch: 1
    learning_starts: 10000
    target_period: 500
    model_cfg: {hidden_sizes: [120, 84], activation: relu}
    optim_cfg: {max_grad_norm: null}
    exploration_config: {final_epsilon: 0.05, epsilon_timesteps: 80000}
  buffer: {capacity: 10000}
  train: {total_timesteps: &steps 160000, max_rollout_steps: 1, batch_size: 128, lr: 0.00025}
rejax:
  algorithm: dqn
  config:
    env: CartPole-v1
    total_timesteps: *steps
    num_envs: 10
    num_epochs: 1
    fill_buffer: 10000
    target_update_freq: 500
    polyak: 0.0
    ddqn: false
    widths: [120, 84]
    agent_kwargs: {activation: relu}
    eps_end: 0.05
    exploration_fraction: 0.5
    buffer_size: 10000
    batch_size: 128
    learning_rate: 0.00025
ajax:
  algorithm: DQN
  config:
    env_id: CartPole-v1
    n_envs: 10
    learning_starts: 10000
    target_update_interval: 50 # updates
    buffer_size: 10000
    batch_size: 128
  learning_rate: 0.00025
  layers: [120, relu, 84, relu]
variants:
  dqn-24:
    title: DQN, CartPole, 24 seeds
    peers: [rejax/a device per core]
    other_peers: [rejax, ajax/a device per core]
    scanrl:
      num_seeds: 24
      policy: {learning_starts: 200, exploration_config: {epsilon_timesteps: 5000}}
      train: {total_timesteps: 10000}
    rejax: {config: {fill_buffer: 200}}
    ajax: {config: {learning_starts: 200}}
