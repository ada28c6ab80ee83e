accelerator_seeds: {ppo-128: 128, ppo-2048: 2048}
scanrl:
  defaults: [/agent: ppo, /env: gymnax/cartpole]
  num_seeds: 16
  env: {num_envs: 4}
  policy:
    update_epochs: 4
    normalize_reward: true
    model_cfg: {hidden_sizes: [64, 64], activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 499712, max_rollout_steps: 128, batch_size: 128, lr: 0.00025}
rejax:
  algorithm: ppo
  seeds: 16
  config:
    env: CartPole-v1
    total_timesteps: 499712
    num_envs: 4
    num_steps: 128
    num_epochs: 4
    num_minibatches: 4
    learning_rate: 0.00025
    max_grad_norm: 0.5
    agent_kwargs: {hidden_layer_sizes: [64, 64], activation: tanh}
