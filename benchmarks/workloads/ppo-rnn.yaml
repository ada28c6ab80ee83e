# A layer of 64 and a GRU of 64, for the actor and for the critic. A minibatch is 4 sequences.
title: Recurrent PPO, CartPole
peers: [ajax, ajax/one thread]
scanrl:
  defaults: [/agent: ppo_rnn, /env: gymnax/cartpole]
  env: {num_envs: 16}
  policy:
    update_epochs: 4
    model_cfg: {hidden_sizes: [64], memory_size: 64, activation: tanh}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 65536, max_rollout_steps: 128, batch_size: 512, lr: 0.001}
ajax:
  algorithm: PPO
  config:
    env_id: CartPole-v1
    n_envs: 16
    n_steps: 128
    n_epochs: 4
    num_minibatches: 4
    ent_coef: 0.01
    memory: {kind: gru, hidden_size: 64}
  learning_rate: 0.001
  layers: [64, tanh]
variants:
  ppo-rnn-128:
    title: Recurrent PPO, CartPole, width 128
    peers: [ajax]
    other_peers: [ajax/one thread]
    scanrl:
      policy: {model_cfg: {hidden_sizes: [128], memory_size: 128}}
      train: {total_timesteps: 32768}
    ajax: {config: {memory: {hidden_size: 128}}, layers: [128, tanh]}
