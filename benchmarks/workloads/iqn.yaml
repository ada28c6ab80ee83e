# Rejax's IQN has as many cosines as its last layer is wide, and a head of 64. It always chooses
# actions by 32 fractions, and spends a further pass on choosing the target's.
title: IQN, CartPole, 8 fractions
peers: [rejax/one thread, rejax]
scanrl:
  defaults: [/agent: iqn, /env: gymnax/cartpole]
  env: {num_envs: 10}
  policy:
    updates_per_epoch: 1
    learning_starts: 1000
    num_quantiles: 8
    model_cfg: {hidden_sizes: [64, 64], head_sizes: [64], num_cosines: 64, activation: swish}
    optim_cfg: {max_grad_norm: null}
    exploration_config: {epsilon_timesteps: 30000}
  buffer: {capacity: 10000}
  train: {total_timesteps: 60000, max_rollout_steps: 1, batch_size: 64, lr: 0.0005}
rejax:
  algorithm: iqn
  config:
    env: CartPole-v1
    num_envs: 10
    num_epochs: 1
    fill_buffer: 1000
    target_update_freq: 500
    polyak: 0.0
    num_tau_samples: 8
    num_tau_prime_samples: 8
    agent_kwargs: {hidden_layer_sizes: [64, 64]}
    eps_end: 0.05
    exploration_fraction: 0.5
    buffer_size: 10000
    batch_size: 64
    learning_rate: 0.0005
variants:
  iqn-32:
    title: IQN, MinAtar Breakout, 32 fractions, width 128
    scanrl:
      defaults: [/agent: iqn, /env: gymnax/breakout]
      policy:
        num_quantiles: 32
        model_cfg: {hidden_sizes: [128, 128], num_cosines: 128}
        exploration_config: {epsilon_timesteps: 5000}
      train: {total_timesteps: 10000, batch_size: 128}
    rejax:
      config:
        env: Breakout-MinAtar
        num_tau_samples: 32
        num_tau_prime_samples: 32
        agent_kwargs: {hidden_layer_sizes: [128, 128]}
        batch_size: 128
