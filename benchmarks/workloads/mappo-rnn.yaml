# JaxMARL's own settings for recurrent MAPPO, on one seed and a shorter budget. Its actor has one
# more hidden layer than scanrl's, and its critic one fewer.
title: Recurrent MAPPO, SMAX 3m
peers: [jaxmarl/one thread]
other_peers: [jaxmarl]
scanrl:
  defaults: [/agent: mappo_rnn, /env: jaxmarl/smax_3m]
  env: {num_envs: 16}
  cluster: {train_worker_num: auto}
  policy:
    entropy_coeff: 0
    model_cfg: {hidden_sizes: [128], memory_size: 128, activation: relu}
    optim_cfg: {max_grad_norm: 0.25}
  train: {total_timesteps: 32768, max_rollout_steps: 128, batch_size: 512, lr: 0.002}
jaxmarl:
  script: MAPPO/mappo_rnn_smax.py
  settings: mappo_homogenous_rnn_smax.yaml
  config: {MAP_NAME: 3m, NUM_ENVS: 16}
variants:
  mappo-rnn-128:
    title: Recurrent MAPPO, SMAX 3m, 128 environments
    peers: [jaxmarl]
    other_peers: [jaxmarl/one thread]
    scanrl: {env: {num_envs: 128}, train: {total_timesteps: 65536, batch_size: 4096}}
    jaxmarl: {config: {NUM_ENVS: 128}}
