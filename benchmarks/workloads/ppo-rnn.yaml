# A layer of 64 and a GRU of 64, for the actor and for the critic. A minibatch is 4 sequences.
title: Recurrent PPO, CartPole
peers: [ajax, ajax/one thread]
other_peers: [sb3-contrib]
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
sb3-contrib: # its only memory is an LSTM, and its layer follows that
  kit: sb3_contrib
  algorithm: RecurrentPPO
  policy: MlpLstmPolicy
  num_envs: 16
  config:
    env: CartPole-v1
    n_steps: 128
    batch_size: 512
    n_epochs: 4
    ent_coef: 0.01
    learning_rate: 0.001
    policy_kwargs: {net_arch: [64], lstm_hidden_size: 64}
variants:
  ppo-rnn-128:
    title: Recurrent PPO, CartPole, width 128
    peers: [ajax]
    other_peers: [ajax/one thread]
    scanrl:
      policy: {model_cfg: {hidden_sizes: [128], memory_size: 128}}
      train: {total_timesteps: 32768}
    ajax: {config: {memory: {hidden_size: 128}}, layers: [128, tanh]}
  ppo-mingru: # Ajax has no minGRU, so it keeps its GRU
    title: PPO with a minGRU, CartPole
    peers: [ajax/one thread, sb3-contrib/one thread]
    other_peers: [ajax, sb3-contrib]
    scanrl:
      policy: {model_cfg: {memory: mingru}}
      train: {total_timesteps: 98304}
  ppo-transformer:
    title: PPO with a transformer, CartPole
    peers: [ajax]
    other_peers: [ajax/one thread, sb3-contrib]
    scanrl:
      policy: {model_cfg: {memory: transformer, memory_window: 16}}
      train: {total_timesteps: 32768}
    ajax: {config: {memory: {kind: transformer, window: 16, num_heads: 4}}}
