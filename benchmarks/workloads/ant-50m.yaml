# Batch sizes and rates are Brax's usual ones for ant. Both sides have the same networks.
accelerator_only: true
title: PPO, brax's ant
peers: [brax]
scanrl:
  defaults: [/agent: ppo, /env: brax/ant]
  env: {num_envs: 4096}
  policy:
    update_epochs: 4
    gamma: 0.97
    clip_eps: 0.3
    entropy_coeff: 0
    normalize_obs: true
    normalize_reward: true
    model_cfg: {hidden_sizes: [256, 256, 256], activation: swish}
    optim_cfg: {anneal_lr: false}
  train: {total_timesteps: 49807360, max_rollout_steps: 80, batch_size: 10240, lr: 0.0003, eval_episodes: 128}
brax:
  algorithm: ppo
  task: ant
  network:
    policy_hidden_layer_sizes: [256, 256, 256]
    value_hidden_layer_sizes: [256, 256, 256]
    activation: swish
  config:
    num_envs: 4096
    unroll_length: 5
    batch_size: 2048 # sequences
    num_minibatches: 32
    num_updates_per_batch: 4
    discounting: 0.97
    reward_scaling: 10
    entropy_cost: 0.01
    normalize_observations: true
    learning_rate: 0.0003
