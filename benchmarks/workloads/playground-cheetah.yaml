# The steps that are timed are as many as an episode has, and include every environment's restart.
title: PPO, Playground's CheetahRun
peers: [brax/a device per core]
other_peers: [brax]
scanrl:
  defaults: [/agent: ppo, /env: playground/cheetah]
  env: {num_envs: 512}
  cluster: {train_worker_num: auto}
  policy:
    update_epochs: 4
    gamma: 0.97
    entropy_coeff: 0.001
    normalize_obs: true
    model_cfg: {hidden_sizes: [64, 64], activation: swish}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 696320, max_rollout_steps: 10, batch_size: 640, lr: 0.001, eval_episodes: 16}
brax:
  algorithm: ppo
  suite: playground
  task: CheetahRun
  network: {policy_hidden_layer_sizes: [64, 64], value_hidden_layer_sizes: [64, 64], activation: swish}
  config:
    num_envs: 512
    unroll_length: 10
    batch_size: 64 # sequences
    num_minibatches: 8
    num_updates_per_batch: 4
    discounting: 0.97
    entropy_cost: 0.001
    clipping_epsilon: 0.2
    max_grad_norm: 0.5
    normalize_observations: true
    learning_rate: 0.001
    num_eval_envs: 16
variants:
  playground-walker:
    title: PPO, Playground's WalkerWalk
    scanrl: {defaults: [/agent: ppo, /env: playground/walker]}
    brax: {task: WalkerWalk}
