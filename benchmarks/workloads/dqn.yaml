mflop_per_step: 1.08
scanrl:
  defaults: [/agent: dqn, /env: gymnax/cartpole]
  env: {num_envs: 10}
  policy:
    updates_per_epoch: 1
    learning_starts: 10000
    target_period: 500
    model_cfg: {hidden_sizes: [120, 84], activation: relu}
    optim_cfg: {max_grad_norm: null}
    exploration_config: {final_epsilon: 0.05, epsilon_timesteps: 125000}
  buffer: {capacity: 10000}
  train: {total_timesteps: 250000, max_rollout_steps: 1, batch_size: 128, lr: 0.00025}
rejax:
  also: [one thread]
  algorithm: dqn
  seeds: 1
  config:
    env: CartPole-v1
    total_timesteps: 250000
    num_envs: 10
    num_epochs: 1
    fill_buffer: 10000
    target_update_freq: 500
    polyak: 0.0
    ddqn: false
    q_network_widths: [120, 84]
    agent_kwargs: {activation: relu}
    eps_end: 0.05
    exploration_fraction: 0.5
    buffer_size: 10000
    batch_size: 128
    learning_rate: 0.00025
