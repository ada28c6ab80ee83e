mflop_per_step: 1.14
accelerator_seeds: {ppo-minatar-300: 300}
scanrl:
  defaults: [/agent: ppo, /env: gymnax/breakout]
  env: {num_envs: 64}
  policy:
    update_epochs: 4
    model_cfg: {hidden_sizes: [64, 64], activation: relu}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 491520, max_rollout_steps: 128, batch_size: 1024, lr: 0.003}
rejax:
  also: [one thread]
  algorithm: ppo
  seeds: 1
  config:
    env: Breakout-MinAtar
    total_timesteps: 491520
    num_envs: 64
    num_steps: 128
    num_epochs: 4
    num_minibatches: 8
    learning_rate: 0.003
    max_grad_norm: 0.5
    agent_kwargs: {hidden_layer_sizes: [64, 64], activation: relu}
